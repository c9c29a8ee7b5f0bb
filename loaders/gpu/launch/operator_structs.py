"""The structs of the engine's kernels, mirrored in NumPy. CuPy does not check that they match."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from qpack.loaders.core.dtypes import ITEM_BYTES
from qpack.loaders.gpu.runtime.device import Array2D
from qpack.loaders.gpu.runtime.memory import GpuMemory, dtype_of
from qpack.loaders.operators.batch import Batch, KvLayer
from qpack.loaders.operators.elementwise import Norm
from .arguments import DTYPE_CODES, MAX_SEGMENTS

ACTIVATION_CODES = {None: 0, "silu": 1, "gelu_tanh": 2, "sigmoid": 3, "tanh": 4}
_ADDRESS = "u8"
_LONG = "i8"
_INT = "i4"
_FLOAT = "f4"


def _struct(**fields: Any) -> np.dtype[Any]:
    return np.dtype(list(fields.items()), align=True)


VIEW = _struct(
    data=_ADDRESS, token_stride=_LONG, head_stride=_LONG, heads=_INT, size=_INT, dtype=_INT
)
NORM = _struct(weights=_ADDRESS, bias=_ADDRESS, epsilon=_FLOAT)
BATCH = _struct(tokens=_ADDRESS, size=_INT)
KV_LAYER = _struct(
    offset=_LONG, heads=_INT, window=_INT, entry_bytes=_INT, value_offset=_INT, dtype=_INT
)
NORMALIZE = _struct(x=VIEW, out=VIEW, residual=VIEW, gate=VIEW, norm=NORM, scale=_FLOAT)
POINTWISE = _struct(x=VIEW, out=VIEW, factor=VIEW, residual=VIEW, activation=_INT, scale=_FLOAT)
KEEP_ROWS = _struct(x=VIEW, ids=_ADDRESS, count=_INT)
SUM_EXPERTS = _struct(
    terms=VIEW, out=VIEW, residual=VIEW, shared=VIEW, x=VIEW, gate=_ADDRESS, scale=_FLOAT
)
EPILOGUE = _struct(
    product=VIEW,
    out=VIEW,
    residual=VIEW,
    experts=_ADDRESS,
    factors=_ADDRESS,
    bias=_ADDRESS,
    scales=_ADDRESS,
    matrix_ends=(_INT, MAX_SEGMENTS),
    expert_count=_INT,
    gate=_INT,
    scale=_FLOAT,
)
ROPE_STORE = _struct(
    batch=BATCH,
    cache=KV_LAYER,
    queries=VIEW,
    keys=VIEW,
    values=VIEW,
    query_norm=NORM,
    key_norm=NORM,
    value_norm=NORM,
    angles=_ADDRESS,
    pairs=_INT,
    first_rotated=_INT,
    is_interleaved=_INT,
)
ATTEND = _struct(
    batch=BATCH,
    cache=KV_LAYER,
    queries=VIEW,
    out=VIEW,
    sinks=_ADDRESS,
    partial=_ADDRESS,
    group=_INT,
    splits=_INT,
    scale=_FLOAT,
    cap=_FLOAT,
)
CONV = _struct(
    batch=BATCH, offset=_LONG, x=VIEW, out=VIEW, weights=_ADDRESS, taps=_INT, activation=_INT
)
DELTA_RULE = _struct(
    batch=BATCH,
    offset=_LONG,
    queries=VIEW,
    keys=VIEW,
    values=VIEW,
    beta=VIEW,
    alpha=VIEW,
    out=VIEW,
    a=_ADDRESS,
    dt_bias=_ADDRESS,
    key_heads=_ADDRESS,
    epsilon=_FLOAT,
)
_NO_VIEW = (0, 0, 0, 0, 0, 0)


def view_fields(memory: GpuMemory, buffer: NDArray[Any] | None) -> tuple[int, ...]:
    """A buffer without heads has one."""
    if buffer is None:
        return _NO_VIEW
    heads = buffer if buffer.ndim == 3 else buffer[:, None]
    strides = (stride // heads.itemsize for stride in heads.strides[:2])
    return (memory.address(buffer), *strides, *heads.shape[1:], DTYPE_CODES[dtype_of(buffer)])


def table_view_fields(table: Array2D | None) -> tuple[int, ...]:
    if table is None:
        return _NO_VIEW
    return table.address, table.stride, 0, 1, table.cols, DTYPE_CODES[table.dtype]


def norm_fields(memory: GpuMemory, norm: Norm | None) -> tuple[int, int, float]:
    if norm is None:
        return 0, 0, 0.0
    return memory.address(norm.weights), memory.address(norm.bias), norm.epsilon


def batch_fields(memory: GpuMemory, batch: Batch) -> tuple[int, int]:
    return memory.address(batch.records), batch.size


def layer_fields(layer: KvLayer) -> tuple[int, ...]:
    item_bytes = ITEM_BYTES[layer.dtype]
    entry = (layer.stored_size * item_bytes, layer.value_start * item_bytes)
    return (layer.offset, layer.heads, layer.window or 0, *entry, DTYPE_CODES[layer.dtype])
