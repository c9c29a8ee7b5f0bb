"""ggml's tensor types: their block sizes, and dequantization in NumPy."""

from collections.abc import Iterator
from functools import cache

import gguf
import msgspec
import numpy as np
from numpy.typing import NDArray

from qpack.format_spec.base.digests import Bytes
from .types import RECORDS, record_of

FLOAT_DTYPES = {"F32": "float32", "F16": "float16", "BF16": "bfloat16"}
# Those, and the floats that only weights can be.
WEIGHT_DTYPES = FLOAT_DTYPES | {
    name: record.dtype for name, record in RECORDS.items() if record.dtype
}
NUMBER_DTYPES = {"I8": "i1", "I16": "<i2", "I32": "<i4", "I64": "<i8", "F64": "<f8"}
# Decoding makes several temporary arrays; at this size they stay in the CPU's cache.
_WEIGHTS_AT_ONCE = 1 << 19


class GgmlType(msgspec.Struct, frozen=True):
    """A tensor type. Both block sizes are 0 for a type that the writer did not know."""

    id: int
    name: str
    block_weights: int
    block_bytes: int

    @property
    def known(self) -> bool:
        return self.block_bytes > 0 and self == type_by_id(self.id)

    @property
    def decodable(self) -> bool:
        return self.known and _decodable(self)

    @property
    def scale_offsets(self) -> tuple[int, ...]:
        if not self.decodable or self.block_weights == 1:
            return ()
        return record_of(self.name).scale_offsets


@cache
def _known_types() -> dict[int, GgmlType]:
    types = {
        kind.value: GgmlType(
            kind.value, kind.name, weights, record_of(kind.name).block_bytes or nbytes
        )
        for kind, (weights, nbytes) in gguf.GGML_QUANT_SIZES.items()
    }
    for name, record in RECORDS.items():
        if record.type_id is not None and record.block_bytes is not None:
            sizes = (record.block_weights, record.block_bytes)
            types[record.type_id] = GgmlType(record.type_id, name, *sizes)
    return types


def type_by_id(type_id: int) -> GgmlType:
    return _known_types().get(type_id) or GgmlType(type_id, f"type {type_id}", 0, 0)


def type_by_name(name: str) -> GgmlType:
    return type_by_id(record_of(name).type_id or gguf.GGMLQuantizationType[name].value)


@cache
def _decodable(kind: GgmlType) -> bool:
    try:
        decode(kind, np.zeros(kind.block_bytes, np.uint8))
    except NotImplementedError:
        return False
    return True


def decode(kind: GgmlType, blocks: Bytes) -> NDArray[np.float32]:
    """Dequantize whole GGUF blocks into a flat array."""
    if blocks.size == 0:
        return np.zeros(0, np.float32)
    flat = np.ascontiguousarray(blocks).reshape(-1)
    with np.errstate(invalid="ignore", over="ignore"):
        if kind.name in NUMBER_DTYPES:
            return flat.view(NUMBER_DTYPES[kind.name]).astype(np.float32)
        if own := record_of(kind.name).decode:
            return own(flat.reshape(-1, kind.block_bytes)).reshape(-1)
        # gguf decodes 16 rows at a time, so one long row avoids a Python loop over blocks.
        return gguf.dequantize(flat, gguf.GGMLQuantizationType(kind.id))


def decode_rows(kind: GgmlType, blocks: Bytes) -> Iterator[tuple[int, NDArray[np.float32]]]:
    """Dequantize [row, byte] blocks a few rows at a time, yielding (first row, values)."""
    cols = blocks.shape[1] // kind.block_bytes * kind.block_weights
    step = max(1, _WEIGHTS_AT_ONCE // cols)
    for first in range(0, len(blocks), step):
        yield first, decode(kind, blocks[first : first + step]).reshape(-1, cols)
