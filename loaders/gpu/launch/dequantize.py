"""Launch the kernels that dequantize rows of weights."""

import numpy as np

from qpack.format_spec.base.sizes import ceil_div
from qpack.loaders.gpu.catalog import WARP, dequantize_kernel
from qpack.loaders.gpu.runtime.device import Array2D, Stream
from .arguments import MATRIX, by_value, row_ids
from .dense import copy_rows
from .matrix import Matrix

_WARPS = 4


def dequantize(
    stream: Stream, source: Matrix | Array2D, out: Array2D, ids: Array2D | None = None
) -> None:
    """Fill `out` with all rows of `source`, or with those that `ids` name."""
    if isinstance(source, Array2D):
        copy_rows(stream, source, out, ids)
        return
    assert out.stride == out.cols
    items = out.rows if ids else source.tile_rows
    stream.launch(
        dequantize_kernel(source.layout.name, out.dtype),
        (ceil_div(items * source.blocks, _WARPS), 1, 1),
        (WARP, _WARPS, 1),
        by_value(MATRIX, source.fields()),
        np.int32(source.blocks),
        row_ids(ids),
        np.int32(items),
        np.uint64(out.address),
    )
