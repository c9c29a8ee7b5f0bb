"""How each tile family interleaves its rows.

A block is a list of spans: small headers of scales, and 32-byte strips of quants ("codes"). A tile
keeps the spans in the block's order and interleaves its rows within each. So a type is described
once, and a family (mma16 for tensor cores, row32 for V100) says only how it interleaves.
"""

from collections.abc import Callable
from dataclasses import dataclass

from .contracts import Piece

RAW = "raw"


@dataclass(frozen=True)
class Interleave:
    """How a tile family interleaves one span from each of its rows. Strides are in bits."""

    rows: int
    header_rows: Callable[[int], str]
    # Modes for a 32-byte strip, for lanes that take 8 adjacent columns, or two runs of 4.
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
INTERLEAVES = {
    RAW: Interleave(1, lambda size: "", "k:32:8", "k:32:8", "k:16:8"),
    "mma16": Interleave(
        16,
        _mma16_header_rows,
        runs_of_8="k:8:8 k:4:128 n:8:512 n:2:64",
        runs_of_4="k:4:8 k:4:128 k:2:32 n:8:512 n:2:64",
        half_strip="k:4:8 k:4:64 n:8:256 n:2:32",
    ),
    "row32": Interleave(
        32, lambda size: f"n:32:{size * 8}", _ROW32_STRIP, _ROW32_STRIP, "k:16:8 n:32:128"
    ),
}
