"""Launch the kernel that adds partial results."""

from qpack.format_spec.base.sizes import ceil_div
from qpack.loaders.gpu.catalog import ADD_PARTS
from qpack.loaders.gpu.runtime.device import Array2D, Stream
from .arguments import DTYPE_CODES, GATE_CODES, SUM, number_fields, struct

_THREADS = 128


def add_parts(
    stream: Stream,
    first: Array2D,
    count: int,
    part_stride: int,
    y: Array2D,
    bias: Array2D | None = None,
    gate: str | None = None,
    residual: int = 0,
) -> None:
    """Add `count` arrays like `first`, which start `part_stride` numbers apart, into `y`."""
    bias_address, bias_dtype = number_fields(bias)
    task = struct(
        SUM,
        parts=first.address,
        bias=bias_address,
        residual=residual,
        y=y.address,
        part_stride=part_stride,
        token_stride=first.stride,
        y_stride=y.stride,
        count=count,
        width=y.cols,
        part_dtype=DTYPE_CODES[first.dtype],
        bias_dtype=bias_dtype,
        y_dtype=DTYPE_CODES[y.dtype],
        gate=GATE_CODES[gate],
    )
    stream.launch(ADD_PARTS, (y.rows, ceil_div(y.cols, _THREADS), 1), (_THREADS, 1, 1), task)
