"""Converts between NumPy's numbers and those in a GPU's memory, where bfloat16 is one more type."""

from typing import Any

import numpy as np
from numpy.typing import NDArray


def encoded(array: NDArray[Any], dtype: str) -> NDArray[Any]:
    """A contiguous array of that dtype, or for bfloat16 one of its bits."""
    if dtype != "bfloat16":
        return np.ascontiguousarray(array, dtype)
    bits = np.ascontiguousarray(array, np.float32).view(np.uint32)
    rounded = ((bits + 0x7FFF + (bits >> 16 & 1)) >> 16).astype(np.uint16)
    return np.where(np.isnan(array), np.uint16(0x7FFF), rounded)


def decoded(data: NDArray[Any], dtype: str) -> NDArray[Any]:
    """The numbers in these bytes. Those of bfloat16 come as float32."""
    if dtype != "bfloat16":
        return data.view(dtype)
    return (data.view(np.uint16).astype(np.uint32) << 16).view(np.float32)
