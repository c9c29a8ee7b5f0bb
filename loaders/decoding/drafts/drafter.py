"""`Drafter`: what every kind of draft looks like to the rest."""

from abc import ABC, abstractmethod
from collections.abc import Hashable
from typing import NamedTuple

import numpy as np

from qpack.loaders.operators.base import Floats

_CONFIDENCE_LEVELS = 5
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


def likeliest(logits: Floats) -> Guess | None:
    """A model's guess, whose kind is how sure the model is of it."""
    token = int(logits.argmax())
    largest = logits[token]
    if not np.isfinite(largest):
        return None
    rivals = logits[logits >= largest - _NEGLIGIBLE_LOGIT]
    probability = 1 / float(np.exp(rivals - largest).sum())
    level = min(int(probability * _CONFIDENCE_LEVELS), _CONFIDENCE_LEVELS - 1)
    return Guess(token, level, prior=(level + 1.5) / (_CONFIDENCE_LEVELS + 1))
