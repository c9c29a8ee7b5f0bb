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

_COPY_BYTES, _MOST_THREADS = 32, 1024
# About 4,096 threads keep the bus full.
_FETCH_GRID, _FETCH_BLOCK = (16, 1, 1), (256, 1, 1)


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
        routes, counts = replace(self.routes, moves=moves), moves + self._places * 8
        visit = struct(
            VISIT,
            routes=routes.as_struct().tobytes(),
            tensors=[*map(tuple, [*self.tensors, *[CachedTensor()] * MAX_SEGMENTS][:MAX_SEGMENTS])],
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
        one, listed, is_fetched = (1, 1, 1), (np.uint64(scratch), np.uint64(counts)), False
        try:
            stream.launch(
                PLAN_EXPERTS, one, (min(round_up(work, WARP), _MOST_THREADS), 1, 1), visit
            )
            stream.launch(FETCH_EXPERTS, _FETCH_GRID, _FETCH_BLOCK, *listed)
            is_fetched = True
            multiply(routes)
        finally:
            if self.state:
                arguments = (np.uint64(self.state), *listed, np.int32(is_fetched))
                stream.launch(RELEASE_EXPERTS, one, one, *arguments)

    @property
    def _places(self) -> int:
        return len(self.tensors) * len(self.routes.held)
