"""Launch the kernels that turn rows of weights into plain numbers."""

import numpy as np
from numpy.typing import NDArray

from ..dtypes import ITEM_BYTES
from .arguments import MATRIX, ROW_IDS, dtype_code, struct
from .catalog import COPY_ROWS, WARP, dequantize_kernel
from .device import Queue, Table
from .matrix import Matrix

_WARPS = 4
_COPY_THREADS = 256
_ITEMS_FOR_EACH_THREAD = 8


def expand(queue: Queue, source: Matrix | Table, out: Table, ids: Table | None = None) -> None:
    """Fill `out` with all rows of `source`, or with those that `ids` name."""
    wanted = struct(
        ROW_IDS, ids=ids.address if ids else 0, id_bytes=ITEM_BYTES[ids.dtype] if ids else 0
    )
    if isinstance(source, Table):
        _copy_rows(queue, source, out, wanted)
        return
    assert out.stride == out.cols
    items = out.rows if ids else source.tile_rows
    queue.launch(
        dequantize_kernel(source.layout.name, out.dtype),
        (-(-items * source.blocks // _WARPS), 1, 1),
        (WARP, _WARPS, 1),
        np.array([source.fields()], MATRIX),
        np.int32(source.blocks),
        wanted,
        np.int32(items),
        np.uint64(out.address),
    )


def _copy_rows(queue: Queue, source: Table, out: Table, wanted: NDArray[np.void]) -> None:
    pieces = -(-source.cols // (_COPY_THREADS * _ITEMS_FOR_EACH_THREAD))
    queue.launch(
        COPY_ROWS,
        (out.rows * pieces, 1, 1),
        (_COPY_THREADS, 1, 1),
        np.uint64(source.address),
        dtype_code(source.dtype),
        np.int64(source.stride),
        np.int64(source.rows),
        wanted,
        np.uint64(out.address),
        dtype_code(out.dtype),
        np.int64(out.stride),
        np.int64(source.cols),
        np.int32(pieces),
    )
