"""A kernel that can be launched."""

import ctypes
from functools import cached_property

import numpy as np

from . import flow, native
from .arguments import check_shape, pack_arguments
from .datatypes import DTYPES
from .errors import Fault
from .instructions.accesses import narrowest_shared_store
from .layout import Layout, allocate_module_variable
from .memory import Memory
from .program import Program
from .syntax import parse_entry
from .traffic import ACCESS, Traffic


class Kernel:
    """Parses and decodes at once, so that unsupported PTX raises NotImplementedError here."""

    def __init__(self, ptx: str, name: str):
        self.name = name
        entry = parse_entry(ptx, name)
        self._max_threads = entry.max_threads
        self._variables = entry.variables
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
        self._program = Program(self._blocks, addresses)
        self._statements = entry.statements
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
        backward: bool = False,
        max_instructions: int = 2_000_000,
    ) -> None:
        """Run to the end, or raise a Fault.

        `truncate_mma_bits` makes mma keep only so many fraction bits of its aligned products.
        `backward` runs thread blocks and warps in the opposite order. A warp that needs more than
        `max_instructions` counts as a runaway loop.
        """
        try:
            check_shape(grid, block, self._max_threads)
            parameters = pack_arguments(self._layouts["param"], args)
        except Fault as fault:
            raise Fault(f"{self.name}: {fault}") from None
        for array in self._module_variables.values():
            memory.map(array.ctypes.data, array.nbytes)
        program = self._program
        shared = Layout("shared", self._variables, shared_bytes)
        tables = (program.blocks, program.instructions, program.operands, parameters)
        layouts = (shared, self._layouts["local"], self._layouts["param"])
        launch = native.Launch(
            *(table.ctypes.data for table in tables),
            layouts=((), *((layout.room.ctypes.data, layout.nbytes) for layout in layouts)),
            max_instructions=max_instructions,
            grid=tuple(map(int, grid)),
            block=tuple(map(int, block)),
            block_count=len(program.blocks),
            slots=program.slots,
            narrowest_shared_store=self._narrowest_shared_store,
            truncate_mma_bits=truncate_mma_bits or 0,
            is_backward=backward,
        )
        self._run(launch, memory, traffic)

    def _run(self, launch: native.Launch, memory: Memory, traffic: Traffic | None) -> None:
        faults = []

        def find_region(address, width, found):
            try:
                found[0] = memory.for_core(address, width)
            except Fault as fault:
                faults.append(str(fault))
            return not faults

        def take_accesses(address, count):
            data = ctypes.string_at(address, count * ACCESS.itemsize)
            traffic.record(np.frombuffer(data, ACCESS), self._loop_pcs)

        def report(message, pc):
            where = f", in `{self._statements[pc].text}`" if pc >= 0 else ""
            faults.append((faults.pop() if faults else message.decode()) + where)

        launch.find_region = native.FindRegion(find_region)
        if traffic is not None:
            launch.take_accesses = native.TakeAccesses(take_accesses)
        native.core().run(ctypes.byref(launch), native.Report(report))
        if faults:
            raise Fault(f"{self.name}: {faults[0]}")

    @cached_property
    def _loop_pcs(self) -> set[int]:
        return flow.find_loops_with_global_loads(self._blocks)
