"""Drafts from a model's own multi-token prediction (MTP) layer."""

from typing import NamedTuple

import numpy as np

from qpack.loaders.engine.caches import Sequence
from qpack.loaders.engine.mtp import Mtp, Prediction
from qpack.loaders.operators.base import Floats
from .drafter import Drafter, Guess, likeliest
from .timing import GuessTimes

# The layer takes in the text along with its next guess, unless this many tokens wait for it.
_MOST_WAITING_TOKENS = 16


class _Waiting(NamedTuple):
    """The model's hidden states at the positions before `end`."""

    hidden: Floats
    end: int

    @property
    def start(self) -> int:
        return self.end - len(self.hidden)


class MtpDrafter(Drafter):
    """The layer's KV cache is in the pages of the request's `sequence`, and is reused with them."""

    def __init__(self, mtp: Mtp, times: GuessTimes, sequence: Sequence) -> None:
        self._mtp = mtp
        self._times = times
        self._sequence = sequence
        self._waiting: _Waiting | None = None
        # The layer's own result for each place of the present draft, which the next place reads.
        self._predictions: list[Prediction] = []

    def guess(self, text: list[int], draft: list[int]) -> Guess | None:
        waiting = self._waiting
        if waiting is None or waiting.end != len(text) - 1:
            return None
        del self._predictions[len(draft) :]
        if not self._predictions:
            self._predict(waiting.start, text[waiting.start + 1 :], waiting.hidden)
            self._waiting = _Waiting(waiting.hidden[-1:], waiting.end)
        for place in range(len(self._predictions) - 1, len(draft)):
            self._predict(waiting.end + place, [draft[place]], self._predictions[-1].hidden)
        return likeliest(self._predictions[-1].logits)

    def seconds(self, draft: list[int]) -> float:
        """It must also go through the places that the lookup has filled."""
        return self._times.seconds * max(len(draft) + 1 - len(self._predictions), 1)

    def follow(self, text: list[int], hidden: Floats | None, end: int) -> None:
        assert hidden is not None
        self._predictions = []
        if self._waiting is not None and self._waiting.end == end - len(hidden):
            hidden = np.concatenate([self._waiting.hidden, hidden])
        if len(hidden) > _MOST_WAITING_TOKENS:
            start = end - len(hidden)
            self._mtp.take_in(self._sequence, start, text[start + 1 : end], hidden[:-1])
            hidden = hidden[-1:].copy()
        self._waiting = _Waiting(hidden, end)

    def _predict(self, start: int, tokens: list[int], hidden: Floats) -> None:
        with self._times.timing():
            self._predictions.append(self._mtp.predict(self._sequence, start, tokens, hidden))
