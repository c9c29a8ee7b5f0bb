"""Launch the expert cache's kernels around an MoE matmul. expert_cache.cu explains the fields."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from qpack.format_spec.base.sizes import round_up
from qpack.loaders.gpu.catalog import FETCH_EXPERTS, PLAN_EXPERTS, RELEASE_EXPERTS, WARP
from qpack.loaders.gpu.runtime.device import Stream
from .arguments import MAX_SEGMENTS, VISIT, struct
from .routes import Routes

_COPY_BYTES = 32
_MOST_THREADS = 1024
# About 4,096 threads keep the bus full.
_FETCH_GRID = (16, 1, 1)
_FETCH_BLOCK = (256, 1, 1)


class CachedTensor(NamedTuple):
    home: int = 0
    entries: int = 0
    slots: int = 0
    pool: int = 0
    staging: int = 0
    expert_bytes: int = 0
    slot_bytes: int = 0
    slot_count: int = 0


@dataclass(frozen=True)
class Visit:
    """One matmul's use of the cache, for the experts that `routes` wants."""

    routes: Routes
    tensors: Sequence[CachedTensor]
    state: int
    half_life: int
    is_prefill: bool

    @property
    def scratch_bytes(self) -> int:
        return self._places * (_COPY_BYTES + 8) + 4 * (2 + len(self.routes.held))

    def around(self, stream: Stream, scratch: int, multiply: Callable[[Routes], None]) -> None:
        """Call `multiply` with routes that lead to the experts' copies on the GPU."""
        moves = scratch + self._places * _COPY_BYTES
        routes = replace(self.routes, moves=moves)
        counts = moves + self._places * 8
        unused = [CachedTensor()] * (MAX_SEGMENTS - len(self.tensors))
        visit = struct(
            VISIT,
            routes=routes.as_struct().tobytes(),
            tensors=[tuple(tensor) for tensor in [*self.tensors, *unused]],
            state=self.state,
            copies=scratch,
            counts=counts,
            used=counts + 8,
            pairs=routes.pairs,
            tensor_count=len(self.tensors),
            half_life=self.half_life,
            is_prefill=self.is_prefill,
        )
        work = max(routes.pairs, *(tensor.slot_count for tensor in self.tensors))
        threads = min(round_up(work, WARP), _MOST_THREADS)
        copy_list = (np.uint64(scratch), np.uint64(counts))
        is_fetched = False
        try:
            stream.launch(PLAN_EXPERTS, (1, 1, 1), (threads, 1, 1), visit)
            stream.launch(FETCH_EXPERTS, _FETCH_GRID, _FETCH_BLOCK, *copy_list)
            is_fetched = True
            multiply(routes)
        finally:
            if self.state:
                arguments = (np.uint64(self.state), *copy_list, np.int32(is_fetched))
                stream.launch(RELEASE_EXPERTS, (1, 1, 1), (1, 1, 1), *arguments)

    @property
    def _places(self) -> int:
        return len(self.tensors) * len(self.routes.held)
