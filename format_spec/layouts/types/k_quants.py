"""K-quants and IQ4_XS: super-blocks of 256 weights, whose sub-blocks have scales of their own."""

from qpack.format_spec.layouts.contracts import Field, Piece, Plane
from qpack.format_spec.layouts.interleave import INTERLEAVES, Interleave
from .record import QuantType

_D = Field("d", 1, 16)
_DMIN = Field("dmin", 1, 16)
_SCALES_AND_MINS = (_D, _DMIN, Field("scale", 8, 6), Field("min", 8, 6))


def _header(tile: Interleave) -> list[Piece]:
    return [
        tile.header("d", 0, 16, "b:16:1"),
        tile.header("dmin", 0, 16, "b:16:1", bit=16),
        tile.header("scale", 0, 16, "b:6:1 k:4:8", bit=32),
        tile.header("scale", 0, 16, "b:4:1 k:4:8", bit=96, k=4),
        tile.header("scale", 0, 16, "b:2:1 k:4:8", bit=38, k=4, b=4),
        tile.header("min", 0, 16, "b:6:1 k:4:8", bit=64),
        tile.header("min", 0, 16, "b:4:1 k:4:8", bit=100, k=4),
        tile.header("min", 0, 16, "b:2:1 k:4:8", bit=70, k=4, b=4),
    ]


def _nibbles(tile: Interleave, offset: int) -> Piece:
    return tile.codes(offset, f"b:4:1 {tile.runs_of_8} k:2:4 k:4:{tile.strip}")


def _bit_pairs(tile: Interleave, offset: int, b: int = 0) -> Piece:
    return tile.codes(offset, f"b:2:1 {tile.runs_of_4} k:4:2 k:2:{tile.strip}", b)


def _wide_planes(tile: Interleave) -> tuple[Plane, Plane]:
    factors = (tile.header("d", 0, 4, "b:16:1"), tile.header("dmin", 0, 4, "b:16:1", bit=16))
    byte_pairs = "b:6:1 n:32:16 k:8:512"
    scales = Plane(512, (Piece("scale", 0, byte_pairs), Piece("min", 8, byte_pairs)), "columns", 8)
    return Plane(32 * (4 + 128), (*factors, _nibbles(tile, 4))), scales


RECORDS = (
    QuantType(
        "Q4_K",
        scale_offsets=(0, 2),
        fields=(*_SCALES_AND_MINS, Field("q", 256, 4)),
        formula="d * scale * q - dmin * min",
        pieces=lambda tile: [*_header(tile), _nibbles(tile, 16)],
        families=("mma16", "row32"),
        wide_planes=_wide_planes(INTERLEAVES["row32"]),
    ),
    QuantType(
        "Q5_K",
        scale_offsets=(0, 2),
        fields=(*_SCALES_AND_MINS, Field("q", 256, 5)),
        formula="d * scale * q - dmin * min",
        pieces=lambda tile: [
            *_header(tile),
            tile.codes(16, f"{tile.runs_of_8} k:8:1", b=4),
            _nibbles(tile, 48),
        ],
        families=("mma16",),
    ),
    QuantType(
        "Q6_K",
        scale_offsets=(208,),
        fields=(_D, Field("scale", 16, 8), Field("q", 256, 6)),
        signed=("scale",),
        formula="d * scale * (q - 32)",
        pieces=lambda tile: [
            tile.codes(0, f"b:4:1 {tile.runs_of_4} k:2:{tile.strip} k:2:4 k:2:{2 * tile.strip}"),
            _bit_pairs(tile, 128, b=4),
            tile.header("scale", 192, 16, "b:8:1 k:16:8"),
            tile.header("d", 208, 2, "b:16:1"),
        ],
        families=("mma16", "row32"),
    ),
    QuantType(
        "Q2_K",
        scale_offsets=(80, 82),
        fields=(_D, _DMIN, Field("scale", 16, 4), Field("min", 16, 4), Field("q", 256, 2)),
        formula="d * scale * q - dmin * min",
        pieces=lambda tile: [
            tile.header("scale", 0, 16, "b:4:1 k:16:8"),
            tile.header("min", 0, 16, "b:4:1 k:16:8", bit=4),
            _bit_pairs(tile, 16),
            tile.header("d", 80, 4, "b:16:1"),
            tile.header("dmin", 80, 4, "b:16:1", bit=16),
        ],
        families=("mma16",),
    ),
    QuantType(
        "Q3_K",
        scale_offsets=(108,),
        fields=(_D, Field("scale", 16, 6), Field("q", 256, 3)),
        formula="d * (scale - 32) * (q - 4)",
        pieces=lambda tile: [
            tile.codes(0, f"{tile.runs_of_4} k:8:1", b=2),
            _bit_pairs(tile, 32),
            *(
                tile.header("scale", 96 + k % 8, 4, "b:4:1 k:4:8", bit=k // 8 * 4, k=k)
                for k in (0, 4, 8, 12)
            ),
            tile.header("scale", 104, 4, "b:2:1 k:4:8 k:4:2", b=4),
            tile.header("d", 108, 2, "b:16:1"),
        ],
        families=("mma16",),
    ),
    QuantType(
        "IQ4_XS",
        codebook="IQ4_NL",
        fields=(_D, Field("scale", 8, 6), Field("q", 256, 4)),
        formula="d * (scale - 32) * codebook[q]",
        pieces=lambda tile: [
            tile.header("d", 0, 4, "b:16:1"),
            tile.header("scale", 0, 4, "b:2:1 k:8:2", bit=16, b=4),
            tile.header("scale", 4, 4, "b:4:1 k:8:4"),
            tile.codes(8, f"b:4:1 {tile.half_strip} k:2:4 k:8:{tile.strip // 2}"),
        ],
        families=("mma16",),
    ),
    QuantType("Q8_K", scale_offsets=()),
)
