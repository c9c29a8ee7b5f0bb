"""Estimates from a load plan: the bytes on each path, and the GPU memory with a KV cache."""

from collections.abc import Sequence
from dataclasses import dataclass

from qpack.loaders.core.placement import Placement
from .loading.upload import RingSize


def quantized_bytes_by_path(placements: Sequence[Placement]) -> dict[str, int]:
    """The GGUF bytes of quantized tensors on each path. Replayed tensors count as packed."""
    found = dict.fromkeys(["packed", "raw", "expanded", "unsupported"], 0)
    for placement in placements:
        if placement.tensor.type.block_weights != 1:
            path = {"replayed": "packed", "dense": "expanded"}.get(placement.path, placement.path)
            found[path] += placement.tensor.nbytes
    return found


@dataclass(frozen=True)
class GpuMemory:
    weights: int
    while_loading: int

    @staticmethod
    def of(placements: Sequence[Placement]) -> "GpuMemory":
        weights = sum(placement.aligned_bytes for placement in placements)
        return GpuMemory(weights, weights + RingSize.of(placements).device_bytes)

    def with_cache(self, cache_bytes: int) -> int:
        """Peak memory with a KV cache, which is allocated after the staging buffers are freed."""
        return max(self.while_loading, self.weights + cache_bytes)

    def largest_context(self, memory: int, bytes_a_token: int) -> int:
        return (memory - self.weights) // bytes_a_token if self.while_loading <= memory else 0
