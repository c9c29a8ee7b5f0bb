"""Layouts for unquantized matrices, whose block is one number. They never appear in a file."""

from .contracts import Contract, Field, Piece, Plane
from .ggml_types import WEIGHT_DTYPES, type_by_name
from .shipped import RAW, Layout


def _plain(name: str) -> Layout:
    nbytes = type_by_name(name).block_bytes
    plane = Plane(nbytes, (Piece("w", 0, f"b:{8 * nbytes}:1"),))
    return Layout(RAW, Contract(name, (Field("w", 1, 8 * nbytes),), 1, 1, (plane,), 1, 1))


PLAIN_LAYOUTS = {dtype: _plain(name) for name, dtype in WEIGHT_DTYPES.items()}
