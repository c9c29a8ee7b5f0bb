"""Choose a token from logits, on their own device and with nothing read back."""

from dataclasses import dataclass
from typing import Any

import torch
import transformers
from torch import Tensor

# Probabilities are added up as integers, whose sum has no order and so repeats bit for bit.
_PROBABILITY_UNITS = 2.0**40


@dataclass(frozen=True)
class Sampling:
    """transformers' rules, in its order. With no `seed`, each text gets a new one."""

    temperature: float = 1.0
    top_k: int | None = None
    top_p: float | None = None
    min_p: float | None = None
    seed: int | None = None


class Sampler:
    """A random number for each position is drawn beforehand, so a seed means the same anywhere."""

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
        """Another number moves the draws, and keeps their values."""
        if positions != len(self._draws):
            self._draws = self._draws.new_empty(positions)
            self._draw()

    def choose(self, logits: Tensor, position: Tensor) -> Tensor:
        """For logits of shape (1, vocabulary)."""
        scores = logits.float()
        # With the best at 0, no temperature is so low that it overflows.
        scores = scores - scores.amax(-1, keepdim=True)
        for rule in self._rules:
            scores = rule(None, scores)
        totals = (scores[0].softmax(-1) * _PROBABILITY_UNITS).long().cumsum(0)
        drawn = (self._draws[position] * totals[-1:]).long()
        return torch.searchsorted(totals, drawn, right=True).clamp_(max=len(totals) - 1)

    def _draw(self) -> None:
        generator = torch.Generator().manual_seed(self._seed)
        self._draws.copy_(torch.rand(self._draws.shape, dtype=torch.float64, generator=generator))
