"""Blocks of 32 weights with one scale."""

from ..contracts import Field, Piece
from ..interleave import Interleave
from .record import QuantType

_D = Field("d", 1, 16)


def _d(tile: Interleave) -> Piece:
    return tile.header("d", 0, 2, "b:16:1")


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
        fields=(_D, Field("m", 1, 16), Field("q", 32, 5)),
        formula="d * q + m",
        pieces=lambda tile: [_d(tile), tile.header("m", 2, 2, "b:16:1"), *_five_bits(tile, 4)],
    ),
    QuantType(
        "Q8_0",
        fields=(_D, Field("q", 32, 8)),
        signed=("q",),
        formula="d * q",
        pieces=lambda tile: [_d(tile), tile.codes(2, f"b:8:1 {tile.runs_of_8}")],
        families=("mma16",),
    ),
    QuantType("Q4_1", scale_offsets=(0, 2)),
    QuantType("Q8_1", block_bytes=36),
)
