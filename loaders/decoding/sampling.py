"""Samples a token from logits on their own device, without synchronizing with the host."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from numbers import Integral, Real
from typing import Any

import torch
import transformers
from torch import Tensor

from qpack.format_spec.base.errors import bad_value

# Probabilities are summed as integers, so the result is exact in any order and reproducible.
_PROBABILITY_UNITS = 2.0**40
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


def is_count(value: Any) -> bool:
    return isinstance(value, Integral) and not isinstance(value, bool) and int(value) >= 0


def choose_sampling(
    config: Any, do_sample: bool | None, penalty: Any, seed: Any, **given: Any
) -> Sampling | None:
    """The `given` RULES, over those of a GenerationConfig. None means plain greedy decoding."""
    if do_sample is None:
        do_sample = config.do_sample or any(value is not None for value in given.values())
    rules = {name: getattr(config, name) if given[name] is None else given[name] for name in RULES}
    for name, value in rules.items():
        if name == "top_k" and not (value is None or is_count(value)):
            raise bad_value(name, value, "a whole number from 0")
        if value is not None and not (isinstance(value, Real) and 0 <= float(value) <= RULES[name]):
            raise bad_value(name, value, "a number from 0" + " to 1" * (RULES[name] == 1))
    penalty = next(one for one in (penalty, config.repetition_penalty, 1.0) if one is not None)
    if not (isinstance(penalty, Real) and float(penalty) > 0):
        raise bad_value("repetition_penalty", penalty, "a number above 0")
    if not (seed is None or (is_count(seed) and seed < 2**64)):
        raise bad_value("seed", seed, "a whole number from 0 to 2**64 - 1")
    penalty = min(max(float(penalty), 1 / _LARGEST_FACTOR), _LARGEST_FACTOR)
    temperature = 1.0 if rules["temperature"] is None else rules["temperature"]
    if not do_sample or temperature < 1 / _LARGEST_FACTOR:
        return None if penalty == 1 else Sampling(0.0, repetition_penalty=penalty)
    return Sampling(
        temperature=min(temperature, _LARGEST_FACTOR),
        top_k=int(rules["top_k"] or 0) or None,
        top_p=None if rules["top_p"] == 1 else rules["top_p"],
        min_p=rules["min_p"] or None,
        seed=None if seed is None else int(seed),
        repetition_penalty=penalty,
    )


class Sampler:
    """Draws each position's random number in advance on the CPU, the same for every device."""

    def __init__(
        self, sampling: Sampling, positions: int, device: torch.device, vocabulary: int = 0
    ) -> None:
        rules: list[tuple[Any, float | None]] = [
            (transformers.TemperatureLogitsWarper, float(sampling.temperature) or None),
            (transformers.TopKLogitsWarper, sampling.top_k),
            (transformers.TopPLogitsWarper, sampling.top_p),
            (transformers.MinPLogitsWarper, sampling.min_p),
        ]
        self._rules = [rule(value) for rule, value in rules if value is not None]
        self._given_seed, self._seed = sampling.seed, 0
        self._draws = torch.zeros(positions, dtype=torch.float64, device=device)
        self._is_greedy, self._penalty = not sampling.temperature, sampling.repetition_penalty
        # transformers' penalty takes a list of ids, whose growth a CUDA graph cannot follow.
        self._seen = torch.zeros((1, vocabulary), dtype=torch.bool, device=device)

    def start(self, prompt: Sequence[int] = ()) -> None:
        if self._penalty != 1:
            ids = torch.tensor(list(prompt), dtype=torch.int64, device=self._seen.device)
            self._seen.zero_().index_fill_(-1, ids, True)
        self._seed = torch.Generator().seed() if self._given_seed is None else self._given_seed
        self._draw()

    def reserve(self, positions: int) -> None:
        """Resize the buffer of random numbers. Each position keeps its value."""
        if positions != len(self._draws):
            self._draws = self._draws.new_empty(positions)
            self._draw()

    def choose(self, logits: Tensor, position: Tensor) -> Tensor:
        """Sample one token from logits of shape (1, vocabulary)."""
        scores = logits.float()
        if self._penalty == 1:
            return self._pick(scores, position)
        lowered = torch.where(scores < 0, scores * self._penalty, scores / self._penalty)
        token = self._pick(torch.where(self._seen, lowered, scores), position)
        self._seen.index_fill_(-1, token, True)
        return token

    def _pick(self, scores: Tensor, position: Tensor) -> Tensor:
        if self._is_greedy:
            return scores.argmax(-1)
        # With the largest logit at 0, even a tiny temperature cannot overflow to +inf.
        scores = scores - scores.amax(-1, keepdim=True)
        for rule in self._rules:
            scores = rule(None, scores)
        totals = (scores[0].softmax(-1) * _PROBABILITY_UNITS).long().cumsum(0)
        drawn = (self._draws[position] * totals[-1:]).long()
        return torch.searchsorted(totals, drawn, right=True).clamp_(max=len(totals) - 1)

    def _draw(self) -> None:
        generator = torch.Generator().manual_seed(self._seed)
        draws = torch.empty_like(self._draws, device="cpu").uniform_(generator=generator)
        self._draws.copy_(draws)
