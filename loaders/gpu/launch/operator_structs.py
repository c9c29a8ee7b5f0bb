"""The structs of the engine's kernels, mirrored in NumPy. CuPy does not check that they match."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from qpack.loaders.core.dtypes import ITEM_BYTES
from qpack.loaders.gpu.runtime.device import Array2D
from qpack.loaders.gpu.runtime.memory import GpuMemory, dtype_of
from qpack.loaders.operators.attention import Rotation
from qpack.loaders.operators.batch import Batch, KvLayer
from qpack.loaders.operators.elementwise import Norm
from .arguments import DTYPE_CODES, MAX_SEGMENTS

ACTIVATION_CODES = {
    None: 0,
    "silu": 1,
    "gelu_tanh": 2,
    "sigmoid": 3,
    "tanh": 4,
    "sigmoid_of_root": 5,
}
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
NORMALIZE = _struct(
    x=VIEW,
    out=VIEW,
    residual=VIEW,
    gate=VIEW,
    norm=NORM,
    activation=_INT,
    weight_stride=_INT,
    scale=_FLOAT,
)
POINTWISE = _struct(
    x=VIEW, out=VIEW, factor=VIEW, residual=VIEW, activation=_INT, scale=_FLOAT, input_scale=_FLOAT
)
DOT = _struct(x=VIEW, vector=VIEW, out=VIEW)
CLIP_LENGTH = _struct(x=VIEW, factors=VIEW, weights=_ADDRESS, limit=_FLOAT, epsilon=_FLOAT)
MIX_RESIDUALS = _struct(states=VIEW, queries=VIEW, out=VIEW, epsilon=_FLOAT)
KEEP_ROWS = _struct(x=VIEW, ids=_ADDRESS, count=_INT)
SUM_EXPERTS = _struct(
    terms=VIEW,
    gates=VIEW,
    out=VIEW,
    residual=VIEW,
    shared=VIEW,
    x=VIEW,
    gate=_ADDRESS,
    scale=_FLOAT,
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
ROTATION = _struct(angles=_ADDRESS, pairs=_INT, first=_INT, is_interleaved=_INT)
ROPE_STORE = _struct(
    batch=BATCH,
    cache=KV_LAYER,
    queries=VIEW,
    keys=VIEW,
    values=VIEW,
    query_norm=NORM,
    key_norm=NORM,
    value_norm=NORM,
    rotation=ROTATION,
)
ATTEND = _struct(
    batch=BATCH,
    cache=KV_LAYER,
    queries=VIEW,
    out=VIEW,
    sinks=VIEW,
    relative_queries=VIEW,
    relative_keys=_ADDRESS,
    block_mask=_ADDRESS,
    partial=_ADDRESS,
    group=_INT,
    splits=_INT,
    relative_extent=_INT,
    mask_words=_INT,
    block_tokens=_INT,
    scale=_FLOAT,
    cap=_FLOAT,
)
INDEX_LAYER = _struct(offset=_LONG, size=_INT, block_tokens=_INT, kept_blocks=_INT)
INDEX_STORE = _struct(
    batch=BATCH,
    cache=INDEX_LAYER,
    queries=VIEW,
    keys=VIEW,
    query_norm=NORM,
    key_norm=NORM,
    rotation=ROTATION,
    block_rotation=ROTATION,
)
SCORE_BLOCKS = _struct(batch=BATCH, cache=INDEX_LAYER, queries=VIEW, scores=VIEW, first=_INT)
CHOOSE_BLOCKS = _struct(
    batch=BATCH, cache=INDEX_LAYER, scores=VIEW, mask=_ADDRESS, mask_words=_INT, first=_INT
)
CONV = _struct(
    batch=BATCH,
    offset=_LONG,
    x=VIEW,
    out=VIEW,
    dynamic=VIEW,
    weights=_ADDRESS,
    taps=_INT,
    activation=_INT,
    scale=_FLOAT,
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


def view_fields(memory: GpuMemory, buffer: NDArray[np.generic] | None) -> tuple[int, ...]:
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


def rotation_fields(memory: GpuMemory, rotation: Rotation | None) -> tuple[int, ...]:
    if rotation is None:
        return 0, 0, 0, 0
    pairs = rotation.angles.shape[1] // 2
    return memory.address(rotation.angles), pairs, rotation.first, rotation.is_interleaved


def mask_words(mask: NDArray[np.generic] | None) -> int:
    """The 32-bit words in a token's row of a block mask."""
    return 0 if mask is None else mask.strides[0] // 4


def batch_fields(memory: GpuMemory, batch: Batch) -> tuple[int, int]:
    return memory.address(batch.records), batch.size


def layer_fields(layer: KvLayer) -> tuple[int, ...]:
    item_bytes = ITEM_BYTES[layer.dtype]
    entry = (layer.stored_size * item_bytes, layer.value_start * item_bytes)
    return (layer.offset, layer.heads, layer.window or 0, *entry, DTYPE_CODES[layer.dtype])
