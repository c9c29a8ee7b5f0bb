"""A step's batch, and the memory of each sequence's caches, as the operators see them."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from qpack.format_spec.base.sizes import round_up
from qpack.loaders.core.dtypes import ITEM_BYTES
from .base import Ids
from .memory import Block, Memory

# A page of the KV cache holds this many positions, of all layers of one kind.
PAGE_TOKENS = 128
# Keys and values are padded to a multiple of this many numbers, which is the widest vector.
HEAD_MULTIPLE = 16
STATE_ITEM_BYTES = 4
# A cache of this dtype has float16 numbers, and for each key and each value a byte: the exponent of
# a power of two that multiplies it. So it has the range of float32.
SCALED_FLOAT16 = "scaled_float16"
_FIRST_TABLE_PAGES = 16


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
    def value_start(self) -> int:
        """Where the value starts among the numbers that one head stores for a position."""
        return 0 if self.values_are_keys else round_up(self.key_size, HEAD_MULTIPLE)

    @property
    def stored_size(self) -> int:
        """How many numbers those are."""
        last_size = self.key_size if self.values_are_keys else self.value_size
        return self.value_start + round_up(last_size, HEAD_MULTIPLE)

    @property
    def page_bytes(self) -> int:
        if self.dtype == SCALED_FLOAT16:
            return self.heads * PAGE_TOKENS * (self.stored_size * ITEM_BYTES["float16"] + 2)
        return self.heads * PAGE_TOKENS * self.stored_size * ITEM_BYTES[self.dtype]

    @property
    def unpadded_token_bytes(self) -> int:
        """A token's keys and values in a cache that, unlike these pages, does not pad each head."""
        value_size = 0 if self.values_are_keys else self.value_size
        return self.heads * (self.key_size + value_size) * ITEM_BYTES[self.dtype]


class PageTable:
    """The pages that a sequence has, by number. `listing` has their addresses, for the kernels.

    Other tables may hold the pages that are `shared`, so those must be replaced before a write.
    """

    def __init__(self, memory: Memory) -> None:
        self._memory = memory
        self.pages: dict[int, Block] = {}
        self.shared: set[int] = set()
        self._addresses: Ids = np.zeros(_FIRST_TABLE_PAGES, np.int64)
        self.listing = memory.block(self._addresses.nbytes, "the KV cache")

    def add(self, number: int, page_bytes: int) -> None:
        """A page of its own, with the bytes of any that it replaces. The others do not move.

        An interrupted call can simply be made again.
        """
        page = self._memory.block(page_bytes, "the KV cache")
        if number in self.pages:
            page.copy_from(self.pages[number])
        self._list({number: page})
        self.shared.discard(number)

    def share(self, source: "PageTable", count: int) -> None:
        """Take those of the first `count` pages that `source` has."""
        pages = {number: page for number, page in source.pages.items() if number < count}
        source.shared.update(pages)
        self.shared.update(pages)
        self._list(pages)

    def _list(self, pages: dict[int, Block]) -> None:
        for number, page in pages.items():
            if number >= len(self._addresses):
                self._addresses = np.pad(self._addresses, (0, number))
            self._addresses[number] = page.address
        listing = self.listing
        if listing.nbytes < self._addresses.nbytes:
            listing = self._memory.block(self._addresses.nbytes, "the KV cache")
        listing.write(self._addresses)
        self.listing = listing
        self.pages.update(pages)


class CacheMemory:
    """One sequence's pages for full and for sliding attention, and its `state_size` of states."""

    def __init__(self, memory: Memory, state_size: int = 0) -> None:
        self.states = memory.block(state_size * STATE_ITEM_BYTES, "the recurrent states")
        self.full = PageTable(memory)
        self.sliding = PageTable(memory)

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
        # Mirrors both processors' Token: a position, two page tables, and the states.
        self.records: Ids = np.zeros((size, 4), np.int64)
        self.positions: Ids = self.records[:, 0]

    def fill(self, sequences: Sequence[tuple[CacheMemory, range]]) -> None:
        """Take these positions of these sequences. Their pages must already be there."""
        self.runs = []
        first = 0
        for memory, positions in sequences:
            rows = slice(first, first + len(positions))
            blocks = (memory.full.listing, memory.sliding.listing, memory.states)
            self.records[rows, 0] = positions
            self.records[rows, 1:] = [block.address for block in blocks]
            if positions:
                self.runs.append(Run(rows, memory))
            first = rows.stop
