"""Layout contracts: data that gives the address of every bit in a tile. See SPEC.md."""

import math
import re
from functools import lru_cache
from typing import Literal

import msgspec
import numpy as np
from numpy.typing import NDArray

from qpack.format_spec.base import limits
from qpack.format_spec.base.digests import canonical_json, digest
from qpack.format_spec.base.errors import FormatError

_AXES = "nkb"
_MODE = re.compile(r"([nkb]):([1-9][0-9]{0,5}):([0-9]{1,6})")


class Field(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """A part of a quantization block, such as its scales: `count` values of `bits` bits each."""

    name: str
    count: int
    bits: int


class Piece(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """Places a box of one field's bits, which starts at the [row, value, bit] `origin`.

    `at` is the bit address of that corner, and `modes` gives the size and stride along each axis.
    """

    field: str
    at: int
    modes: str
    origin: tuple[int, int, int] = (0, 0, 0)


class Plane(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """A section of each tile. A matrix stores this plane of all its tiles before the next plane."""

    nbytes: int
    pieces: tuple[Piece, ...]
    order: Literal["rows", "columns"] = "rows"
    strips: int = 1


class Contract(msgspec.Struct, frozen=True, forbid_unknown_fields=True, cache_hash=True):
    """The layout of a tile: one block of `cols` weights from each of `rows` adjacent rows."""

    type: str
    fields: tuple[Field, ...]
    rows: int
    cols: int
    planes: tuple[Plane, ...]
    row_multiple: int
    alignment: int

    @property
    def tile_bytes(self) -> int:
        return sum(plane.nbytes for plane in self.planes)

    @property
    def block_bits(self) -> int:
        return sum(field.count * field.bits for field in self.fields)

    @property
    def digest(self) -> str:
        return _contract_digest(self)

    @property
    def is_sequential(self) -> bool:
        """Whether tile rows follow one another, so that chunks join by concatenation."""
        return len(self.planes) == 1 and self.planes[0].order == "rows"


@lru_cache(maxsize=2 * limits.MAX_LAYOUTS)
def _contract_digest(contract: Contract) -> str:
    return digest(canonical_json(contract))


@lru_cache(maxsize=32)
def bit_addresses(contract: Contract) -> dict[str, NDArray[np.int32]]:
    """For each field, the address of [row, value, bit], with a tile's planes laid end to end.

    Raises unless every bit has exactly one address of its own.
    """
    _check_sizes(contract)
    table = {
        field.name: np.full((contract.rows, field.count, field.bits), -1, np.int32)
        for field in contract.fields
    }
    start = 0
    for plane in contract.planes:
        for piece in plane.pieces:
            _place(piece, table, start, plane.nbytes * 8)
        start += plane.nbytes * 8
    placed = np.concatenate([addresses.ravel() for addresses in table.values()])
    _require(placed.min() >= 0, "a bit has no address")
    _require(np.bincount(placed).max() == 1, "two bits share an address")
    return table


def _require(condition: bool | np.bool_, problem: str) -> None:
    if not condition:
        raise FormatError(problem)


def _check_sizes(contract: Contract) -> None:
    limits.enforce("the rows of a tile", contract.rows, limits.MAX_TILE_ROWS)
    limits.enforce("the row multiple", contract.row_multiple, limits.MAX_TILE_ROWS)
    limits.enforce("the size of a tile", contract.tile_bytes, limits.MAX_TILE_BYTES)
    limits.enforce("the number of planes", len(contract.planes), limits.MAX_PLANES)
    limits.enforce("the alignment", contract.alignment, limits.MAX_ALIGNMENT)
    pieces = sum(len(plane.pieces) for plane in contract.planes)
    limits.enforce("the number of pieces", pieces, limits.MAX_PIECES)
    widest = max((field.bits for field in contract.fields), default=0)
    limits.enforce("the bits of a field", widest, limits.MAX_FIELD_BITS)
    sizes = [contract.rows, contract.cols, contract.row_multiple, contract.alignment, pieces]
    sizes += [size for field in contract.fields for size in (field.count, field.bits)]
    sizes += [size for plane in contract.planes for size in (plane.nbytes, plane.strips)]
    _require(min(sizes) > 0, "a size is not positive")
    _require(contract.alignment.bit_count() == 1, "the alignment is not a power of two")
    _require(contract.row_multiple % contract.rows == 0, "padded rows are not whole tiles")
    _require(0 < len(contract.fields) <= pieces, "a field has no piece")
    names = {field.name for field in contract.fields}
    _require(len(names) == len(contract.fields), "two fields share a name")
    _require(
        contract.rows * contract.block_bits <= contract.tile_bytes * 8, "the tile is too small"
    )
    for plane in contract.planes:
        _require(plane.nbytes % plane.strips == 0, "a plane's strips are unequal")
        _require(plane.order == "columns" or plane.strips == 1, "strips need column order")


def _place(piece: Piece, table: dict[str, NDArray[np.int32]], start: int, plane_bits: int) -> None:
    _require(piece.field in table, f"a piece names the unknown field {piece.field!r}")
    words = piece.modes.split(" ", limits.MAX_MODES)
    limits.enforce("the number of modes", len(words), limits.MAX_MODES)
    steps: dict[str, list[tuple[int, int]]] = {axis: [] for axis in _AXES}
    for word in words:
        mode = _MODE.fullmatch(word)
        if mode is None:
            raise FormatError(f"{word!r} is not axis:size:stride")
        steps[mode[1]].append((int(mode[2]), int(mode[3])))

    box = []
    offsets = []
    for axis, first, extent in zip(_AXES, piece.origin, table[piece.field].shape, strict=True):
        length = math.prod(size for size, _ in steps[axis])
        _require(0 <= first <= extent - length, f"a piece lies outside {piece.field!r}")
        along = np.zeros(1, np.int64)
        for size, stride in steps[axis]:
            along = np.add.outer(np.arange(size) * stride, along).ravel()
        box.append(slice(first, first + length))
        offsets.append(along)
    reach = sum(int(along.max()) for along in offsets)
    _require(0 <= piece.at < plane_bits - reach, "a piece lies outside its plane")
    target = table[piece.field][tuple(box)]
    _require((target < 0).all(), "a bit has two addresses")
    target[...] = start + piece.at + sum(np.ix_(*offsets))
