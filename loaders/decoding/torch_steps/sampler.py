"""Samples a token from logits on their own device, without synchronizing with the host."""

import secrets
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
import transformers
from torch import Tensor

from qpack.loaders.decoding.sampling import Sampling

# Probabilities are summed as integers, so the result is exact in any order and reproducible.
_PROBABILITY_UNITS = 2.0**40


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
        self._seed = secrets.randbits(64) if self._given_seed is None else self._given_seed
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
        draws = np.random.default_rng(self._seed).random(len(self._draws))
        self._draws.copy_(torch.from_numpy(draws))
