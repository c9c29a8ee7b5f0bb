"""The layouts that this release writes and has kernels for.

A block is a list of spans: small headers, and 32-byte strips of codes. A tile keeps the spans in
the block's order and interleaves its rows within each, so a type is described once and each
family says only how it interleaves. A released layout never changes; a new one gets a new name.
"""

from collections.abc import Callable
from dataclasses import dataclass

from .contracts import Contract, Field, Piece, Plane
from .ggml_types import type_by_name

RAW = "raw"
WIDE = "row32-wide"
_SECTOR_BYTES = 32


@dataclass(frozen=True)
class _Interleave:
    """How a family spreads one span of each of its rows. Strides are in bits."""

    rows: int
    header_rows: Callable[[int], str]
    # The 32 bytes of a strip, for lanes that take 8 adjacent columns, or two runs of 4.
    runs_of_8: str
    runs_of_4: str
    half_strip: str

    def header(self, field: str, offset: int, size: int, modes: str, bit: int = 0, k: int = 0,
               b: int = 0) -> Piece:  # fmt: skip
        """A piece at `bit` of the `size`-byte header that lies at `offset` in the raw block."""
        all_modes = f"{modes} {self.header_rows(size)}".strip()
        return Piece(field, offset * 8 * self.rows + bit, all_modes, (0, k, b))

    def codes(self, offset: int, modes: str, b: int = 0) -> Piece:
        return Piece("q", offset * 8 * self.rows, modes, (0, 0, b))

    @property
    def strip(self) -> int:
        return 256 * self.rows


def _mma16_header_rows(size: int) -> str:
    # A lane needs rows g and g + 8; side by side, one load takes both.
    return "n:16:128" if size == 16 else f"n:8:{size * 16} n:2:{size * 8}"


_ROW32_STRIP = "k:16:8 k:2:4096 n:32:128"
_FAMILIES = {
    RAW: _Interleave(1, lambda size: "", "k:32:8", "k:32:8", "k:16:8"),
    "mma16": _Interleave(
        16,
        _mma16_header_rows,
        runs_of_8="k:8:8 k:4:128 n:8:512 n:2:64",
        runs_of_4="k:4:8 k:4:128 k:2:32 n:8:512 n:2:64",
        half_strip="k:4:8 k:4:64 n:8:256 n:2:32",
    ),
    "row32": _Interleave(
        32, lambda size: f"n:32:{size * 8}", _ROW32_STRIP, _ROW32_STRIP, "k:16:8 n:32:128"
    ),
}


def _k_header(tile: _Interleave) -> list[Piece]:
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


def _k_nibbles(tile: _Interleave, offset: int) -> Piece:
    return tile.codes(offset, f"b:4:1 {tile.runs_of_8} k:2:4 k:4:{tile.strip}")


def _q4_k(tile: _Interleave) -> list[Piece]:
    return [*_k_header(tile), _k_nibbles(tile, 16)]


def _q5_k(tile: _Interleave) -> list[Piece]:
    return [*_k_header(tile), tile.codes(16, f"{tile.runs_of_8} k:8:1", b=4), _k_nibbles(tile, 48)]


def _q6_k(tile: _Interleave) -> list[Piece]:
    return [
        tile.codes(0, f"b:4:1 {tile.runs_of_4} k:2:{tile.strip} k:2:4 k:2:{2 * tile.strip}"),
        tile.codes(128, f"b:2:1 {tile.runs_of_4} k:4:2 k:2:{tile.strip}", b=4),
        tile.header("scale", 192, 16, "b:8:1 k:16:8"),
        tile.header("d", 208, 2, "b:16:1"),
    ]


def _d(tile: _Interleave) -> Piece:
    return tile.header("d", 0, 2, "b:16:1")


def _nibbles(tile: _Interleave, offset: int) -> Piece:
    return tile.codes(offset, f"b:4:1 {tile.half_strip} k:2:4")


def _q4_0(tile: _Interleave) -> list[Piece]:
    return [_d(tile), _nibbles(tile, 2)]


def _q5_0(tile: _Interleave) -> list[Piece]:
    return [_d(tile), tile.header("q", 2, 4, "k:32:1", b=4), _nibbles(tile, 6)]


def _q5_1(tile: _Interleave) -> list[Piece]:
    high_bits = tile.header("q", 4, 4, "k:32:1", b=4)
    return [_d(tile), tile.header("m", 2, 2, "b:16:1"), high_bits, _nibbles(tile, 8)]


def _q8_0(tile: _Interleave) -> list[Piece]:
    return [_d(tile), tile.codes(2, f"b:8:1 {tile.runs_of_8}")]


_D = Field("d", 1, 16)
_K_SCALES = (_D, Field("dmin", 1, 16), Field("scale", 8, 6), Field("min", 8, 6))

# For each type: its fields, its pieces, and the families that pack it.
_TYPES = {
    "Q4_K": ((*_K_SCALES, Field("q", 256, 4)), _q4_k, ["mma16", "row32"]),
    "Q5_K": ((*_K_SCALES, Field("q", 256, 5)), _q5_k, ["mma16"]),
    "Q6_K": ((_D, Field("scale", 16, 8), Field("q", 256, 6)), _q6_k, ["mma16", "row32"]),
    "Q4_0": ((_D, Field("q", 32, 4)), _q4_0, []),
    "Q5_0": ((_D, Field("q", 32, 5)), _q5_0, ["mma16"]),
    "Q5_1": ((_D, Field("m", 1, 16), Field("q", 32, 5)), _q5_1, []),
    "Q8_0": ((_D, Field("q", 32, 8)), _q8_0, ["mma16"]),
}


@dataclass(frozen=True)
class Layout:
    """A contract that this release has kernels for."""

    variant: str
    contract: Contract

    @property
    def name(self) -> str:
        return f"{self.contract.type.lower()}/{self.variant}"

    @property
    def family(self) -> str:
        return self.variant.partition("-")[0]


def _layout(type_name: str, variant: str, rows: int, *planes: Plane) -> Layout:
    fields, cols = _TYPES[type_name][0], type_by_name(type_name).block_weights
    alignment = 1 if variant == RAW else _SECTOR_BYTES
    return Layout(variant, Contract(type_name, fields, rows, cols, planes, rows, alignment))


def _interleaved(type_name: str, family: str) -> Layout:
    tile = _FAMILIES[family]
    pieces = tuple(_TYPES[type_name][1](tile))
    nbytes = tile.rows * type_by_name(type_name).block_bytes
    return _layout(type_name, family, tile.rows, Plane(nbytes, pieces))


def _q4_k_wide() -> Layout:
    tile = _FAMILIES["row32"]
    factors = (tile.header("d", 0, 4, "b:16:1"), tile.header("dmin", 0, 4, "b:16:1", bit=16))
    codes = Plane(32 * (4 + 128), (*factors, _k_nibbles(tile, 4)))
    byte_pairs = "b:6:1 n:32:16 k:8:512"
    scales = Plane(512, (Piece("scale", 0, byte_pairs), Piece("min", 8, byte_pairs)), "columns", 8)
    return _layout("Q4_K", WIDE, 32, codes, scales)


LAYOUTS = {
    layout.name: layout
    for layout in [
        *(_interleaved(name, family) for name, row in _TYPES.items() for family in [RAW, *row[2]]),
        _q4_k_wide(),
    ]
}
_BY_DIGEST = {layout.contract.digest: layout for layout in LAYOUTS.values()}


def find_layout(type_name: str, variant: str) -> Layout | None:
    return LAYOUTS.get(f"{type_name.lower()}/{variant}")


def recognise(contract: Contract) -> Layout | None:
    """The shipped layout with these very contents, whatever a file calls it."""
    return _BY_DIGEST.get(contract.digest)
