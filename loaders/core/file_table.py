"""Reads single rows of a table that stays in its file, and checks them as a load would have."""

import os
import threading
from collections.abc import Callable, Iterator
from functools import partial
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

from qpack.format_spec.artifact.manifest import Tensor
from qpack.format_spec.artifact.scales import first_bad_scale
from qpack.format_spec.base.digests import Bytes
from qpack.format_spec.base.errors import DamageError
from qpack.format_spec.base.workers import on_threads
from qpack.format_spec.store import Store
from .file_signs import Signs

_Numbers: TypeAlias = NDArray[np.int64]

# A disk serves scattered reads fastest if many wait at once, however few cores there are.
_READING_THREADS = 16
# Starting a thread costs about as much as reading this many rows that the system has cached.
_ROWS_IN_JOB = 128
_MOST_JOBS_WITHOUT_THREADS = 2


class FileTable:
    """An artifact's chunk is read whole at its first use, for its checksum, and by rows after that.

    No row is kept, so the system's page cache is the only cache. Any thread may use it.
    """

    def __init__(self, store: Store, tensor: Tensor) -> None:
        self._store = store
        self._tensor = tensor
        self._file = store.file_of(tensor)
        self._start = store.offset_of(tensor)
        self._chunk_rows = len(store.source_span(tensor, 0)) // tensor.row_bytes
        # Only an older converter packs a table into tiles.
        self._tiling = store.stored_tiling(tensor)
        is_scattered = self._tiling is not None and not self._tiling.tiled.is_sequential
        self._needs_whole_chunks = is_scattered or bool(tensor.chunks.frames)
        self._is_checked = np.full(tensor.chunks.count, not store.is_artifact)
        self._signs: Signs | None = Signs.of(self._file.opened)
        self._entry = _entry_of(self._file.opened, is_at_path=True)
        self._has_warned = False
        self._lock = threading.Lock()
        if store.is_artifact:
            self._forget_checks(Signs.of(self._file.status()))

    def read(self, ids: _Numbers, out: Bytes | None = None) -> Bytes:
        """The raw blocks of these rows, shaped [row, byte]. The ids must be in range."""
        if out is None:
            out = np.empty((len(ids), self._tensor.row_bytes), np.uint8)
        with self._lock:
            self._gather(ids, out)
            # Looking only afterwards also catches a write that came during the reads.
            status = self._file.status()
            if Signs.of(status) != self._signs:
                if self._store.is_artifact:
                    self._forget_checks(Signs.of(status))
                    self._gather(ids, out)
                else:
                    self._require_same_bytes(status)
            self._check_scales(ids, out)
        return out

    def _gather(self, ids: _Numbers, out: Bytes) -> None:
        jobs = list(self._jobs(ids, out))
        if len(jobs) <= _MOST_JOBS_WITHOUT_THREADS:
            for job in jobs:
                job()
        else:
            for _ in on_threads(jobs, _READING_THREADS):
                pass

    def _jobs(self, ids: _Numbers, out: Bytes) -> Iterator[Callable[[], None]]:
        """Each fills some `places` of `out`."""
        chunks = ids // self._chunk_rows
        is_checked = self._is_checked[chunks]
        places = np.flatnonzero(is_checked)
        for start in range(0, len(places), _ROWS_IN_JOB):
            yield partial(self._read_rows, ids, places[start : start + _ROWS_IN_JOB], out)
        places_by_chunk: dict[int, list[int]] = {}
        for place in np.flatnonzero(~is_checked).tolist():
            places_by_chunk.setdefault(int(chunks[place]), []).append(place)
        for chunk, own in places_by_chunk.items():
            yield partial(self._read_chunk, chunk, ids, own, out)

    def _read_rows(self, ids: _Numbers, places: _Numbers, out: Bytes) -> None:
        if (tiling := self._tiling) is None:
            offsets = self._start + ids[places] * self._tensor.row_bytes
            rows = (out[place].data for place in places.tolist())
            self._file.read_scattered(zip(rows, offsets.tolist(), strict=True))
            return
        tiles = np.empty(tiling.tile_row_bytes, np.uint8)
        for place in places:
            row = int(ids[place])
            self._file.read_into(tiles.data, self._start + row // tiling.tiled.rows * len(tiles))
            out[place] = self._unpack_row(tiles, row)

    def _read_chunk(self, index: int, ids: _Numbers, places: list[int], out: Bytes) -> None:
        """The rows come from the very bytes that matched the checksum."""
        tiling = self._tiling
        rows = ids[places] - index * self._chunk_rows
        if tiling is not None and tiling.tiled.is_sequential:
            tiles = self._store.read_chunk(self._tensor, index).reshape(-1, tiling.tile_row_bytes)
            for place, row in zip(places, rows, strict=True):
                out[place] = self._unpack_row(tiles[row // tiling.tiled.rows], int(ids[place]))
        else:
            blocks = self._store.read_source_chunk(self._tensor, index)
            out[places] = blocks.reshape(-1, self._tensor.row_bytes)[rows]
        self._is_checked[index] = not self._needs_whole_chunks

    def _unpack_row(self, tiles: Bytes, row: int) -> Bytes:
        """`tiles` is the tile row that holds it."""
        assert self._tiling is not None
        tile_row, within = divmod(row, self._tiling.tiled.rows)
        blocks = self._tiling.undo(tiles, range(tile_row, tile_row + 1))
        return blocks[within * self._tensor.row_bytes :][: self._tensor.row_bytes]

    def _forget_checks(self, signs: Signs) -> None:
        self._is_checked[:] = False
        self._signs = signs if signs.are_lasting() else None

    def _require_same_bytes(self, status: os.stat_result) -> None:
        """A GGUF has no checksums, so only a change that was plainly not a write can pass."""
        signs = Signs.of(status)
        opened = Signs.of(self._file.opened)
        path = self._file.path
        entry = _entry_of(status, path.exists() and os.path.samestat(path.stat(), status))
        if (signs.size, signs.modified) != (opened.size, opened.modified) or entry == self._entry:
            raise DamageError(
                f"{self._file.path} changed after it was loaded, and the rows of tensor "
                f"{self._tensor.name!r} are read from it; load it again"
            )
        self._signs = signs
        self._entry = entry

    def _check_scales(self, ids: _Numbers, blocks: Bytes) -> None:
        tensor = self._tensor
        if self._has_warned or (bad := first_bad_scale(tensor.type, blocks)) is None:
            return
        place = bad // tensor.blocks
        self._store.check_scales(tensor, int(ids[place]) * tensor.row_bytes, blocks[place])
        self._has_warned = True


def _entry_of(status: os.stat_result, is_at_path: bool) -> tuple[int, ...]:
    """What a rename, a link, a deletion or a change of permissions or of the owner alters."""
    return is_at_path, status.st_nlink, status.st_mode, status.st_uid, status.st_gid
