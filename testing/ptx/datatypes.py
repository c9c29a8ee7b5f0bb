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


def bit_width(type_name: str) -> int:
    return 8 * DTYPES[type_name].itemsize


def is_float(type_name: str) -> bool:
    return type_name.startswith(("f", "bf"))


def kind_of(type_name: str) -> str:
    """How the core's operations name a type: float, signed or unsigned."""
    return "f" if is_float(type_name) else "s" if type_name.startswith("s") else "u"
