"""Stream tensors to the GPU through a ring of pinned buffers.

Threads read chunks and verify their checksums while earlier chunks are copied and repacked on the
GPU. Each slot of the ring has its own stream.
"""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass
from functools import partial
from itertools import cycle

import numpy as np

from qpack.format_spec.artifact.transforms import Tiling
from qpack.format_spec.base.digests import Bytes
from qpack.format_spec.base.errors import DeviceError
from qpack.format_spec.base.limits import MIB
from qpack.format_spec.base.sizes import round_up
from qpack.format_spec.base.workers import Progress, Tally, in_order
from qpack.format_spec.layouts.ggml_types import decode_rows
from qpack.format_spec.store import Store
from qpack.loaders.core.dtypes import ITEM_BYTES
from qpack.loaders.core.placement import ALIGNMENT, Placement
from qpack.loaders.gpu.catalog import MOVE_BYTES
from qpack.loaders.gpu.runtime.device import Device, Stream
from qpack.loaders.gpu.self_tests.results import self_tests
from .half_range import HalfRange
from .weight_memory import WeightMemory, with_offloading_advice

STAGING_BYTES = 256 * MIB
_MAX_READERS = 12
# Slots that the GPU may still be working on while the others are being filled.
_SLOTS_IN_FLIGHT = 2
# A pinned host buffer, and two on the device: one for a chunk, and one for its raw blocks.
_BUFFERS_IN_SLOT = 3


@dataclass(frozen=True)
class _Slot:
    stream: Stream
    pinned: Bytes
    chunk: int
    blocks: int


@dataclass(frozen=True)
class _Transfer:
    """Part of a tensor, ready to upload. `span` is in tile rows of `tiling`, or else in bytes."""

    placement: Placement
    slot: _Slot
    data: Bytes
    span: range
    tiling: Tiling | None = None


@dataclass(frozen=True)
class RingSize:
    slots: int
    buffer_bytes: int

    @staticmethod
    def of(placements: Sequence[Placement], cores: int = _MAX_READERS) -> "RingSize":
        chunks = [placement.part.source.chunks for placement in placements]
        # A shard is repacked in whole rows, so a buffer must fit a row even if chunks are smaller.
        rows = [placement.tensor.row_bytes for placement in placements if placement.tiling]
        chunk_sizes = [min(chunking.chunk_bytes, chunking.nbytes) for chunking in chunks]
        largest = max([*rows, *chunk_sizes], default=0)
        nbytes = max(round_up(largest, ALIGNMENT), ALIGNMENT)
        slots = min(cores, _MAX_READERS) + _SLOTS_IN_FLIGHT
        return RingSize(min(slots, STAGING_BYTES // (_BUFFERS_IN_SLOT * nbytes)), nbytes)

    @property
    def device_bytes(self) -> int:
        return self.slots * (_BUFFERS_IN_SLOT - 1) * self.buffer_bytes


class Uploader:
    """Uploads each tensor to its address in `memory`."""

    def __init__(self, store: Store, device: Device, memory: WeightMemory) -> None:
        self._store = store
        self._device = device
        self._memory = memory
        self._repacker = memory.repacker
        self._range = HalfRange()
        self._last_packing: Stream | None = None

    def upload(self, placements: Sequence[Placement], progress: Progress | None) -> frozenset[str]:
        """Upload the tensors, and return the names of those that do not fit float16."""
        size = RingSize.of(placements, os.cpu_count() or 1)
        taken = self._memory.gpu_bytes
        with ExitStack() as cleanup:
            try:
                staging = self._device.allocate(
                    size.device_bytes, f"loading {self._store.path}", taken
                )
            except DeviceError as error:
                raise with_offloading_advice(error, self._device, taken) from None
            cleanup.callback(staging.release)
            slots = []
            for i in range(size.slots):
                stream = Stream(self._device, cleanup.enter_context(self._device.new_stream()))
                start = staging.address + 2 * i * size.buffer_bytes
                pinned = self._device.pinned(size.buffer_bytes)
                slots.append(_Slot(stream, pinned, start, start + size.buffer_bytes))
            ahead = max(1, size.slots - _SLOTS_IN_FLIGHT)
            with closing(in_order(self._jobs(placements, slots, progress), ahead)) as pieces:
                for piece in pieces:
                    self._send(piece)
        return self._range.exceeded_by

    def _jobs(
        self, placements: Sequence[Placement], slots: Sequence[_Slot], progress: Progress | None
    ) -> Iterator[Callable[[], _Transfer]]:
        tally = Tally(sum(placement.tensor.nbytes for placement in placements), progress)
        ring = cycle(slots)
        for placement in placements:
            for read, slot in zip(self._reads(placement), ring, strict=False):
                self._device.wait(slot.stream.handle)
                yield partial(read, slot)
            tally.add(placement.tensor.nbytes)

    def _reads(self, placement: Placement) -> Iterator[Callable[[_Slot], _Transfer]]:
        part = placement.part
        stored = self._store.stored_tiling(part.source)
        # If move_bytes fails its self-test, read by rows, which unpacks tiles on the host.
        undoes_on_host = (
            stored and not placement.tiling and self_tests(self._device).fault(MOVE_BYTES)
        )
        if part.is_whole and not (placement.is_expanded or undoes_on_host):
            for index in range(part.source.chunks.count):
                yield partial(self._read_chunk, placement, index)
        else:
            for group in part.groups(self._store, part.all_rows):
                yield partial(self._read_rows, placement, group)

    def _read_chunk(self, placement: Placement, index: int, slot: _Slot) -> _Transfer:
        tensor = placement.part.source
        data = self._store.read_chunk(tensor, index, slot.pinned)
        span = tensor.chunks.span(index)
        tiling = self._store.stored_tiling(tensor)
        self._check_range(placement, span.start, data, tiling)
        return _Transfer(
            placement, slot, data, tiling.tile_rows_in(span) if tiling else span, tiling
        )

    def _read_rows(self, placement: Placement, rows: range, slot: _Slot) -> _Transfer:
        data = placement.part.read(self._store, rows)
        if placement.is_expanded:
            assert placement.dtype is not None
            width = placement.tensor.cols * ITEM_BYTES[placement.dtype]
            blocks = data
            data = np.empty((len(rows), width), np.uint8)
            for first, values in decode_rows(placement.tensor.type, blocks):
                start = (rows.start + first) * placement.tensor.cols
                self._range.look_at_numbers(placement.tensor, start, values.view(np.uint8), 4)
                with np.errstate(over="ignore"):
                    data.view(placement.dtype)[first : first + len(values)] = values
        else:
            self._check_range(placement, rows.start * data.shape[1], data, None)
        span = range(rows.start * data.shape[1], rows.stop * data.shape[1])
        return _Transfer(placement, slot, data.reshape(-1), span)

    def _check_range(
        self, placement: Placement, start: int, data: Bytes, tiling: Tiling | None
    ) -> None:
        if placement.layout:
            self._range.look_at_blocks(placement.tensor, start, data, tiling)
        elif placement.dtype in ("float32", "bfloat16"):
            size = ITEM_BYTES[placement.dtype]
            self._range.look_at_numbers(placement.tensor, start // size, data, size)

    def _send(self, piece: _Transfer) -> None:
        placement = piece.placement
        slot = piece.slot
        stored = piece.tiling
        if placement.nbytes == 0:
            return  # It is unsupported, and was read only to verify its checksum.
        address = self._memory.addresses[placement.tensor.name]
        wanted = placement.tiling
        upload = partial(self._device.upload, slot.stream.handle, data=piece.data)
        if stored is None and wanted is None:
            self._copy(piece, piece.span.start)
        elif stored is None and wanted is not None:
            upload(address=slot.blocks)
            rows = range(piece.span.start // wanted.row_bytes, piece.span.stop // wanted.row_bytes)
            self._pack(slot, wanted, rows, address)
        elif stored is not None and stored == wanted and stored.tiled.is_sequential:
            self._copy(piece, piece.span.start * stored.tile_row_bytes)
        elif stored is not None:
            upload(address=slot.chunk)
            rows = stored.rows_in(piece.span)
            offset = rows.start * stored.row_bytes
            on_host = self._memory.on_host.get(placement.tensor.name)
            # Unpacking stores single bytes, which must not cross the bus one by one.
            blocks = slot.blocks if wanted or on_host is not None else address + offset
            self._repacker.undo(slot.stream, stored, slot.chunk, piece.span, blocks, rows)
            if wanted:
                self._pack(slot, wanted, rows, address)
            elif on_host is not None:
                nbytes = len(rows) * stored.row_bytes
                data = self._device.download(slot.stream.handle, blocks, nbytes)
                on_host[offset:][:nbytes] = data

    def _pack(self, slot: _Slot, tiling: Tiling, rows: range, tiles: int) -> None:
        """Pack the slot's raw blocks. A tensor's rows arrive in order."""
        shares_tiles = tiling.rows_in(tiling.tile_rows_of(rows)).start < rows.start
        if shares_tiles and self._last_packing:
            self._device.wait(self._last_packing.handle)
        self._repacker.apply(slot.stream, tiling, slot.blocks, rows, tiles)
        self._last_packing = slot.stream

    def _copy(self, piece: _Transfer, offset: int) -> None:
        name = piece.placement.tensor.name
        if name in self._memory.on_host:
            self._memory.on_host[name][offset:][: piece.data.size] = piece.data
        else:
            address = self._memory.addresses[name] + offset
            self._device.upload(piece.slot.stream.handle, address, piece.data)
