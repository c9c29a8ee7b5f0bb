"""The general matmul, for prefill, float32 activations and dense weights: expand, then cuBLAS."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from ...format_spec.limits import MIB
from ..dtypes import ITEM_BYTES
from .arguments import dtype_code
from .catalog import MIXED_MATMUL, WARP
from .device import Queue, Table
from .expand import expand
from .matrix import Matrix

# Holds a 14,336 x 4,096 matrix whole: thinner slices would leave cuBLAS too few tiles for a GPU.
SLICE_BYTES = 112 * MIB
WORKSPACE_BYTES = 16 * MIB
_SLICE_ROW_MULTIPLE = 32
_LARGEST_MIXED_BATCH = 16
_MIXED_WARPS = 4


def scratch_bytes(weights: Matrix | Table, x: Table) -> int:
    if _is_mixed(weights, x):
        return 0
    if _is_ready(weights, x):
        return WORKSPACE_BYTES
    return WORKSPACE_BYTES + len(next(_slices(weights, x))) * x.cols * ITEM_BYTES[x.dtype]


def multiply(
    queue: Queue, weights: Matrix | Table, x: Table, bias: Table | None, y: Table, scratch: int
) -> None:
    if _is_mixed(weights, x):
        assert isinstance(weights, Table)
        _multiply_mixed(queue, weights, x, bias, y)
        return
    if bias:
        expand(queue, replace(bias, rows=y.rows, stride=0), y)
    workspace, add = range(scratch, scratch + WORKSPACE_BYTES), bias is not None
    if _is_ready(weights, x):
        assert isinstance(weights, Table)
        queue.device.gemm(queue.stream, x, weights, y, add, workspace)
        return
    for rows in _slices(weights, x):
        expanded = Table.dense(workspace.stop, x.dtype, len(rows), x.cols)
        expand(queue, weights.some_rows(rows), expanded)
        queue.device.gemm(
            queue.stream, x, expanded, y.some_cols(rows.start, len(rows)), add, workspace
        )


def _is_ready(weights: Matrix | Table, x: Table) -> bool:
    return isinstance(weights, Table) and weights.dtype == x.dtype


def _is_mixed(weights: Matrix | Table, x: Table) -> bool:
    """Whether rounding dense weights to x's type would cost a small batch its exactness."""
    is_small = x.rows <= _LARGEST_MIXED_BATCH
    return is_small and isinstance(weights, Table) and weights.dtype != x.dtype


def _slices(weights: Matrix | Table, x: Table) -> Iterator[range]:
    """As few as fit, and about equal."""
    unit = _SLICE_ROW_MULTIPLE
    units, fitting = -(-weights.rows // unit), SLICE_BYTES // (unit * x.cols * ITEM_BYTES[x.dtype])
    count = -(-units // max(fitting, 1))
    step = -(-units // count) * unit
    for first in range(0, weights.rows, step):
        yield range(first, min(first + step, weights.rows))


def _multiply_mixed(queue: Queue, weights: Table, x: Table, bias: Table | None, y: Table) -> None:
    operands = [weights, x, bias or replace(x, address=0), y]
    queue.launch(
        MIXED_MATMUL,
        (-(-weights.rows // _MIXED_WARPS), x.rows, 1),
        (WARP, _MIXED_WARPS, 1),
        *(part for t in operands for part in (np.uint64(t.address), dtype_code(t.dtype))),
        np.int64(y.stride),
        np.int32(weights.rows),
        np.int64(weights.cols),
    )
