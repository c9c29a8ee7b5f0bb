"""The forward pass of a Llama-like model on the CPU, as a prepared list of kernel calls."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from qpack.loaders.cpu.kv_cache import empty_kv_cache
from .cpu_layers import Buffers, Call, CpuLayer
from .kv_cache import cache_length
from .rotation import rotary_angles
from .step import Step

# Prefill runs in chunks of this size, to bound activation memory.
_PROMPT_TOKENS_AT_ONCE = 512


class CpuStep(Step):
    """Its KV cache has the attention kernel's layout. Raises KernelError if that is unavailable."""

    def __init__(self, model: Any, layers: list[CpuLayer], capacity: int) -> None:
        self._body, self._layers, self._most, self._slots = model.model, layers, capacity, 0
        self._embedding_scale = getattr(model.config, "embedding_multiplier", 1.0)
        self._bound, self._heads = layers[0].qkv.bound, layers[0].heads
        # float16 halves the KV cache's traffic, and its error is small beside int8 activations'.
        self._cache_dtype = "float32" if self._bound.cpu.activations == "exact" else "float16"
        self._attend = self._bound.engine.attention(self._heads.size, self._cache_dtype)
        self._threads = self._bound.threads(for_torch=True)
        self._caches = [self._empty_cache(0) for _ in layers]
        self._position, self._angles = np.zeros(1, np.int64), np.zeros(0, np.float32)
        self.position = torch.from_numpy(self._position)
        self._watches = {watch for layer in layers for watch in layer.watches}
        self._one_token: tuple[Buffers, list[Call]] | None = None

    @property
    def slots(self) -> int:
        return self._slots

    def reserve(self, length: int) -> bool:
        if length <= self._slots:
            return False
        self._slots, self._one_token, slots = 0, None, min(cache_length(length), self._most)
        # One layer at a time, so that two whole KV caches are never in memory at once.
        for index, old in enumerate(self._caches):
            self._caches[index] = new = self._empty_cache(slots)
            new[: len(old)] = old[: len(new)]
        self._angles, self._slots = rotary_angles(self._body, slots).numpy(), slots
        return True

    def rewind(self, length: int) -> int:
        self._position[0] = length = min(length, int(self._position[0]))
        return length

    def run(self, ids: Tensor, every_position: bool = False) -> Tensor:
        if len(ids) == 1:
            self._one_token = self._one_token or self._prepare(1)
            return self._run(ids, *self._one_token)
        states = []
        for some in torch.split(ids, _PROMPT_TOKENS_AT_ONCE):
            hidden = self._run(some, *self._prepare(len(some), every_position))
            states.append(hidden if every_position else hidden[-1:].clone())
        return torch.cat(states) if every_position else states[-1]

    def _empty_cache(self, slots: int) -> Any:
        return empty_kv_cache(slots, self._heads.keys, self._heads.size, self._cache_dtype)

    def _prepare(self, tokens: int, every_position: bool = False) -> tuple[Buffers, list[Call]]:
        buffers = Buffers(self._threads, self._position, self._angles)
        x, calls = buffers.floats("hidden", tokens, self._bound.cols), []
        for layer, cache in zip(self._layers, self._caches, strict=True):
            calls += layer.attention_calls(buffers, x, self._attend, cache)
            needs_all = every_position or layer is not self._layers[-1]
            calls += layer.mlp_calls(buffers, x if needs_all else x[-1:])
        return buffers, calls

    def _run(self, ids: Tensor, buffers: Buffers, calls: list[Call]) -> Tensor:
        assert self._position[0] + len(ids) <= self._slots, "the KV cache has no room"
        x = torch.from_numpy(buffers.floats("hidden", len(ids), self._bound.cols))
        torch.mul(self._body.embed_tokens(ids), self._embedding_scale, out=x)
        # torch's threads may have changed in number, or been lost in a fork.
        self._threads.openmp = self._bound.threads(for_torch=True).openmp
        _memory = [layer.hold() for layer in self._layers]
        for watch in self._watches:
            watch.check()
        for call in calls:
            call()
        self._position += len(ids)
        hidden: Tensor = self._body.norm(x)
        return hidden
