"""Prompt lookup: guesses that the text goes on as it did after the same tokens before."""

import sys

from .drafter import Drafter, Guess

# The lengths of the matches that are searched for, each with how often it is usually right.
_PRIORS = {1: 0.2, 2: 0.35, 3: 0.5, 4: 0.6, 6: 0.7, 8: 0.8, 12: 0.9, 20: 0.95}


class Lookup(Drafter):
    """It takes the latest of the longest matches. A longer match is a better kind of guess."""

    def __init__(self) -> None:
        # The text, with a character for each token, so that `str.rfind` can search it.
        self._characters = ""

    def guess(self, text: list[int], draft: list[int]) -> Guess | None:
        self._characters += _as_characters(text[len(self._characters) :])
        characters = self._characters + _as_characters(draft)
        # A longer match ends where a shorter one does, so each search goes on from the last.
        end = len(characters) - 1
        longest = 0
        for length in _PRIORS:
            start = characters.rfind(characters[-length:], 0, end)
            if start < 0:
                break
            end = start + length
            longest = length
        if not longest:
            return None
        token = text[end] if end < len(text) else draft[end - len(text)]
        return Guess(token, longest, _PRIORS[longest])


def _as_characters(tokens: list[int]) -> str:
    return "".join([chr(token % sys.maxunicode) for token in tokens])
