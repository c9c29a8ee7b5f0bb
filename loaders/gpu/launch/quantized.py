"""Launch the matmul kernels that read quantized weights directly."""

from collections.abc import Sequence

import numpy as np

from qpack.format_spec.base.sizes import ceil_div
from ..catalog import KEYS_TO_IDS, WARP
from ..runtime.device import Stream, Table
from .arguments import DTYPE_CODES, MAX_SEGMENTS, PRODUCT
from .shapes import LaunchShape, Problem

_MAX_GRID_Y = 65_535
_UNUSED_SEGMENT: tuple[int, ...] = (0, 0, 0, 0, 0, np.iinfo(np.int32).max)


class MatmulLaunch:
    """All of a launch that does not depend on the activations, worked out once."""

    def __init__(self, problem: Problem, first_outputs: Sequence[int], shape: LaunchShape) -> None:
        self._kernel = problem.kernel(shape.cache_mode)
        self._tokens, self._row_blocks = problem.tokens, problem.matrices[0].blocks
        self._block = (WARP, shape.split, shape.row_warps)
        self._segments = [_UNUSED_SEGMENT] * MAX_SEGMENTS
        self._thread_blocks = 0
        for i, (matrix, first) in enumerate(zip(problem.matrices, first_outputs, strict=True)):
            self._segments[i] = matrix.fields(first, self._thread_blocks)
            self._thread_blocks += ceil_div(matrix.tile_rows, shape.row_warps)

    def multiply(self, stream: Stream, x: Table, bias: Table | None, y: Table) -> None:
        pointers = (x.address, y.address, bias.address if bias else 0, 0)
        bias_dtype = DTYPE_CODES[bias.dtype] if bias else 0
        self._launch(stream, pointers, x.rows, (y.stride, DTYPE_CODES[y.dtype], bias_dtype))

    def rank(self, stream: Stream, x: Table, keys: Table) -> None:
        """Raise each token's key to that of its best row here. No logit is written."""
        step = _MAX_GRID_Y * self._tokens
        for first in range(0, x.rows, step):
            some = range(first, min(first + step, x.rows))
            pointers = (x.some_rows(some).address, 0, 0, keys.some_rows(some).address)
            self._launch(stream, pointers, len(some), (0, 0, 0))

    def _launch(
        self, stream: Stream, pointers: tuple[int, ...], batch: int, output: tuple[int, int, int]
    ) -> None:
        product = np.array([(self._segments, *pointers, batch, self._row_blocks, *output)], PRODUCT)
        grid = (self._thread_blocks, ceil_div(batch, self._tokens), 1)
        stream.launch(self._kernel, grid, self._block, product)


def argmax(stream: Stream, launches: Sequence[MatmulLaunch], x: Table, ids: Table) -> None:
    stream.device.zero(stream.handle, ids.address, ids.end - ids.address)
    for launch in launches:
        launch.rank(stream, x, ids)
    keys_to_ids(stream, ids)


def keys_to_ids(stream: Stream, keys: Table) -> None:
    grid, block = (ceil_div(keys.rows, WARP), 1, 1), (WARP, 1, 1)
    stream.launch(KEYS_TO_IDS, grid, block, np.uint64(keys.address), np.int32(keys.rows))
