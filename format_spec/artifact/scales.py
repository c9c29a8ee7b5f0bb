"""Detect infinite or NaN block scales, in data that is being read anyway."""

import threading
from collections.abc import Callable
from functools import lru_cache
from typing import NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from qpack.format_spec.base.digests import Bytes
from qpack.format_spec.base.errors import DamageError, Wording, warn
from qpack.format_spec.layouts import moves
from qpack.format_spec.layouts.contracts import Contract
from qpack.format_spec.layouts.ggml_types import GgmlType, decode
from qpack.format_spec.layouts.types import record_of
from .manifest import Tensor
from .transforms import Tiling

_NOT_FINITE = 0x7C
# The environment variable that lets every load in a process, and in its children, go ahead.
ALLOW_NONFINITE = "QPACK_ALLOW_NONFINITE"


class ScaleBytes(NamedTuple):
    """A scale is not finite if `byte & mask >= least_bad`, for some byte of a block or a tile."""

    masks: Bytes
    least_bad: int


# Whether some blocks or tiles have a bad scale. It is a faster way to rule one out.
ScaleSearch: TypeAlias = Callable[[Bytes, ScaleBytes], bool]


def _file_order(finding: tuple[int, Tensor]) -> tuple[int, int]:
    _, tensor = finding
    return tensor.file, tensor.offset


class ScaleWatch:
    """Collects bad scales from any thread, in any order, to `report` or to `refuse` them."""

    def __init__(self, search: ScaleSearch | None = None) -> None:
        self._search = search
        self._lock = threading.Lock()
        self._found: dict[str, tuple[int, Tensor]] = {}

    def look(self, tensor: Tensor, start: int, blocks: Bytes) -> None:
        """Check `blocks`, which are the GGUF tensor's bytes from offset `start` on."""
        if self._rules_out(tensor.type, blocks, None):
            return
        # Such a tensor holds second scales, by which a matrix or its experts are multiplied.
        holds_scales = tensor.name.endswith(".scale") and tensor.type.block_weights == 1
        find = _first_bad_number if holds_scales else first_bad_scale
        if (bad := find(tensor.type, blocks)) is None:
            return
        block = start // tensor.type.block_bytes + bad
        with self._lock:
            earlier = self._found.get(tensor.name)
            if earlier is None or block < earlier[0]:
                self._found[tensor.name] = block, tensor

    def look_at_tiles(self, tensor: Tensor, tiling: Tiling, tile_rows: range, tiles: Bytes) -> None:
        """Check packed tiles. They are unpacked only to find the row of a bad scale."""
        if self._rules_out(tensor.type, tiles, tiling):
            return
        if (scale_tops(tensor.type, tiles, tiling) >= _NOT_FINITE).any():
            start = tiling.rows_in(tile_rows).start * tensor.row_bytes
            self.look(tensor, start, tiling.undo(tiles, tile_rows))

    def _rules_out(self, kind: GgmlType, data: Bytes, tiling: Tiling | None) -> bool:
        if self._search is None:
            return False
        # Threads that all missed the cache would each work out the same answer.
        with self._lock:
            scales = _scale_bytes(kind, (tiling.raw, tiling.tiled) if tiling else None)
        return scales is not None and not self._search(data, scales)

    def report(self) -> None:
        for problem in self._problems():
            warn(problem)

    def refuse(self) -> None:
        if not (problems := self._problems()):
            return
        others = f", as do {len(problems) - 1} more" if len(problems) > 1 else ""
        argument = "" if Wording.is_command_line else "pass allow_nonfinite=True or "
        raise DamageError(
            f"{problems[0]}{others}, so results would be wrong. Get another copy of the model; or "
            f"to load it anyway, {argument}set {ALLOW_NONFINITE}=1"
        )

    def _problems(self) -> list[str]:
        problems = []
        for block, tensor in sorted(self._found.values(), key=_file_order):
            expert, row = divmod(block // tensor.blocks, tensor.rows)
            where = f"row {row}" + (f" of expert {expert}" if len(tensor.shape) > 2 else "")
            problems.append(
                f"tensor {tensor.name!r} has a scale that is not finite, first in {where}"
            )
        return problems


def _first_bad_number(kind: GgmlType, data: Bytes) -> int | None:
    bad = ~np.isfinite(decode(kind, data))
    return int(bad.argmax()) if bad.any() else None


def first_bad_scale(kind: GgmlType, blocks: Bytes) -> int | None:
    """The index of the first block with an infinite or NaN scale."""
    bad = scale_tops(kind, blocks) >= _NOT_FINITE
    return int(bad.any(axis=1).argmax()) if bad.any() else None


def scale_tops(kind: GgmlType, data: Bytes, tiling: Tiling | None = None) -> Bytes:
    """The high byte of each fp16 scale, without its sign bit: a row for each block or tile."""
    odd = record_of(kind.name).odd_scales
    places = _places_in_block(kind)
    if tiling and (tile_places := _places_in_tile(tiling.raw, tiling.tiled, places)) is not None:
        width = tiling.tiled.planes[0].nbytes
        count = data.size // tiling.tiled.tile_bytes
        found = data.reshape(-1)[: count * width].reshape(-1, width).take(tile_places, axis=1)
    else:
        if tiling:
            data = moves.unpack(tiling.raw, tiling.tiled, data, tiling.blocks)
        found = data.reshape(-1, kind.block_bytes or 1).take(np.array(places, np.intp), axis=1)
    if odd and found.size:
        found = odd.top_bytes(found.reshape(len(found), -1, len(places))).reshape(len(found), -1)
    return np.asarray(found & 0x7F, np.uint8)


def _places_in_block(kind: GgmlType) -> list[int]:
    odd = record_of(kind.name).odd_scales
    return list(odd.places) if odd else [offset + 1 for offset in kind.scale_offsets]


@lru_cache(maxsize=256)
def _scale_bytes(kind: GgmlType, contracts: tuple[Contract, Contract] | None) -> ScaleBytes | None:
    """None unless scales can be bad, and one byte that is stored whole tells whether each is.

    For tiles, `contracts` are those of the raw blocks and of the tiles.
    """
    places = _places_in_block(kind)
    width = kind.block_bytes
    # A block for each value of a byte, which fills the whole of it.
    values = np.arange(256, dtype=np.uint8)
    tops = scale_tops(kind, np.repeat(values, width))
    is_bad = (tops >= _NOT_FINITE).any(axis=1)
    if not is_bad.any() or tops.shape[1] != len(places):
        return None
    least_bad = int(is_bad.argmax())
    # Where the highest bit is a sign, a byte without it can be bad too.
    mask = 0x7F if least_bad < 0x80 else 0xFF
    if not np.array_equal(is_bad, values & mask >= least_bad):
        return None
    if contracts:
        raw, tiled = contracts
        tile_places = _places_in_tile(raw, tiled, places)
        if tile_places is None or not tiled.is_sequential:
            return None
        places = tile_places.tolist()
        width = tiled.tile_bytes
    masks = np.zeros(width, np.uint8)
    masks[places] = mask
    return ScaleBytes(masks, least_bad)


def _places_in_tile(raw: Contract, tiled: Contract, places: list[int]) -> NDArray[np.intp] | None:
    """The offsets in a tile of each block's bytes at `places`.

    None unless they are all stored as whole bytes in the first plane, and that is in row order.
    """
    undoing = moves.derive_moves(raw, tiled, False)
    plane = tiled.planes[0]
    in_rows = np.add.outer(np.arange(tiled.rows) * raw.tile_bytes, places).ravel()
    if not places or plane.order != "rows" or (undoing.mask[0, in_rows] != 0xFF).any():
        return None
    found: NDArray[np.intp] = undoing.index[0, in_rows]
    return found if found.max() < plane.nbytes else None
