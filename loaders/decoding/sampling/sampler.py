"""Chooses each token from its logits, by transformers' rules."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from numbers import Integral, Real
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from qpack.format_spec.base.errors import QpackError, bad_value
from qpack.loaders.operators.base import Floats

_SMALLEST_WEIGHT = float(np.finfo(np.float32).tiny)
# Logits that are scaled by more than this could leave float32's range.
_LARGEST_FACTOR = 1e30
# The options that make decoding sample, each with its largest value.
RULES = {"temperature": math.inf, "top_k": math.inf, "top_p": 1, "min_p": 1}


@dataclass(frozen=True)
class Sampling:
    """Sampling options, run in transformers' order. With no `seed`, each text gets a new one.

    A temperature of 0 takes the likeliest token, after the repetition penalty.
    """

    temperature: float = 1.0
    top_k: int | None = None
    top_p: float | None = None
    min_p: float | None = None
    seed: int | None = None
    repetition_penalty: float = 1.0


class TokenLogprobs(NamedTuple):
    """A chosen token's log-probability, and those of the likeliest tokens, by id."""

    token: int
    logprob: float
    top: dict[int, float]


def is_count(value: Any) -> bool:
    return isinstance(value, Integral) and not isinstance(value, bool) and int(value) >= 0


def choose_sampling(
    defaults: Mapping[str, Any], do_sample: bool | None, penalty: Any, seed: Any, **given: Any
) -> Sampling | None:
    """The `given` RULES, over `defaults` in transformers' names. None is plain greedy decoding."""
    if do_sample is None:
        do_sample = defaults.get("do_sample") or any(value is not None for value in given.values())
    rules = {name: defaults.get(name) if given[name] is None else given[name] for name in RULES}
    for name, value in rules.items():
        if name == "top_k" and not (value is None or is_count(value)):
            raise bad_value(name, value, "a whole number from 0")
        if value is not None and not (isinstance(value, Real) and 0 <= float(value) <= RULES[name]):
            allowed = "a number from 0 to 1" if RULES[name] == 1 else "a number from 0"
            raise bad_value(name, value, allowed)
    if penalty is None:
        penalty = defaults.get("repetition_penalty")
    if penalty is None:
        penalty = 1.0
    if not (isinstance(penalty, Real) and float(penalty) > 0):
        raise bad_value("repetition_penalty", penalty, "a number above 0")
    if not (seed is None or (is_count(seed) and seed < 2**64)):
        raise bad_value("seed", seed, "a whole number from 0 to 2**64 - 1")
    penalty = min(max(float(penalty), 1 / _LARGEST_FACTOR), _LARGEST_FACTOR)
    temperature = 1.0 if rules["temperature"] is None else rules["temperature"]
    if not do_sample or temperature < 1 / _LARGEST_FACTOR:
        return None if penalty == 1 else Sampling(0.0, repetition_penalty=penalty)
    return Sampling(
        temperature=float(min(temperature, _LARGEST_FACTOR)),
        top_k=int(rules["top_k"] or 0) or None,
        top_p=None if rules["top_p"] in (None, 1) else float(rules["top_p"]),
        min_p=float(rules["min_p"] or 0) or None,
        seed=None if seed is None else int(seed),
        repetition_penalty=penalty,
    )


class Sampler:
    """Chooses the tokens of one reply. With no `sampling`, that is the likeliest each time."""

    def __init__(
        self,
        sampling: Sampling | None = None,
        prompt: Sequence[int] = (),
        suppressed: Sequence[int] = (),
    ) -> None:
        # Whether `choose` only takes the likeliest token that is not `suppressed`.
        self.is_greedy = sampling is None
        self.suppressed = suppressed
        # For each chosen token, if they were asked for.
        self.logprobs: list[TokenLogprobs] | None = None
        self._sampling = sampling or Sampling(temperature=0.0)
        self._suppressed = np.array(suppressed, np.intp)
        self._seen = set(prompt)
        if self._sampling.temperature:
            self._random = np.random.default_rng(self._sampling.seed)
            # A seed fixes a random number for each position, whatever the device.
            self._random.random(len(prompt))

    def choose(self, scores: Floats) -> int:
        """The token for these logits, which it overwrites."""
        with np.errstate(over="ignore", under="ignore"):
            if self._sampling.repetition_penalty != 1:
                self._penalize(scores)
            scores[self._suppressed] = -np.inf
            token = int(scores.argmax())
            if scores[token] == -np.inf:
                raise QpackError("every token is suppressed, so none can be generated")
            if self._sampling.temperature:
                token = self._draw(*candidates(scores, self._sampling))
        self._seen.add(token)
        return token

    def _penalize(self, scores: Floats) -> None:
        seen = np.fromiter(self._seen, np.intp, len(self._seen))
        logits = scores[seen]
        penalty = self._sampling.repetition_penalty
        lowered = np.where(logits < 0, logits * penalty, logits / penalty)
        scores[seen] = np.minimum(lowered, np.finfo(np.float32).max)

    def _draw(self, ids: NDArray[np.intp], weights: Floats) -> int:
        totals = weights.cumsum(dtype=np.float64)
        drawn = self._random.random() * totals[-1]
        return int(ids[totals[:-1].searchsorted(drawn, side="right")])


def candidates(scores: Floats, sampling: Sampling) -> tuple[NDArray[np.intp], Floats]:
    """The tokens that the rules leave, and their probabilities relative to the likeliest one's."""
    top_ids = None
    if sampling.top_k and sampling.top_k < len(scores):
        least = np.partition(scores, -sampling.top_k)[-sampling.top_k]
        top_ids = np.flatnonzero(scores >= least)
        scores = scores[top_ids]
    # With the largest logit at 0, even a tiny temperature cannot overflow to +inf.
    weights = scores - scores.max()
    weights /= sampling.temperature
    np.exp(weights, out=weights)
    least_weight = max(sampling.min_p or 0.0, _SMALLEST_WEIGHT)
    if sampling.top_p is None:
        kept = np.flatnonzero(weights >= least_weight)
    else:
        kept = _nucleus(weights, sampling.top_p, least_weight)
    return kept if top_ids is None else top_ids[kept], weights[kept]


def _nucleus(weights: Floats, top_p: float, least_weight: float) -> NDArray[np.intp]:
    """The fewest tokens that have `top_p` of the whole weight, less those under `least_weight`."""
    total = float(weights.sum(dtype=np.float64))
    # Tokens that are lighter than this cannot add up to what is left out, so they need no sorting.
    negligible = (1 - top_p) * total / len(weights)
    ids = np.flatnonzero(weights >= max(negligible, least_weight))
    weights = weights[ids]
    descending = np.sort(weights)[::-1]
    count = 1 + int(descending[:-1].cumsum(dtype=np.float64).searchsorted(top_p * total))
    lightest = descending[count - 1]
    is_kept = weights > lightest
    ties = np.flatnonzero(weights == lightest)
    is_kept[ties[: count - np.count_nonzero(is_kept)]] = True
    return ids.compress(is_kept)
