"""`Drafter`: what every kind of draft looks like to the rest."""

from abc import ABC, abstractmethod
from bisect import bisect_left
from collections.abc import Hashable
from typing import NamedTuple

import numpy as np

from qpack.loaders.operators.base import Floats

# The bounds of the chances that count as one kind of guess. Near 1, small differences decide how
# long a draft should be.
_CHANCES = (0.0, 0.1, 0.17, 0.25, 0.35, 0.5, 0.65, 0.78, 0.87, 0.93, 1.0)
# Even a guess that seems certain fails now and then.
_MOST_CHANCE = 0.97
# The likeliest token is right more often than its probability says: about that to this power.
_CALIBRATING_POWER = 0.75
# Logits this far under the largest add nothing to a softmax's sum.
_NEGLIGIBLE_LOGIT = 10


class Guess(NamedTuple):
    """Guesses of one `kind` are right about equally often. `prior` is how often, until measured."""

    token: int
    kind: Hashable
    prior: float


class Drafter(ABC):
    """Guesses the tokens of one request. It gets the request's `text`, which only ever grows."""

    @abstractmethod
    def guess(self, text: list[int], draft: list[int]) -> Guess | None:
        """The token after the text and the `draft`, which has the tokens guessed so far."""

    def seconds(self, draft: list[int]) -> float:
        """How long that would take."""
        return 0.0

    def follow(self, text: list[int], hidden: Floats | None, end: int) -> None:  # noqa: B027
        """The model has now taken in `text[:end]`. `hidden` is of the last of those tokens."""

    def close(self) -> None:  # noqa: B027
        """The request has ended."""


def guess_with_chance(token: int, chance: float) -> Guess:
    """Its kind is the range that `chance` is in."""
    chance *= _MOST_CHANCE
    level = bisect_left(_CHANCES, chance)
    return Guess(token, level, prior=(_CHANCES[level - 1] + _CHANCES[level]) / 2)


def likeliest(logits: Floats) -> Guess | None:
    """A model's guess, whose kind is how sure the model is of it."""
    token = int(logits.argmax())
    largest = logits[token]
    if not np.isfinite(largest):
        return None
    rivals = logits[logits >= largest - _NEGLIGIBLE_LOGIT]
    probability = 1 / float(np.exp(rivals - largest).sum())
    return guess_with_chance(token, probability**_CALIBRATING_POWER)
