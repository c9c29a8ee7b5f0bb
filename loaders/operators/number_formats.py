"""Converts between NumPy's numbers and those in a GPU's memory, which has two more dtypes."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from qpack.format_spec.layouts.types.float8 import E4M3_DTYPE, E4M3_VALUES


def encoded(array: NDArray[np.generic], dtype: str) -> NDArray[Any]:
    """A contiguous array of that dtype, or one of its bits if NumPy lacks it."""
    if dtype == E4M3_DTYPE:
        return _nearest_e4m3(array)
    if dtype != "bfloat16":
        return np.ascontiguousarray(array, dtype)
    bits = np.ascontiguousarray(array, np.float32).view(np.uint32)
    rounded = ((bits + 0x7FFF + (bits >> 16 & 1)) >> 16).astype(np.uint16)
    return np.where(np.isnan(array), np.uint16(0x7FFF), rounded)


def _nearest_e4m3(array: NDArray[np.generic]) -> NDArray[np.uint8]:
    """For samples: a tie goes towards zero, and what is too large becomes the largest number."""
    sizes = E4M3_VALUES[:0x7F]
    codes = np.searchsorted((sizes[:-1] + sizes[1:]) / 2, np.abs(array))
    return np.asarray(np.where(np.signbit(array), codes | 0x80, codes), np.uint8)


def decoded(data: NDArray[np.generic], dtype: str) -> NDArray[Any]:
    """The numbers in these bytes. Those of a dtype that NumPy lacks come as float32."""
    if dtype == E4M3_DTYPE:
        return E4M3_VALUES[data.view(np.uint8)]
    if dtype != "bfloat16":
        return data.view(dtype)
    return (data.view(np.uint16).astype(np.uint32) << 16).view(np.float32)
