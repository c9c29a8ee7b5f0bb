"""A kernel that can be launched."""

import math
from functools import cached_property

import numpy as np

from . import flow
from .arguments import check_shape, pack_arguments
from .batch import Batch, Launch
from .datatypes import DTYPES, WARP_SIZE
from .errors import Fault
from .instructions.access import narrowest_shared_store
from .layout import Layout, allocate_module_variable
from .memory import Memory
from .program import decode_blocks
from .scheduler import Scheduler
from .syntax import parse_entry
from .traffic import Traffic

# Enough threads to hide the cost of a NumPy call, and few enough to stay in the CPU's cache.
THREADS_PER_BATCH = 8192

# Once glibc has freed a block this large, it keeps smaller ones instead of returning their pages
# to the system. Otherwise page faults on temporary arrays take half the time of a large launch.
np.empty(16 << 20, np.uint8)


class Kernel:
    """Parses and decodes at once, so that unsupported PTX raises NotImplementedError here."""

    def __init__(self, ptx: str, name: str):
        self.name = name
        entry = parse_entry(ptx, name)
        self._max_threads, self._variables = entry.max_threads, entry.variables
        self._layouts = {
            space: Layout(space, entry.variables) for space in ("param", "shared", "local")
        }
        self._module_variables = {
            variable.name: allocate_module_variable(variable)
            for variable in entry.variables
            if variable.space in ("global", "const")
        }
        addresses = {name: array.ctypes.data for name, array in self._module_variables.items()}
        for layout in self._layouts.values():
            addresses.update(layout.offsets)
        self._blocks = flow.split_into_blocks(entry)
        self._program = decode_blocks(self._blocks, addresses)
        self._narrowest_shared_store = narrowest_shared_store(entry.statements)

    @property
    def static_shared_bytes(self) -> int:
        return self._layouts["shared"].static_bytes

    @property
    def parameter_types(self) -> list[np.dtype]:
        return [
            np.dtype(f"V{parameter.nbytes}" if parameter.is_array else DTYPES[parameter.type])
            for parameter in self._layouts["param"].variables
        ]

    def launch(
        self,
        memory: Memory,
        grid: tuple[int, int, int],
        block: tuple[int, int, int],
        args,
        traffic: Traffic | None = None,
        *,
        shared_bytes: int = 0,
        truncate_mma_bits: int | None = None,
        max_instructions: int = 2_000_000,
    ) -> None:
        """Run to the end, or raise a Fault.

        `truncate_mma_bits` makes mma keep only so many fraction bits of its aligned products.
        A batch of blocks that needs more than `max_instructions` counts as a runaway loop.
        """
        try:
            check_shape(grid, block, self._max_threads)
            launch = Launch(
                memory=memory,
                grid=tuple(map(int, grid)),
                block=tuple(map(int, block)),
                parameters=pack_arguments(self._layouts["param"], args),
                layouts=self._layouts | {"shared": Layout("shared", self._variables, shared_bytes)},
                narrowest_shared_store=self._narrowest_shared_store,
                traffic=traffic,
                truncate_mma_bits=truncate_mma_bits,
            )
            self._run(launch, max_instructions)
        except Fault as fault:
            raise Fault(f"{self.name}: {fault}") from None

    def _run(self, launch: Launch, max_instructions: int) -> None:
        for array in self._module_variables.values():
            launch.memory.map(array.ctypes.data, array.nbytes)
        if launch.traffic is not None:
            launch.traffic.loop_pcs = self._loop_pcs

        blocks = math.prod(launch.grid)
        blocks_per_batch = THREADS_PER_BATCH // (launch.warps_per_block * WARP_SIZE)
        # A GPU raises no exceptions in arithmetic, and inactive threads compute on garbage.
        with np.errstate(all="ignore"):
            for first in range(0, blocks, blocks_per_batch):
                batch = Batch(launch, first, min(blocks_per_batch, blocks - first))
                Scheduler(self._program, batch).run(max_instructions)

    @cached_property
    def _loop_pcs(self) -> set[int]:
        return flow.find_loops_with_global_loads(self._blocks)
