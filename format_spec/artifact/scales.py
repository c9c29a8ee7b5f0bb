"""Detect infinite or NaN block scales, in data that is being read anyway."""

import threading

import numpy as np
from numpy.typing import NDArray

from qpack.format_spec.base.digests import Bytes
from qpack.format_spec.base.errors import DamageError, Wording, warn
from qpack.format_spec.layouts import moves
from qpack.format_spec.layouts.ggml_types import GgmlType, decode
from qpack.format_spec.layouts.types import record_of
from .manifest import Tensor
from .transforms import Tiling

_NOT_FINITE = 0x7C
# The environment variable that lets every load in a process, and in its children, go ahead.
ALLOW_NONFINITE = "QPACK_ALLOW_NONFINITE"


class ScaleWatch:
    """Collects bad scales from any thread, in any order, to `report` or to `refuse` them."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._found: dict[str, tuple[int, Tensor]] = {}

    def look(self, tensor: Tensor, start: int, blocks: Bytes) -> None:
        """Check `blocks`, which are the GGUF tensor's bytes from offset `start` on."""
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
        if (scale_tops(tensor.type, tiles, tiling) >= _NOT_FINITE).any():
            start = tiling.rows_in(tile_rows).start * tensor.row_bytes
            self.look(tensor, start, tiling.undo(tiles, tile_rows))

    def report(self) -> None:
        for problem in self._problems():
            warn(problem)

    def refuse(self) -> None:
        if not (problems := self._problems()):
            return
        others = f", as do {len(problems) - 1} more" if problems[1:] else ""
        argument = "" if Wording.is_command_line else "pass allow_nonfinite=True or "
        raise DamageError(
            f"{problems[0]}{others}, so results would be wrong. Get another copy of the model; or "
            f"to load it anyway, {argument}set {ALLOW_NONFINITE}=1"
        )

    def _problems(self) -> list[str]:
        problems = []
        for block, tensor in sorted(self._found.values(), key=lambda f: (f[1].file, f[1].offset)):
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
    places = list(odd.places) if odd else [offset + 1 for offset in kind.scale_offsets]
    if tiling and (tile_places := _places_in_tile(tiling, places)) is not None:
        width, count = tiling.tiled.planes[0].nbytes, data.size // tiling.tiled.tile_bytes
        found = data.reshape(-1)[: count * width].reshape(-1, width).take(tile_places, axis=1)
    else:
        if tiling:
            data = moves.unpack(tiling.raw, tiling.tiled, data, tiling.blocks)
        found = data.reshape(-1, kind.block_bytes or 1).take(np.array(places, np.intp), axis=1)
    if odd and found.size:
        found = odd.top_bytes(found.reshape(len(found), -1, len(places))).reshape(len(found), -1)
    return np.asarray(found & 0x7F, np.uint8)


def _places_in_tile(tiling: Tiling, places: list[int]) -> NDArray[np.intp] | None:
    """The offsets in a tile of each block's bytes at `places`.

    None unless they are all stored as whole bytes in the first plane, and that is in row order.
    """
    undoing, plane = moves.derive_moves(tiling.raw, tiling.tiled, False), tiling.tiled.planes[0]
    in_rows = np.add.outer(np.arange(tiling.tiled.rows) * tiling.raw.tile_bytes, places).ravel()
    if not places or plane.order != "rows" or (undoing.mask[0, in_rows] != 0xFF).any():
        return None
    found: NDArray[np.intp] = undoing.index[0, in_rows]
    return found if found.max() < plane.nbytes else None
