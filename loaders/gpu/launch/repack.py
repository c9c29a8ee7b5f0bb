"""Convert raw GGUF blocks to a packed layout, or back, on the GPU."""

import numpy as np

from qpack.format_spec.artifact.transforms import Tiling
from qpack.format_spec.layouts.contracts import Contract
from qpack.format_spec.layouts.moves import derive_moves, plane_strides
from qpack.loaders.gpu.catalog import MOVE_BYTES
from qpack.loaders.gpu.runtime.device import Allocation, Device, Stream
from .arguments import MAX_PLANES, MOVE, struct

_THREADS = 256
_UNUSED_PLANE = (0, 0, 0, 0, np.iinfo(np.uint32).max, 0)


class Repacker:
    """Launches move_bytes, and caches its tables of byte moves on the device until `release`."""

    def __init__(self, device: Device) -> None:
        self._device = device
        self._tables: dict[tuple[Contract, Contract, bool], Allocation] = {}

    def release(self) -> None:
        while self._tables:
            self._tables.popitem()[1].release()

    def apply(self, stream: Stream, tiling: Tiling, raw: int, rows: range, tiles: int) -> None:
        """Pack `rows`, at `raw`, into the whole tensor at `tiles`, which must start out zeroed.

        Calls that fill different rows of one tile must not run at the same time.
        """
        self._move(stream, tiling, True, raw, rows, tiles, range(tiling.tile_rows))

    def undo(
        self, stream: Stream, tiling: Tiling, tiles: int, held: range, raw: int, rows: range
    ) -> None:
        """Unpack `rows` to `raw`, from the memory at `tiles`, which has the tile rows `held`."""
        self._move(stream, tiling, False, raw, rows, tiles, held)

    def _move(
        self,
        stream: Stream,
        tiling: Tiling,
        to_tiles: bool,
        raw: int,
        rows: range,
        tiles: int,
        held: range,
    ) -> None:
        if not rows:
            return
        touched = tiling.tile_rows_of(rows)
        assert held.start <= touched.start and touched.stop <= held.stop
        planes = [
            (at.start, at.tile_row, at.block, at.strip, at.tile_offset, at.strip_bytes)
            for at in plane_strides(tiling.tiled, len(held), tiling.blocks)
        ]
        depth, target_bytes = derive_moves(tiling.raw, tiling.tiled, to_tiles).index.shape
        move = struct(
            MOVE,
            planes=planes + [_UNUSED_PLANE] * (MAX_PLANES - len(planes)),
            table=self._table(tiling, to_tiles),
            tiles=tiles,
            raw=raw,
            to_tiles=to_tiles,
            depth=depth,
            target_bytes=target_bytes,
            rows_in_tile=tiling.tiled.rows,
            block_bytes=tiling.raw.tile_bytes,
            row_blocks=tiling.blocks,
            expert_rows=tiling.rows,
            expert_tile_rows=tiling.expert_tile_rows,
            tiles_start=held.start,
            first_tile_row=touched.start,
            first_row=rows.start,
            end_row=rows.stop,
        )
        stream.launch(MOVE_BYTES, (len(touched) * tiling.blocks, 1, 1), (_THREADS, 1, 1), move)

    def _table(self, tiling: Tiling, to_tiles: bool) -> int:
        key = (tiling.raw, tiling.tiled, to_tiles)
        if key not in self._tables:
            moves = derive_moves(*key)
            index = moves.index.astype(np.uint32)
            mask = moves.mask.astype(np.uint32)
            table = index | mask << 16 | (moves.shift + 8).astype(np.uint32) << 24
            allocation = self._device.allocate(table.nbytes, "a table of byte moves")
            # Upload on a separate stream and wait: any stream may read the table afterwards, and
            # the caller's may be capturing a graph.
            with self._device.beside_captures(), self._device.new_stream() as stream:
                self._device.upload(stream, allocation.address, table.view(np.uint8).ravel())
            self._tables[key] = allocation
        return self._tables[key].address
