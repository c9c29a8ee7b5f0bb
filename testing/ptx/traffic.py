"""Count how a launch uses memory: the part of its speed that can be tested without a GPU."""

import numpy as np

from .datatypes import WARP_SIZE

SECTOR_BYTES = 32
BANKS = 32
BANK_BYTES = 4

# What one lane did in a warp's request. Threads are numbered through the grid, with each block
# padded to whole warps.
ACCESS = np.dtype(
    [(name, "i8") for name in ("request", "thread", "address")]
    + [(name, "i4") for name in ("pc", "width", "is_shared", "is_store")],
    align=True,
)


class Traffic:
    """Pass a fresh one to a launch, then ask it."""

    def __init__(self):
        self.record(np.empty(0, ACCESS), set())

    def record(self, accesses: np.ndarray, loop_pcs: set[int]) -> None:
        is_shared = accesses["is_shared"] != 0
        self._loop_pcs = loop_pcs
        self.shared_accesses = accesses[is_shared]
        self._global = accesses[~is_shared]
        self.loads = self._global[self._global["is_store"] == 0]

    def bytes_moved(self) -> int:
        """All that it read and wrote of global memory. A request's lanes that meet count once."""
        distinct, _ = _distinct_pairs(self._global["request"], self._global["address"])
        return int(self._global["width"][distinct].sum())

    def read_counts(self, address: int, nbytes: int) -> np.ndarray:
        """For each byte of a range, how many warp-level requests read it."""
        address = int(address)
        nbytes = int(nbytes)
        loads = self._distinct_loads(address, nbytes)
        changes = np.zeros(nbytes + 1, np.int64)
        starts = loads["address"] - address
        np.add.at(changes, np.maximum(starts, 0), 1)
        np.add.at(changes, np.minimum(starts + loads["width"], nbytes), -1)
        return changes.cumsum()[:-1]

    def partial_sectors(self, address: int, nbytes: int) -> int:
        """How often a warp-level request fetched a sector of a range and used only part of it."""
        loads = self._distinct_loads(int(address), int(nbytes))
        firsts, items = _distinct_pairs(loads["request"], loads["address"] // SECTOR_BYTES)
        return int(np.count_nonzero(items * loads["width"][firsts] < SECTOR_BYTES))

    def bank_conflicts(self, in_loops_only: bool = False) -> int:
        """The wavefronts of shared loads and stores beyond those of a conflict-free pattern.

        `in_loops_only` counts only the instructions in a loop that also loads global memory.
        """
        accesses = self.shared_accesses
        if in_loops_only:
            accesses = accesses[np.isin(accesses["pc"], list(self._loop_pcs))]
        if not accesses.size:
            return 0
        # Wide accesses go by half or quarter warps. They are aligned, so two of them share either
        # all their banks or none, and a group of banks can stand in for one.
        unit = np.maximum(accesses["width"], BANK_BYTES)
        units_per_row = BANKS * BANK_BYTES // unit
        units = accesses["address"] // unit
        phases = WARP_SIZE * accesses["request"] + accesses["thread"] % WARP_SIZE // units_per_row
        distinct, _ = _distinct_pairs(phases, units)
        firsts, rows = _distinct_pairs(phases[distinct], (units % units_per_row)[distinct])
        phase_starts = np.flatnonzero(np.diff(phases[distinct][firsts], prepend=-1))
        return int((np.maximum.reduceat(rows, phase_starts) - 1).sum())

    def _distinct_loads(self, address: int, nbytes: int) -> np.ndarray:
        """The loads that touch a range. Lanes of a request that read one address count once."""
        starts = self.loads["address"]
        loads = self.loads[(starts + self.loads["width"] > address) & (starts < address + nbytes)]
        return loads[_distinct_pairs(loads["request"], loads["address"])[0]]


def _distinct_pairs(major: np.ndarray, minor: np.ndarray) -> tuple:
    """An index of each distinct pair, in sorted order, and how often that pair occurs."""
    order = np.lexsort((minor, major))
    is_first = np.ones(order.size, bool)
    is_first[1:] = (np.diff(major[order]) != 0) | (np.diff(minor[order]) != 0)
    return order[is_first], np.diff(np.flatnonzero(is_first), append=order.size)
