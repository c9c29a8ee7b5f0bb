"""PTX's types as NumPy dtypes. The 16-bit floats are kept as raw bits."""

import numpy as np

WARP_SIZE = 32

DTYPES = {
    **{f"{kind}{8 * size}": np.dtype(f"u{size}") for kind in "bu" for size in (1, 2, 4, 8)},
    **{f"s{8 * size}": np.dtype(f"i{size}") for size in (1, 2, 4, 8)},
    "f16": np.dtype(np.uint16),
    "bf16": np.dtype(np.uint16),
    "f16x2": np.dtype(np.uint32),
    "bf16x2": np.dtype(np.uint32),
    "f32": np.dtype(np.float32),
    "f64": np.dtype(np.float64),
    "pred": np.dtype(bool),
}

_ALL_PATTERNS = np.arange(1 << 16, dtype=np.uint32)
with np.errstate(invalid="ignore"):
    # Indexed by bits. A look-up is faster than NumPy's conversion, above all for subnormals.
    HALF_VALUES = {
        "f16": _ALL_PATTERNS.astype(np.uint16).view(np.float16).astype(np.float64),
        "bf16": (_ALL_PATTERNS << 16).view(np.float32).astype(np.float64),
    }

_SMALLEST_NORMAL = np.array(np.finfo(np.float32).tiny)


def bit_width(type_name: str) -> int:
    return 8 * DTYPES[type_name].itemsize


def is_float(type_name: str) -> bool:
    return type_name.startswith(("f", "bf"))


def unsigned(type_name: str) -> str:
    """The untyped type of the same size."""
    return type_name if type_name == "pred" else f"b{bit_width(type_name)}"


def poison(count: int, dtype: np.dtype) -> np.ndarray:
    """Stands for undefined values: NaN in every float format, and never a valid address."""
    if dtype.kind == "b":
        return np.ones(count, bool)
    return np.full(count * dtype.itemsize, 0xFF, np.uint8).view(dtype)


def flush_subnormals(values: np.ndarray) -> np.ndarray:
    """Apply .ftz to float32 values. Multiplying keeps both NaN and the sign of zero."""
    return values * (np.abs(values) >= _SMALLEST_NORMAL)


def round_to_half(values: np.ndarray, type_name: str) -> np.ndarray:
    """The bits of the nearest f16 or bf16, ties to even."""
    if type_name == "f16":
        return values.astype(np.float16).view(np.uint16)
    # Going through float32 would round twice, so round to bf16's grid in float64.
    values = values.astype(np.float64)
    last_place = np.maximum(np.frexp(values)[1] - 8, -133)
    rounded = np.ldexp(np.rint(np.ldexp(values, -last_place)), last_place)
    return (rounded.astype(np.float32).view(np.uint32) >> 16).astype(np.uint16)
