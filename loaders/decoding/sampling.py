"""Samples a token from logits on their own device, without synchronizing with the host."""

from dataclasses import dataclass
from typing import Any

import torch
import transformers
from torch import Tensor

# Probabilities are summed as integers, so the result is exact in any order and reproducible.
_PROBABILITY_UNITS = 2.0**40


@dataclass(frozen=True)
class Sampling:
    """Sampling options, run in transformers' order. With no `seed`, each text gets a new one."""

    temperature: float = 1.0
    top_k: int | None = None
    top_p: float | None = None
    min_p: float | None = None
    seed: int | None = None


class Sampler:
    """Draws each position's random number in advance on the CPU, the same for every device."""

    def __init__(self, sampling: Sampling, positions: int, device: torch.device) -> None:
        rules: list[tuple[Any, float | None]] = [
            (transformers.TemperatureLogitsWarper, float(sampling.temperature)),
            (transformers.TopKLogitsWarper, sampling.top_k),
            (transformers.TopPLogitsWarper, sampling.top_p),
            (transformers.MinPLogitsWarper, sampling.min_p),
        ]
        self._rules = [rule(value) for rule, value in rules if value is not None]
        self._given_seed, self._seed = sampling.seed, 0
        self._draws = torch.zeros(positions, dtype=torch.float64, device=device)

    def start(self) -> None:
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
        # With the largest logit at 0, even a tiny temperature cannot overflow to +inf.
        scores = scores - scores.amax(-1, keepdim=True)
        for rule in self._rules:
            scores = rule(None, scores)
        totals = (scores[0].softmax(-1) * _PROBABILITY_UNITS).long().cumsum(0)
        drawn = (self._draws[position] * totals[-1:]).long()
        return torch.searchsorted(totals, drawn, right=True).clamp_(max=len(totals) - 1)

    def _draw(self) -> None:
        generator = torch.Generator().manual_seed(self._seed)
        self._draws.copy_(torch.rand(self._draws.shape, dtype=torch.float64, generator=generator))
