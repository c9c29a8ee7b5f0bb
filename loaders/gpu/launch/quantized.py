"""Launch the matmul kernels that read quantized weights directly."""

from collections.abc import Sequence

import numpy as np

from ..catalog import KEYS_TO_IDS, WARP
from ..runtime.device import Queue, Table
from .arguments import DTYPE_CODES, MAX_SEGMENTS, PRODUCT
from .shapes import LaunchShape, Problem

_MAX_GRID_Y = 65_535
_UNUSED_SEGMENT: tuple[int, ...] = (0, 0, 0, 0, 0, np.iinfo(np.int32).max)


class FusedLaunch:
    """All of a launch that does not depend on the activations, worked out once."""

    def __init__(self, problem: Problem, first_outputs: Sequence[int], shape: LaunchShape) -> None:
        self._kernel = problem.kernel(shape.cache_mode)
        self._tokens, self._row_blocks = problem.tokens, problem.matrices[0].blocks
        self._block = (WARP, shape.split, shape.row_warps)
        self._segments = [_UNUSED_SEGMENT] * MAX_SEGMENTS
        self._thread_blocks = 0
        for i, (matrix, first) in enumerate(zip(problem.matrices, first_outputs, strict=True)):
            self._segments[i] = matrix.fields(first, self._thread_blocks)
            self._thread_blocks += -(-matrix.tile_rows // shape.row_warps)

    def multiply(self, queue: Queue, x: Table, bias: Table | None, y: Table) -> None:
        pointers = (x.address, y.address, bias.address if bias else 0, 0)
        bias_dtype = DTYPE_CODES[bias.dtype] if bias else 0
        self._launch(queue, pointers, x.rows, (y.stride, DTYPE_CODES[y.dtype], bias_dtype))

    def rank(self, queue: Queue, x: Table, keys: Table) -> None:
        """Raise each token's key to that of its best row here. No logit is written."""
        step = _MAX_GRID_Y * self._tokens
        for first in range(0, x.rows, step):
            some = range(first, min(first + step, x.rows))
            pointers = (x.some_rows(some).address, 0, 0, keys.some_rows(some).address)
            self._launch(queue, pointers, len(some), (0, 0, 0))

    def _launch(
        self, queue: Queue, pointers: tuple[int, ...], batch: int, output: tuple[int, int, int]
    ) -> None:
        product = np.array([(self._segments, *pointers, batch, self._row_blocks, *output)], PRODUCT)
        grid = (self._thread_blocks, -(-batch // self._tokens), 1)
        queue.launch(self._kernel, grid, self._block, product)


def argmax(queue: Queue, launches: Sequence[FusedLaunch], x: Table, ids: Table) -> None:
    queue.device.zero(queue.stream, ids.address, ids.end - ids.address)
    for launch in launches:
        launch.rank(queue, x, ids)
    keys_to_ids(queue, ids)


def keys_to_ids(queue: Queue, keys: Table) -> None:
    grid, block = (-(-keys.rows // WARP), 1, 1), (WARP, 1, 1)
    queue.launch(KEYS_TO_IDS, grid, block, np.uint64(keys.address), np.int32(keys.rows))
