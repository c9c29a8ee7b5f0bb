"""Count how a launch uses memory: the part of its speed that can be tested without a GPU."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from .datatypes import WARP_SIZE

SECTOR_BYTES = 32
BANKS = 32
BANK_BYTES = 4


@dataclass(frozen=True)
class Access:
    """One execution of an instruction, by any number of warps. The arrays cover active threads."""

    pc: int
    width: int
    addresses: np.ndarray
    threads: np.ndarray  # Numbered through the grid, with each block padded to whole warps.

    @property
    def warps(self) -> np.ndarray:
        return self.threads // WARP_SIZE


class Traffic:
    """Pass a fresh one to a launch, then ask it."""

    def __init__(self):
        self.loads: list[Access] = []
        self.shared_accesses: list[Access] = []
        self.loop_pcs: set[int] = set()

    def record_global_load(self, pc: int, width: int, addresses, threads) -> None:
        self.loads.append(Access(pc, width, addresses, threads))

    def record_shared(self, pc: int, width: int, offsets, threads) -> None:
        self.shared_accesses.append(Access(pc, width, offsets, threads))

    def read_counts(self, address: int, nbytes: int) -> np.ndarray:
        """For each byte of a range, how many warp-level requests read it."""
        address, nbytes = int(address), int(nbytes)
        changes = np.zeros(nbytes + 1, np.int64)
        for width, _, starts in self._requests(address, nbytes):
            np.add.at(changes, np.maximum(starts - address, 0), 1)
            np.add.at(changes, np.minimum(starts - address + width, nbytes), -1)
        return changes.cumsum()[:-1]

    def partial_sectors(self, address: int, nbytes: int) -> int:
        """How often a warp-level request fetched a sector of a range and used only part of it."""
        partial = 0
        for width, warps, starts in self._requests(int(address), int(nbytes)):
            _, _, items = _distinct_pairs(warps, starts // SECTOR_BYTES)
            partial += np.count_nonzero(items * width < SECTOR_BYTES)
        return int(partial)

    def bank_conflicts(self, in_loops_only: bool = False) -> int:
        """The wavefronts of shared loads and stores beyond those of a conflict-free pattern.

        `in_loops_only` counts only the instructions in a loop that also loads global memory.
        """
        return sum(
            _excess_wavefronts(access)
            for access in self.shared_accesses
            if not in_loops_only or access.pc in self.loop_pcs
        )

    def _requests(self, address: int, nbytes: int) -> Iterator[tuple]:
        """For each load that touches a range: its width, and its distinct warps and addresses."""
        for load in self.loads:
            inside = (load.addresses > address - load.width) & (load.addresses < address + nbytes)
            if inside.any():
                warps, starts, _ = _distinct_pairs(load.warps[inside], load.addresses[inside])
                yield load.width, warps, starts


def _excess_wavefronts(access: Access) -> int:
    # Wide accesses go by half or quarter warps. They are aligned, so two of them share either all
    # their banks or none, and a group of banks can stand in for one.
    unit = max(access.width, BANK_BYTES)
    units_per_row = BANKS * BANK_BYTES // unit
    phases, units, _ = _distinct_pairs(access.threads // units_per_row, access.addresses // unit)
    phases, _, rows = _distinct_pairs(phases, units % units_per_row)
    phase_starts = np.flatnonzero(np.diff(phases, prepend=-1))
    return int((np.maximum.reduceat(rows, phase_starts) - 1).sum())


def _distinct_pairs(major: np.ndarray, minor: np.ndarray) -> tuple:
    """The distinct pairs in sorted order, as two arrays, and how often each occurs."""
    order = np.lexsort((minor, major))
    major, minor = major[order], minor[order]
    changes = (major[1:] != major[:-1]) | (minor[1:] != minor[:-1])
    bounds = np.flatnonzero(np.concatenate([[True], changes, [True]]))
    return major[bounds[:-1]], minor[bounds[:-1]], np.diff(bounds)
