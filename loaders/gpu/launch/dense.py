"""Launch the kernels that read unquantized arrays."""

import numpy as np

from qpack.format_spec.base.sizes import ceil_div, round_up
from qpack.loaders.gpu.catalog import COPY_BYTES, COPY_ROWS, MIXED_MATMUL, WARP, Kernel
from qpack.loaders.gpu.runtime.device import Array2D, Stream
from .arguments import dtype_code, row_ids

_COPY_THREADS = 256
_ITEMS_FOR_EACH_THREAD = 8
_WORD_BYTES = 16
_WORDS_FOR_EACH_THREAD = 4
_MIXED_WARPS = 4
_MAX_THREADS = 1024


def copy_rows(
    stream: Stream,
    source: Array2D,
    out: Array2D,
    ids: Array2D | None = None,
    bias: Array2D | None = None,
) -> None:
    pieces = ceil_div(source.cols, _COPY_THREADS * _ITEMS_FOR_EACH_THREAD)
    stream.launch(
        COPY_ROWS,
        (out.rows * pieces, 1, 1),
        (_COPY_THREADS, 1, 1),
        *_operands(source, bias, out),
        np.int64(source.stride),
        np.int64(source.rows),
        row_ids(ids),
        np.int64(out.stride),
        np.int64(source.cols),
        np.int32(pieces),
    )


def copy_bytes(stream: Stream, target: int, source: int, nbytes: int) -> None:
    """Copy device memory. Both addresses and `nbytes` must be multiples of 16."""
    words = nbytes // _WORD_BYTES
    grid = (ceil_div(words, _COPY_THREADS * _WORDS_FOR_EACH_THREAD), 1, 1)
    arguments = (np.uint64(target), np.uint64(source), np.int64(words))
    stream.launch(COPY_BYTES, grid, (_COPY_THREADS, 1, 1), *arguments)


def mixed_matmul(
    stream: Stream, weights: Array2D, x: Array2D, bias: Array2D | None, y: Array2D
) -> None:
    stream.launch(
        MIXED_MATMUL,
        (ceil_div(weights.rows, _MIXED_WARPS), x.rows, 1),
        (WARP, _MIXED_WARPS, 1),
        *_operands(weights, x, bias, y),
        np.int64(y.stride),
        np.int32(weights.rows),
        np.int64(weights.cols),
    )


def top_k(
    stream: Stream, kernel: Kernel, logits: Array2D, values: Array2D | None, ids: Array2D
) -> None:
    threads = min(_MAX_THREADS, round_up(logits.cols, WARP))
    stream.launch(
        kernel,
        (logits.rows, 1, 1),
        (threads, 1, 1),
        np.uint64(logits.address),
        np.int32(logits.cols),
        np.int32(ids.cols),
        np.uint64(values.address if values else 0),
        np.uint64(ids.address),
    )


def _operands(first: Array2D, *others: Array2D | None) -> list[np.generic]:
    """An address and a dtype code for each array. None gets the address 0."""
    arguments: list[np.generic] = []
    for array in (first, *others):
        if array is None:
            arguments += [np.uint64(0), dtype_code(first.dtype)]
        else:
            arguments += [np.uint64(array.address), dtype_code(array.dtype)]
    return arguments
