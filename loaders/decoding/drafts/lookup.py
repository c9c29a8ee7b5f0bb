"""Prompt lookup: guesses that the text goes on as it did after the same tokens before."""

import sys
from collections.abc import Iterator

from .copying import Copying
from .drafter import Drafter, Guess, guess_with_chance

# The lengths of the n-grams that are searched for, and how many of each one's latest matches count.
_LENGTHS = (1, 2, 3, 4, 6, 8, 12, 20)
_MOST_MATCHES = 8
# A match counts for this share of the one after it.
_EARLIER_WEIGHT = 0.85
# What all the shorter n-grams suggest counts as this many matches.
_SHORTER_WEIGHT = 2
# With a match this long in the prompt, the reply is taken to be copying that passage.
_COPIED_LENGTH = 6
# A guess is right less often than its share of the votes says: about that to this power.
_CALIBRATING_POWER = 1.25


class Lookup(Drafter):
    """An n-gram model of the text, in which each length is interpolated with the shorter ones.

    So a guess is likelier the longer its matches are, and the more of them agree. An edit cuts all
    matches short, so it also follows a passage that is being copied past its edits.
    """

    def __init__(self, prompt: list[int]) -> None:
        self._prompt = prompt.copy()
        # The text, with a character for each token, so that `str.rfind` can search it.
        self._characters = ""
        # For each position that has been guessed at.
        self._copying: dict[int, Copying | None] = {}

    def guess(self, text: list[int], draft: list[int]) -> Guess | None:
        self._characters += _as_characters(text[len(self._characters) :])
        position = len(text) + len(draft)
        copying = self._copying.get(position - 1)
        if copying is not None:
            copying = copying.after((draft or text)[-1], self._prompt)
        chances: dict[int, float] = {}
        for length, ends in _matches(self._characters + _as_characters(draft)):
            followers = [text[end] if end < len(text) else draft[end - len(text)] for end in ends]
            chances = _interpolate(chances, followers)
            if length >= _COPIED_LENGTH:
                sources = [end for end in ends if end < len(self._prompt)]
                if sources and not (copying and copying.source in sources):
                    copying = Copying(sources[0])
        self._copying[position] = copying
        if copying is not None and (copied := copying.next_token(self._prompt)):
            token, share = copied
            chances = {other: chance * (1 - share) for other, chance in chances.items()}
            chances[token] = chances.get(token, 0.0) + share
        if not chances:
            return None
        likeliest = max(chances, key=chances.__getitem__)
        return guess_with_chance(likeliest, chances[likeliest] ** _CALIBRATING_POWER)


def _interpolate(shorter: dict[int, float], followers: list[int]) -> dict[int, float]:
    """Each token's chance, from those by shorter n-grams and what followed this one's matches."""
    votes = {token: chance * _SHORTER_WEIGHT for token, chance in shorter.items()}
    total = float(_SHORTER_WEIGHT)
    for age, token in enumerate(followers):
        weight = _EARLIER_WEIGHT**age
        votes[token] = votes.get(token, 0.0) + weight
        total += weight
    return {token: vote / total for token, vote in votes.items()}


def _matches(characters: str) -> Iterator[tuple[int, list[int]]]:
    """Each length at which the last tokens have earlier matches, and their ends, latest first."""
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
        yield length, ends


def _as_characters(tokens: list[int]) -> str:
    return "".join([chr(token % sys.maxunicode) for token in tokens])
