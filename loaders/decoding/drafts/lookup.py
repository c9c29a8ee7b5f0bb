"""Prompt lookup: guesses that the text goes on as it did after the same tokens before."""

import sys
from collections.abc import Iterator

from .drafter import Drafter, Guess, guess_with_chance

# The lengths of the n-grams that are searched for, and how many of each one's latest matches count.
_LENGTHS = (1, 2, 3, 4, 6, 8, 12, 20)
_MOST_MATCHES = 8
# A match counts for this share of the one after it.
_EARLIER_WEIGHT = 0.85
# What all the shorter n-grams suggest counts as this many matches.
_SHORTER_WEIGHT = 2


class Lookup(Drafter):
    """An n-gram model of the text, in which each length is interpolated with the shorter ones.

    So a guess is likelier the longer its matches are, and the more of them agree.
    """

    def __init__(self) -> None:
        # The text, with a character for each token, so that `str.rfind` can search it.
        self._characters = ""

    def guess(self, text: list[int], draft: list[int]) -> Guess | None:
        self._characters += _as_characters(text[len(self._characters) :])
        chances: dict[int, float] = {}
        for ends in _matches(self._characters + _as_characters(draft)):
            votes = {token: chance * _SHORTER_WEIGHT for token, chance in chances.items()}
            total = float(_SHORTER_WEIGHT)
            for age, end in enumerate(ends):
                token = text[end] if end < len(text) else draft[end - len(text)]
                weight = _EARLIER_WEIGHT**age
                votes[token] = votes.get(token, 0.0) + weight
                total += weight
            chances = {token: vote / total for token, vote in votes.items()}
        if not chances:
            return None
        likeliest = max(chances, key=chances.__getitem__)
        return guess_with_chance(likeliest, chances[likeliest])


def _matches(characters: str) -> Iterator[list[int]]:
    """For each length that has any: where earlier matches of the last tokens end, latest first."""
    ends: list[int] = []
    # A longer match ends where a shorter one does, so each search goes on from the last.
    unsearched = len(characters) - 1
    for length in _LENGTHS:
        ngram = characters[-length:]
        ends = [end for end in ends if characters.endswith(ngram, 0, end)]
        while unsearched and len(ends) < _MOST_MATCHES:
            start = characters.rfind(ngram, 0, unsearched)
            if start < 0:
                unsearched = 0
            else:
                ends.append(start + length)
                unsearched = start + length - 1
        if not ends:
            return
        yield ends


def _as_characters(tokens: list[int]) -> str:
    return "".join([chr(token % sys.maxunicode) for token in tokens])
