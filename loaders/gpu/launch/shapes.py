"""Launch shapes: how a matmul is divided among thread blocks and warps, and what that costs."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import msgspec

from qpack.format_spec.base.sizes import ceil_div
from qpack.format_spec.layouts.shipped import Layout
from qpack.loaders.gpu.catalog import WARP, MatmulKernel, matmul_kernel
from qpack.loaders.gpu.engines import EXACT_TOKENS, REGISTERS, STAGED, STEP_COLS, Engine
from qpack.loaders.gpu.runtime.device import Device
from .matrix import Matrix

# These must match rings.cu, activations.cu and pass_routed.cu.
_RING_STAGES = 3
_SMALL_STEP_BYTES = 2048
_TOKEN_STAGES = 2
_TOKEN_PADDING = 64
_SQUARES_BYTES = 512
_RUN_BYTES = 272
_GROUP_SUMS_BYTES = 512
_MOST_SLICES = 8
_LEAST_SLICE_COLS = 2 * STEP_COLS
# CUDA keeps this much of a multiprocessor's shared memory for each thread block.
_RESERVED_BYTES = 1024

# Coefficients of a rough cost model, which only has to rank shapes. `qpack bench --tune` measures
# the shapes instead.
_STEPS_TO_START_AND_END = 1
_STEPS_TO_NORM_A_STEP = 0.2
_STEPS_TO_ADD_SLICES = 1
_SMALL_BLOCK_WARPS = 4
# With many tokens, loading activations costs more than loading weights, unless several tile rows
# share them.
_ACTIVATION_SHARE = 1.0
_SHARING_ROW_WARPS = 4


class LaunchShape(msgspec.Struct, frozen=True):
    """A thread block takes `row_warps` tile rows, and `split` warps share each one's columns.

    With several `slices`, that many thread blocks share them too.
    """

    split: int
    row_warps: int
    pipeline: str = REGISTERS
    slices: int = 1


def step_bytes(layout: Layout) -> int:
    return STEP_COLS // layout.contract.cols * layout.contract.tile_bytes


def ring_stages(layout: Layout, pipeline: str) -> int:
    if step_bytes(layout) < _SMALL_STEP_BYTES and pipeline not in STAGED:
        return _RING_STAGES + 1
    return _RING_STAGES


@dataclass(frozen=True)
class Problem:
    """What one launch computes: matrices of one layout family that share an input.

    `tokens` is how many a thread block takes. If `normed_tokens` is not 0, the kernel first applies
    RMSNorm to that many tokens. With a `gate`, the two matrices are the gate and up projections.
    For an MoE matmul, `runs` is the expected number of runs (groups of one expert's tokens).
    Only if it `may_slice` do its shapes split the columns among thread blocks.
    """

    matrices: Sequence[Matrix]
    first_outputs: Sequence[int]
    engine: Engine
    dtype: str
    tokens: int
    normed_tokens: int = 0
    gate: str | None = None
    runs: int = 0
    may_slice: bool = False

    @cached_property
    def layouts(self) -> list[Layout]:
        by_name = {matrix.layout.name: matrix.layout for matrix in self.matrices}
        return [by_name[name] for name in sorted(by_name)]

    def kernel(self, pipeline: str = REGISTERS) -> MatmulKernel:
        names = tuple(layout.name for layout in self.layouts)
        variant = (pipeline, self.normed_tokens > 0, self.runs > 0)
        return matmul_kernel(names, self.engine, self.dtype, self.tokens, *variant)

    @cached_property
    def key(self) -> str:
        rows = ("*" if self.gate else "+").join(str(matrix.rows) for matrix in self.matrices)
        return f"{self.kernel().name} {rows}x{self.matrices[0].cols}"

    def thread_blocks(self, shape: LaunchShape) -> list[int]:
        """The thread blocks for each matrix. With a gate, the first's also compute the second."""
        if self.gate:
            return [ceil_div(self.matrices[0].tile_rows, shape.row_warps // 2), 0]
        return [ceil_div(matrix.tile_rows, shape.row_warps) for matrix in self.matrices]

    def all_thread_blocks(self, shape: LaunchShape) -> int:
        """For one pass. The slices' partial results are not gated."""
        if shape.slices > 1:
            return shape.slices * sum(
                ceil_div(matrix.tile_rows, shape.row_warps) for matrix in self.matrices
            )
        return sum(self.thread_blocks(shape)) * max(self.runs, 1)

    def shared_bytes(self, shape: LaunchShape) -> int:
        warps = shape.split * shape.row_warps
        ring = max(
            ring_stages(layout, shape.pipeline) * step_bytes(layout) for layout in self.layouts
        )
        nbytes = 0 if shape.pipeline == REGISTERS else warps * ring
        if self.normed_tokens:
            nbytes += _SQUARES_BYTES + self.normed_tokens * (
                2 * self.matrices[0].cols | _TOKEN_PADDING
            )
        elif shape.pipeline in STAGED:
            nbytes += shape.split * _TOKEN_STAGES * self.tokens * (2 * STEP_COLS | _TOKEN_PADDING)
            if self.tokens == EXACT_TOKENS:
                nbytes += shape.split * _GROUP_SUMS_BYTES
        sums = self.tokens * (self.matrices[0].tile_height + 4)
        return max(nbytes, 4 * warps * (sums + WARP - (sums + WARP // 2) % WARP))

    def candidates(self, pipelines: Sequence[str], device: Device) -> list[LaunchShape]:
        """The shapes that fit in shared memory, and whose thread blocks can fill an SM exactly."""
        most_slices = 1
        if self.may_slice:
            most_slices = min(self.matrices[0].cols // _LEAST_SLICE_COLS, _MOST_SLICES)
        shapes = [
            LaunchShape(split, row_warps, pipeline, slices)
            for pipeline in pipelines
            for slices in range(1, max(most_slices, 1) + 1)
            for split in range(1, min(self._warps(pipeline), self._steps(pipeline) // slices) + 1)
            for row_warps in ([STAGED[pipeline]] if pipeline in STAGED else (1, 2, 4, 8))
            if self._warps(pipeline) % (split * row_warps) == 0 and (row_warps > 1 or not self.gate)
        ]
        return [shape for shape in shapes if self.fits(shape, device)]

    def fits(self, shape: LaunchShape, device: Device) -> bool:
        return self._all_shared_bytes(shape) <= device.shared_bytes

    def _all_shared_bytes(self, shape: LaunchShape) -> int:
        """With the static part, which an MoE matmul has."""
        static_bytes = _RUN_BYTES if self.runs else 0
        return self.shared_bytes(shape) + static_bytes

    def resident_warps(self, shape: LaunchShape, device: Device) -> int:
        """A lower bound on the warps that are resident on one SM."""
        room = device.shared_bytes + _RESERVED_BYTES
        each = self._all_shared_bytes(shape) + _RESERVED_BYTES
        return min(self._warps(shape.pipeline), room // each * shape.split * shape.row_warps)

    def cost(self, shape: LaunchShape, device: Device) -> tuple[float, int, int]:
        """A sort key: the estimated time of the busiest SM, in steps. Ties go to fewer splits."""
        size = shape.split * shape.row_warps
        full = self._warps(shape.pipeline)
        warps = ceil_div(self.all_thread_blocks(shape), device.multiprocessors) * size
        splits = shape.split * shape.slices
        steps: float = ceil_div(self._steps(shape.pipeline), splits) + _STEPS_TO_START_AND_END
        if shape.slices > 1:
            steps += _STEPS_TO_ADD_SLICES
        steps += _STEPS_TO_NORM_A_STEP * self.normed_tokens * self._steps(shape.pipeline) / size
        # Too few warps cannot hide memory's latency, so they finish no sooner than a full set.
        time = steps * full * max(warps / self.resident_warps(shape, device), 1)
        if self.tokens >= EXACT_TOKENS:
            time *= 1 + _ACTIVATION_SHARE / min(shape.row_warps, _SHARING_ROW_WARPS)
        return time, splits, abs(size - _SMALL_BLOCK_WARPS)

    def _warps(self, pipeline: str) -> int:
        return self.engine.warps(self.layouts, self.dtype, self.tokens, pipeline)

    def _steps(self, pipeline: str) -> int:
        if pipeline == REGISTERS:
            return min(matrix.row_tiles for matrix in self.matrices)
        return ceil_div(self.matrices[0].cols, STEP_COLS)
