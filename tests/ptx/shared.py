"""Shared memory, with detection of races."""

import numpy as np

from .datatypes import WARP_SIZE
from .errors import Fault
from .layout import Layout
from .memory import ITEMS

_WARP_BITS = np.uint64(0xFFFFFFFF_00000000)


class SharedMemory:
    """The shared memory of a batch of blocks.

    Two threads race if they touch the same cell, one writes, and no barrier lies between. A cell
    is as wide as the kernel's narrowest store, so that every store covers whole cells.

    Each cell has one mask of its readers and one of its writers. The high half has a bit for each
    warp, and a block barrier clears it. The low half has a bit for each lane, and the barrier of
    a warp clears that too. So any bit other than a thread's own two means a race.
    """

    def __init__(self, layout: Layout, cell_bytes: int, blocks: int, warps_per_block: int):
        self._layout, self._cell_bytes, self._blocks = layout, cell_bytes, blocks
        self._bytes = np.zeros(blocks * layout.nbytes, np.uint8)
        cells = self._bytes.size // cell_bytes
        self._written = np.zeros(cells, bool)
        self._readers = np.zeros(cells, np.uint64)
        self._writers = np.zeros(cells, np.uint64)

        self._in_flight = np.zeros(cells, bool)
        self._copies: list[np.ndarray] = []  # For each cell on its way: it, its thread, its group.
        self._groups = np.zeros(blocks * warps_per_block * WARP_SIZE, np.int64)

        thread = np.arange(warps_per_block * WARP_SIZE, dtype=np.uint64)
        self._block_start = np.repeat(np.arange(blocks) * layout.nbytes, thread.size)
        own_bits = (1 << 32 + thread // WARP_SIZE) | (1 << thread % WARP_SIZE)
        self._own_bits = np.tile(own_bits, blocks)

    def load(self, threads, offsets: np.ndarray, width: int) -> np.ndarray:
        positions, cells, own_bits = self._locate(threads, offsets, width)
        self._check_alone(self._writers.take(cells), own_bits, offsets, "read")
        written = self._written.take(cells)
        if np.count_nonzero(written) < cells.size:
            offset = offsets[written.argmin() % offsets.size]
            raise Fault(f"read of unwritten shared memory at {offset}")
        np.bitwise_or.at(self._readers, cells, own_bits)
        return self._bytes.view(ITEMS[width]).take(positions // width)

    def store(self, threads, offsets: np.ndarray, items: np.ndarray) -> None:
        positions, cells, own_bits = self._locate(threads, offsets, items.itemsize)
        # Record first, so that two threads of this very store find each other.
        np.bitwise_or.at(self._writers, cells, own_bits)
        visitors = self._writers.take(cells) | self._readers.take(cells)
        self._check_alone(visitors, own_bits, offsets, "write")
        self._written[cells] = True
        self._bytes.view(items.dtype)[positions // items.itemsize] = items

    def hold_back(self, threads, offsets: np.ndarray, width: int) -> None:
        """What these threads have just stored is a cp.async, which arrives when they wait."""
        _, cells, _ = self._locate(threads, offsets, width)
        owners = np.resize(np.arange(self._groups.size)[threads], cells.size)
        self._in_flight[cells] = True
        self._copies.append(np.stack([cells, owners, self._groups[owners]]))

    def commit(self, mask: np.ndarray) -> None:
        self._groups += mask

    def wait(self, mask: np.ndarray, newest: int) -> None:
        """Only its own thread sees a copy at once. To the others it is a store like any."""
        if not self._copies:
            return
        cells, owners, groups = copies = np.hstack(self._copies)
        arrived = mask[owners] & (groups < self._groups[owners] - newest)
        self._in_flight[cells[arrived]] = False
        self._writers[cells[arrived]] = self._own_bits[owners[arrived]]
        self._copies = [copies[:, ~arrived]]

    def order_blocks(self, mask: np.ndarray) -> None:
        """The threads in `mask` have passed a block barrier."""
        blocks = mask.reshape(self._blocks, -1).any(axis=1)
        for visitors in (self._readers, self._writers):
            visitors.reshape(self._blocks, -1)[blocks] = 0

    def order_warps(self, mask: np.ndarray) -> None:
        """The threads in `mask` have passed a warp barrier."""
        bits = (self._own_bits * mask).reshape(self._blocks, -1)
        warps = np.bitwise_or.reduce(bits, axis=1, keepdims=True) & _WARP_BITS
        for visitors in (self._readers, self._writers):
            by_block = visitors.reshape(self._blocks, -1)
            np.bitwise_and(by_block, _WARP_BITS, out=by_block, where=(by_block & warps) != 0)

    def _locate(self, threads, offsets: np.ndarray, width: int) -> tuple:
        self._layout.check_bounds(offsets, width)
        positions = offsets + self._block_start[threads]
        cells, own_bits = positions // self._cell_bytes, self._own_bits[threads]
        if (count := width // self._cell_bytes) > 1:
            cells = (cells + np.arange(count)[:, None]).reshape(-1)
            own_bits = np.concatenate([own_bits] * count)
        if self._copies and np.count_nonzero(early := self._in_flight.take(cells)):
            offset = offsets[early.argmax() % offsets.size]
            raise Fault(f"shared memory at {offset} is used before the wait for its cp.async")
        return positions, cells, own_bits

    @staticmethod
    def _check_alone(visitors, own_bits, offsets: np.ndarray, action: str) -> None:
        others = visitors & ~own_bits
        if np.count_nonzero(others):
            offset = offsets[others.argmax() % offsets.size]
            raise Fault(f"shared-memory race: {action} at {offset} needs a barrier before it")
