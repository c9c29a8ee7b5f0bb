"""Blocks of 32 weights with one scale."""

import numpy as np

from qpack.format_spec.layouts.contracts import Field, Piece
from qpack.format_spec.layouts.interleave import Interleave
from .record import OddScales, QuantType

_D = Field("d", 1, 16)
_M = Field("m", 1, 16)


def _exponent_top(exponent: int) -> int:
    """2 ** (exponent - 128) as the top byte of a float16. From 253 on, weights overflow float32."""
    largest = 31 if exponent >= 253 else 30
    return 4 * min(max(exponent - 113, 0), largest)


_EXPONENT_TOPS = np.array([_exponent_top(exponent) for exponent in range(256)], np.uint8)


def _d(tile: Interleave) -> Piece:
    return tile.header("d", 0, 2, "b:16:1")


def _d_and_m(tile: Interleave) -> list[Piece]:
    return [tile.header("d", 0, 4, "b:16:1"), tile.header("m", 0, 4, "b:16:1", bit=16)]


def _nibbles(tile: Interleave, offset: int) -> Piece:
    return tile.codes(offset, f"b:4:1 {tile.half_strip} k:2:4")


def _five_bits(tile: Interleave, offset: int) -> list[Piece]:
    return [tile.header("q", offset, 4, "k:32:1", b=4), _nibbles(tile, offset + 4)]


RECORDS = (
    QuantType(
        "Q4_0",
        fields=(_D, Field("q", 32, 4)),
        formula="d * (q - 8)",
        pieces=lambda tile: [_d(tile), _nibbles(tile, 2)],
        families=("mma16",),
    ),
    QuantType(
        "Q5_0",
        fields=(_D, Field("q", 32, 5)),
        formula="d * (q - 16)",
        pieces=lambda tile: [_d(tile), *_five_bits(tile, 2)],
        families=("mma16",),
    ),
    QuantType(
        "Q5_1",
        scale_offsets=(0, 2),
        fields=(_D, _M, Field("q", 32, 5)),
        formula="d * q + m",
        pieces=lambda tile: [*_d_and_m(tile), *_five_bits(tile, 4)],
        families=("mma16",),
    ),
    QuantType(
        "Q8_0",
        fields=(_D, Field("q", 32, 8)),
        signed=("q",),
        formula="d * q",
        pieces=lambda tile: [_d(tile), tile.codes(2, f"b:8:1 {tile.runs_of_8}")],
        families=("mma16",),
    ),
    QuantType(
        "Q4_1",
        scale_offsets=(0, 2),
        fields=(_D, _M, Field("q", 32, 4)),
        formula="d * q + m",
        pieces=lambda tile: [*_d_and_m(tile), _nibbles(tile, 4)],
        families=("mma16",),
    ),
    QuantType(
        "IQ4_NL",
        codebook="IQ4_NL",
        fields=(_D, Field("q", 32, 4)),
        formula="d * codebook[q]",
        pieces=lambda tile: [_d(tile), _nibbles(tile, 2)],
        families=("mma16",),
    ),
    QuantType(
        "MXFP4",
        scale_offsets=(),
        odd_scales=OddScales((0,), _EXPONENT_TOPS.take),
        least_scale=2**-14,
        codebook="MXFP4",
        fields=(Field("e", 1, 8), Field("q", 32, 4)),
        formula="2 ** (e - 128) * codebook[q]",
        pieces=lambda tile: [tile.header("e", 0, 1, "b:8:1"), _nibbles(tile, 1)],
        families=("mma16",),
    ),
    QuantType("Q8_1", block_bytes=36),
)
