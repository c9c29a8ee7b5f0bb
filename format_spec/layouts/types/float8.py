"""Unquantized numbers of 8 bits. A matrix of them often has a second scale, as a tensor."""

import numpy as np
from numpy.typing import NDArray

from .record import QuantType


def _e4m3_values() -> NDArray[np.float32]:
    """The value of each byte: a sign, 4 bits of exponent and 3 of mantissa, with no infinity."""
    exponents, mantissas = np.divmod(np.arange(128), 8)
    sizes = np.where(exponents, (8 + mantissas) * 2.0 ** (exponents - 10), mantissas * 2.0**-9)
    sizes[-1] = np.nan
    return np.concatenate([sizes, -sizes]).astype(np.float32)


E4M3_DTYPE = "float8_e4m3"
E4M3_VALUES = _e4m3_values()

RECORDS = (
    QuantType(
        "F8_E4M3",
        type_id=43,
        block_weights=1,
        block_bytes=1,
        scale_offsets=(),
        decode=E4M3_VALUES.take,
        has_tensor_scale=True,
        dtype=E4M3_DTYPE,
    ),
)
