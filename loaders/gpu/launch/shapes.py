"""How a matmul is spread over a GPU."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import msgspec

from qpack.format_spec.base.sizes import ceil_div
from ..catalog import DEFAULT_CACHE_MODE, Engine, Kernel, cache_modes_for, matmul_kernel
from .matrix import Matrix

# The weights of a rough model, which only has to rank shapes. `qpack bench --tune` times them.
_STEPS_TO_START_AND_END = 1
_SMALL_BLOCK_WARPS = 4
# With many tokens, activations outweigh the weights, unless several tile rows share them in L1.
_MANY_TOKENS = 16
_ACTIVATION_SHARE = 1.0
_SHARING_ROW_WARPS = 4


class LaunchShape(msgspec.Struct, frozen=True):
    """A thread block takes `row_warps` tile rows, and `split` warps share each one's columns."""

    split: int
    row_warps: int
    cache_mode: str = DEFAULT_CACHE_MODE


@dataclass(frozen=True)
class Problem:
    """One launch: matrices of one layout that share an input, and the tokens of one pass."""

    matrices: Sequence[Matrix]
    first_outputs: Sequence[int]
    engine: Engine
    dtype: str
    tokens: int

    def kernel(self, cache_mode: str = DEFAULT_CACHE_MODE) -> Kernel:
        layout = self.matrices[0].layout
        return matmul_kernel(layout.name, self.engine, self.dtype, self.tokens, cache_mode)

    @cached_property
    def key(self) -> str:
        rows = "+".join(str(matrix.rows) for matrix in self.matrices)
        return f"{self.kernel().name} {rows}x{self.matrices[0].cols}"

    def candidates(self, arch: int) -> list[LaunchShape]:
        modes = cache_modes_for(self.matrices[0].layout, self.dtype, self.tokens)
        return [
            LaunchShape(shape.split, shape.row_warps, mode)
            for shape in self._shapes()
            for mode in modes
            if self.kernel(mode).oldest_arch <= arch
        ]

    def default_shape(self, multiprocessors: int) -> LaunchShape:
        return min(self._shapes(), key=lambda shape: self._cost(shape, multiprocessors))

    @property
    def _warps(self) -> int:
        return self.engine.warps(self.matrices[0].layout, self.dtype, self.tokens)

    def _shapes(self) -> list[LaunchShape]:
        """Those whose thread blocks fill a multiprocessor exactly."""
        return [
            LaunchShape(split, row_warps)
            for split in range(1, min(self._warps, self.matrices[0].blocks) + 1)
            for row_warps in (1, 2, 4, 8)
            if self._warps % (split * row_warps) == 0
        ]

    def _cost(self, shape: LaunchShape, multiprocessors: int) -> tuple[float, int, int]:
        """The time of the busiest multiprocessor, in steps of one tile. Ties go to fewer splits."""
        thread_blocks = sum(ceil_div(matrix.tile_rows, shape.row_warps) for matrix in self.matrices)
        warps = ceil_div(thread_blocks, multiprocessors) * shape.split * shape.row_warps
        steps = ceil_div(self.matrices[0].blocks, shape.split) + _STEPS_TO_START_AND_END
        # Too few warps cannot hide memory's latency, so they finish no sooner than a full set.
        time: float = steps * max(warps, self._warps)
        if self.tokens >= _MANY_TOKENS:
            time *= 1 + _ACTIVATION_SHARE / min(shape.row_warps, _SHARING_ROW_WARPS)
        return time, shape.split, abs(shape.row_warps * shape.split - _SMALL_BLOCK_WARPS)
