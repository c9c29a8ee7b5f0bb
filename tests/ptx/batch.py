"""The state of some whole blocks of a launch, which run together."""

import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from .datatypes import WARP_SIZE, poison
from .errors import UndefinedRegister
from .layout import Layout
from .memory import Memory
from .shared import SharedMemory
from .traffic import Traffic

EVERY_THREAD = slice(None)
SPECIAL_REGISTERS = {"%laneid"} | {
    f"%{name}.{axis}" for name in ("tid", "ntid", "ctaid", "nctaid") for axis in "xyz"
}


@dataclass(frozen=True)
class Launch:
    """What all batches of a launch have in common."""

    memory: Memory
    grid: tuple[int, int, int]
    block: tuple[int, int, int]
    parameters: np.ndarray
    layouts: dict[str, Layout]
    narrowest_shared_store: int
    traffic: Traffic | None
    truncate_mma_bits: int | None

    @property
    def warps_per_block(self) -> int:
        return -(-math.prod(self.block) // WARP_SIZE)


@dataclass(frozen=True, eq=False)
class Constant:
    """An immediate operand, as a key of the register file."""

    value: np.generic


class RegisterFile(dict):
    """Arrays with one element a thread. They may alias, so they are never changed in place.

    Constants and special registers are filled in at their first use, so that an instruction can
    treat all its operands alike. Any other missing register is undefined.
    """

    def __init__(self, launch: Launch, first_block: int, size: int):
        self._launch, self._first_block, self.size = launch, first_block, size

    def __missing__(self, key) -> np.ndarray:
        if isinstance(key, Constant):
            self[key] = np.full(self.size, key.value)
        elif key in SPECIAL_REGISTERS:
            self[key] = self._special(key).astype(np.uint32)
        else:
            raise UndefinedRegister("use of a value from a never-written register")
        return self[key]

    def _special(self, name: str) -> np.ndarray:
        block, thread = np.divmod(np.arange(self.size), self._launch.warps_per_block * WARP_SIZE)
        if name == "%laneid":
            return thread % WARP_SIZE
        axis = "xyz".index(name[-1])
        if "tid" in name:
            position, shape = thread, self._launch.block
        else:
            position, shape = block + self._first_block, self._launch.grid
        if name.startswith("%n"):
            return np.full(self.size, shape[axis])
        return position // math.prod(shape[:axis]) % shape[axis]


class Batch:
    """Blocks are padded to whole warps with threads that are never live."""

    def __init__(self, launch: Launch, first_block: int, blocks: int):
        self.launch, self.blocks = launch, blocks
        self.block_size = launch.warps_per_block * WARP_SIZE
        self.size = blocks * self.block_size
        self.index = np.arange(self.size)
        self.grid_index = self.index + first_block * self.block_size
        self.registers = RegisterFile(launch, first_block, self.size)
        self.live = self.index % self.block_size < math.prod(launch.block)
        self._live_count = np.count_nonzero(self.live)
        self.activate(self.live)

    def activate(self, mask: np.ndarray) -> None:
        """Choose the threads that the next instructions apply to."""
        count = np.count_nonzero(mask)
        self.mask = mask
        self.active = EVERY_THREAD if count == self.size else mask.nonzero()[0]
        # Only then must a write to a register keep the values of other threads.
        self.diverged = count < self._live_count

    def retire(self, mask: np.ndarray) -> None:
        self.live = self.live & ~mask
        self._live_count = np.count_nonzero(self.live)

    @cached_property
    def shared(self) -> SharedMemory:
        launch = self.launch
        layout, cell_bytes = launch.layouts["shared"], launch.narrowest_shared_store
        return SharedMemory(layout, cell_bytes, self.blocks, launch.warps_per_block)

    @cached_property
    def local(self) -> np.ndarray:
        """A row of bytes for each thread."""
        nbytes = self.size * self.launch.layouts["local"].nbytes
        return poison(nbytes, np.dtype(np.uint8)).reshape(self.size, -1)
