"""The kernels' structs and enums, mirrored in NumPy. CuPy does not check that they match."""

from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

from qpack.format_spec.layouts.types.float8 import E4M3_DTYPE
from qpack.loaders.core.dtypes import ITEM_BYTES
from qpack.loaders.gpu.runtime.device import Array2D

StructArgument: TypeAlias = NDArray[np.void]

MAX_SEGMENTS = 4
MAX_PLANES = 4
DTYPE_CODES = {"float32": 0, "float16": 1, "bfloat16": 2, E4M3_DTYPE: 3}
GATE_CODES = {None: 0, "silu": 1, "gelu": 2, "gelu_tanh": 3, "swiglu_oai": 4}


def _fields(kind: str, names: str) -> list[tuple[str, str]]:
    return [(name, kind) for name in names.split()]


MATRIX = np.dtype(
    _fields("u8", "tiles side_plane")
    + _fields("i8", "expert_bytes")
    + _fields("i4", "expert_rows side_stride rows first_output first_thread_block type tensor"),
    align=True,
)
ROW_IDS = np.dtype(_fields("u8", "ids") + _fields("i8", "id_bytes"), align=True)
ROUTES = np.dtype(
    [
        ("ids", ROW_IDS),
        *_fields("u8", "runs factors scales moves"),
        *_fields("i4", "first_expert experts all_experts first_wanted wanted pairs_in_input"),
        *_fields("i4", "bias_stride factor_dtype gate_of_y"),
    ],
    align=True,
)
PRODUCT = np.dtype(
    [
        ("segments", MATRIX, MAX_SEGMENTS),
        *_fields("u8", "x y bias best residual norm"),
        *_fields("i4", "tokens cols y_stride x_dtype y_dtype bias_dtype gate"),
        ("epsilon", "f4"),
        ("routes", ROUTES),
    ],
    align=True,
)
SUM = np.dtype(
    _fields("u8", "parts bias residual y")
    + _fields("i8", "part_stride token_stride y_stride")
    + _fields("i4", "count width part_dtype bias_dtype y_dtype gate"),
    align=True,
)
NUMBERS = np.dtype([("data", "u8"), ("dtype", "i4")], align=True)
ROUTER_INPUT = np.dtype(
    [
        *((name, NUMBERS) for name in ("weights", "x", "bias", "norm", "experts_norm")),
        *_fields("u8", "normed logits"),
        ("cols", "i4"),
        ("epsilon", "f4"),
    ],
    align=True,
)
CHOICE = np.dtype(
    [
        *((name, NUMBERS) for name in ("logits", "correction", "expert_scales")),
        *_fields("u8", "scores weights ids"),
        *_fields("i4", "experts chosen groups groups_used is_sigmoid normalizes"),
        *_fields("f4", "scale least_sum"),
    ],
    align=True,
)
CACHED_TENSOR = np.dtype(
    _fields("u8", "home entries slots pool staging")
    + _fields("i8", "expert_bytes slot_bytes")
    + _fields("i4", "slot_count"),
    align=True,
)
VISIT = np.dtype(
    [
        ("routes", (np.void, ROUTES.itemsize)),
        ("tensors", CACHED_TENSOR, MAX_SEGMENTS),
        *_fields("u8", "state copies counts used"),
        *_fields("i4", "pairs tensor_count half_life is_prefill"),
    ],
    align=True,
)
PLANE = np.dtype(
    _fields("i8", "start tile_row_stride block_stride strip_stride")
    + _fields("u4", "tile_offset strip_bytes"),
    align=True,
)
MOVE = np.dtype(
    [
        ("planes", PLANE, MAX_PLANES),
        *_fields("u8", "table tiles raw"),
        *_fields("i4", "to_tiles depth target_bytes rows_in_tile block_bytes row_blocks"),
        *_fields("i4", "expert_rows expert_tile_rows tiles_start first_tile_row first_row end_row"),
    ],
    align=True,
)


def struct(dtype: np.dtype[np.void], /, **fields: object) -> StructArgument:
    """Build a struct argument from keywords. Every field must be given."""
    return by_value(dtype, tuple(fields[name] for name in dtype.names or ()))


def by_value(dtype: np.dtype[np.void], fields: tuple[object, ...]) -> StructArgument:
    """Build a struct argument as a one-element array, which CuPy passes by value.

    It is viewed as opaque bytes, since CuPy would otherwise process its fields at every launch.
    """
    return np.array([fields], dtype).view((np.void, dtype.itemsize))


def dtype_code(dtype: str) -> np.int32:
    return np.int32(DTYPE_CODES[dtype])


def id_fields(ids: Array2D | None) -> tuple[int, int]:
    """The fields of ROW_IDS for an array of ids, or for none."""
    return (ids.address, ITEM_BYTES[ids.dtype]) if ids else (0, 0)


def number_fields(array: Array2D | None) -> tuple[int, int]:
    """The fields of NUMBERS for an array of floats, or for none."""
    return (array.address, DTYPE_CODES[array.dtype]) if array else (0, 0)


def row_ids(ids: Array2D | None) -> StructArgument:
    return by_value(ROW_IDS, id_fields(ids))
