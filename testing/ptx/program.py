"""A kernel's basic blocks, decoded once into the tables that the C++ core runs."""

import numpy as np

from . import flow
from .decoder import SPECIAL_REGISTERS, Context, Decoder, Operation
from .instructions import decode
from .syntax import Statement

# The structs of core/program.h.
_OPERAND = np.dtype("u8, u8, u8, u8, i4, u1, ?, ?, ?", align=True)
_INSTRUCTION = np.dtype("u8, i4, i4, i4, i4, i4, ?, ?, ?", align=True)
_BASIC_BLOCK = np.dtype("i4, i4, i4, ?, ?", align=True)

_WITH_EFFECTS = ("ld", "st", "atom", "red", "bar", "barrier", "cp")
_NO_JUMP = Statement(-1, "", None, "bra", [], [])


class Program:
    def __init__(self, blocks: list[flow.BasicBlock], addresses: dict[str, int]):
        lasting = flow.find_lasting_registers(blocks)
        slots = {register: slot for slot, register in enumerate(lasting, len(SPECIAL_REGISTERS))}
        first_temporary = len(SPECIAL_REGISTERS) + len(slots)
        self._instructions = []
        self._operands = []
        rows = []
        self.slots = first_temporary
        for block in blocks:
            temporaries = flow.assign_temporary_slots(block, lasting, first_temporary)
            self.slots = max([self.slots, *(slot + 1 for slot in temporaries.values())])
            slots.update(temporaries)
            first = len(self._instructions)
            context = Context(addresses, slots, lasting)
            for statement in block.body:
                self._add(decoder := Decoder(statement, context), decode(decoder))
            jump = Decoder(block.jump or _NO_JUMP, context)
            self._add(jump, jump.emit("nothing"), always=block.jump is not None)
            target = len(blocks) if block.target is None else block.target
            waits = (flow.is_block_barrier, flow.is_warp_operation)
            kinds = (any(map(is_one, block.body)) for is_one in waits)
            rows.append((first, len(self._instructions) - 1, target, *kinds))
        self.blocks = np.array(rows, _BASIC_BLOCK)
        self.instructions = np.array(self._instructions, _INSTRUCTION)
        self.operands = np.array(self._operands, _OPERAND)
        del self._instructions, self._operands

    def _add(self, decoder: Decoder, operation: Operation, always: bool = True) -> None:
        statement = decoder.statement
        function, targets, sources, option = operation
        decoder.require(not (statement.guard and flow.is_block_barrier(statement)))
        operands = (len(self._operands), len(targets), len(sources), option)
        has_effects = decoder.opcode in _WITH_EFFECTS
        is_collective = flow.is_warp_operation(statement)
        flags = (bool(statement.guard), has_effects, is_collective)
        self._instructions.append((function, statement.pc, *operands, *flags))
        guard = decoder.source(statement.guard or always, "pred")
        self._operands += map(tuple, [guard, *targets, *sources])
