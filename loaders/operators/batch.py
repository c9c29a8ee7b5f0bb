"""A step's batch, and the memory of each sequence's caches, as the operators see them."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from qpack.format_spec.base.sizes import round_up
from .base import Floats, Ids

# A page of the KV cache holds this many positions, of all layers of one kind.
PAGE_TOKENS = 128
# Keys and values are padded to a multiple of this many numbers, which is the widest vector.
HEAD_MULTIPLE = 16


@dataclass(frozen=True)
class KvLayer:
    """Where one layer's keys and values lie: `offset` bytes into each page of its kind.

    A layer with a `window` attends to that many positions, its own included. With
    `values_are_keys`, as in latent attention, a value is the start of its key and is not stored.
    """

    heads: int
    key_size: int
    value_size: int
    dtype: str
    offset: int = 0
    window: int | None = None
    values_are_keys: bool = False

    @property
    def stored_size(self) -> int:
        """The numbers that one head stores for a position."""
        size = round_up(self.key_size, HEAD_MULTIPLE)
        return size if self.values_are_keys else size + round_up(self.value_size, HEAD_MULTIPLE)

    @property
    def page_bytes(self) -> int:
        return self.heads * PAGE_TOKENS * self.stored_size * np.dtype(self.dtype).itemsize


class PageTable:
    """The pages that a sequence has, by number. `addresses` lists them for the kernels."""

    def __init__(self) -> None:
        self.pages: dict[int, NDArray[np.uint8]] = {}
        self.addresses: Ids = np.zeros(16, np.int64)

    def add(self, number: int, page: NDArray[np.uint8]) -> None:
        """The page is listed last, so that an interrupted call can simply be made again."""
        if number >= len(self.addresses):
            self.addresses = np.pad(self.addresses, (0, number))
        self.addresses[number] = page.ctypes.data
        self.pages[number] = page


class CacheMemory:
    """One sequence's pages for full and for sliding attention, and all its recurrent states."""

    def __init__(self, states: Floats) -> None:
        self.full = PageTable()
        self.sliding = PageTable()
        self.states = states

    def table_of(self, layer: KvLayer) -> PageTable:
        return self.full if layer.window is None else self.sliding


@dataclass(frozen=True)
class Run:
    """The tokens of a batch that belong to one sequence. Their positions ascend."""

    rows: slice
    memory: CacheMemory


class Batch:
    """Each token's position and sequence. It is filled anew before each run of a program."""

    def __init__(self, size: int) -> None:
        self.size = size
        self.runs: list[Run] = []
        # Mirrors Token in cpu/kernels/batch.h: a position, two page tables, and the states.
        self.records: Ids = np.zeros((size, 4), np.int64)
        self.positions: Ids = self.records[:, 0]

    def fill(self, sequences: Sequence[tuple[CacheMemory, range]]) -> None:
        """Take these positions of these sequences. Their pages must already be there."""
        self.runs = []
        first = 0
        for memory, positions in sequences:
            rows = slice(first, first + len(positions))
            arrays = (memory.full.addresses, memory.sliding.addresses, memory.states)
            self.records[rows, 0] = positions
            self.records[rows, 1:] = [array.ctypes.data for array in arrays]
            if positions:
                self.runs.append(Run(rows, memory))
            first = rows.stop
