"""The penalties for tokens that a text has already."""

from collections import Counter, deque
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from .candidates import Candidates
from .options import Sampling

_LARGEST_LOGIT = np.finfo(np.float32).max


class Penalties:
    def __init__(self, sampling: Sampling, prompt: Sequence[int]) -> None:
        self._sampling = sampling
        self._recent = _TokenCounts(prompt, sampling.repeat_last_n)
        self._reply = _TokenCounts((), None)

    def add(self, token: int) -> None:
        self._recent.add(token)
        self._reply.add(token)

    def apply(self, candidates: Candidates) -> None:
        """Lower their logits, in place."""
        sampling = self._sampling
        logits = candidates.logits
        if sampling.repetition_penalty != 1:
            places, _ = self._recent.among(candidates)
            repeated = logits[places]
            penalty = sampling.repetition_penalty
            lowered = np.where(repeated < 0, repeated * penalty, repeated / penalty)
            logits[places] = np.minimum(lowered, _LARGEST_LOGIT)
        if sampling.presence_penalty or sampling.frequency_penalty:
            counted = self._recent if sampling.counts_prompt else self._reply
            places, counts = counted.among(candidates)
            logits[places] -= counts * sampling.frequency_penalty + sampling.presence_penalty


class _TokenCounts:
    """How often each token is among the last `window` of a text, or in all of it."""

    def __init__(self, tokens: Sequence[int], window: int | None) -> None:
        self._tokens = deque(tokens, maxlen=window)
        self._counts = Counter(self._tokens)

    def add(self, token: int) -> None:
        self._counts[token] += 1
        if len(self._tokens) == self._tokens.maxlen:
            oldest = self._tokens[0] if self._tokens else token
            self._counts[oldest] -= 1
            if not self._counts[oldest]:
                del self._counts[oldest]
        self._tokens.append(token)

    def among(self, candidates: Candidates) -> tuple[NDArray[np.intp], NDArray[np.intp]]:
        """The places of the candidates that occur, and how often each does."""
        tokens = np.fromiter(self._counts, np.intp)
        counts = np.fromiter(self._counts.values(), np.intp)
        places = candidates.ids[:-1].searchsorted(tokens)
        is_candidate = candidates.ids[places] == tokens
        return places[is_candidate], counts[is_candidate]
