"""One load's experts in host memory, and the cache that keeps the most used of them on the GPU."""

from collections.abc import Mapping, Sequence
from itertools import accumulate

import numpy as np

from qpack.loaders.core.offload import ENTRY_BYTES, SLOT_BYTES, STATE_BYTES, CachePlan, slot_bytes
from qpack.loaders.core.placement import Placement
from qpack.loaders.gpu.launch.expert_cache import CachedTensor
from qpack.loaders.gpu.launch.matrix import Matrix
from qpack.loaders.gpu.runtime.device import Device
from qpack.loaders.gpu.self_tests.cache_policy import HALF_LIFE_TOKENS

# A torch operator gets only a weight's address, so that is how a matmul finds its cache.
_open_caches: list["ExpertCache"] = []


class ExpertCache:
    """It lies in zeroed GPU memory at `address`. `homes` has each tensor's mapped address."""

    def __init__(
        self,
        gpu: Device,
        plan: CachePlan,
        address: int,
        experts: Sequence[Placement],
        homes: Mapping[str, int],
    ) -> None:
        self._gpu = gpu
        self.state = address if plan.nbytes else 0
        self.half_life = HALF_LIFE_TOKENS * len(experts)
        counts = (ENTRY_BYTES * placement.tensor.experts for placement in experts)
        *entries, slots = accumulate(counts, initial=address + STATE_BYTES)
        pool = address + plan.table_bytes
        pools = {}
        for size, count in plan.slots.items():
            pools[size] = CachedTensor(slots=slots, pool=pool, slot_bytes=size, slot_count=count)
            slots += SLOT_BYTES * count
            pool += size * count
        self._tensors = {}
        for placement, own_entries in zip(experts, entries, strict=True):
            home = homes[placement.tensor.name]
            tensor = pools[slot_bytes(placement)]._replace(home=home, entries=own_entries)
            self._tensors[range(home, home + placement.nbytes)] = tensor
        _open_caches.append(self)

    @staticmethod
    def holding(gpu: Device, matrices: Sequence[Matrix]) -> "ExpertCache | None":
        """The cache of these experts, or None if they are on the GPU."""
        caches = (cache for cache in tuple(_open_caches) if cache._gpu is gpu)
        return next((cache for cache in caches if all(map(cache.tensor_of, matrices))), None)

    def tensor_of(self, matrix: Matrix) -> CachedTensor | None:
        """The experts from this one on."""
        for span, tensor in self._tensors.items():
            if matrix.tiles in span:
                expert = (matrix.tiles - span.start) // matrix.expert_bytes
                entries = tensor.entries + ENTRY_BYTES * expert
                return tensor._replace(
                    home=matrix.tiles, entries=entries, expert_bytes=matrix.expert_bytes
                )
        return None

    def hit_rate(self) -> float | None:
        if not self.state:
            return 0.0
        self._gpu.wait_for_uses()
        with self._gpu.beside_captures(), self._gpu.new_stream() as stream:
            *_, hits, misses = self._gpu.download(stream, self.state, STATE_BYTES).view(np.int64)
        return float(hits / (hits + misses)) if hits + misses else None

    def release(self) -> None:
        _open_caches.remove(self)
