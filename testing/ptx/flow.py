"""Basic blocks, and what can be known about them before a launch."""

import itertools
from dataclasses import dataclass

from .syntax import Entry, Register, Statement

JUMPS = ("bra", "ret", "exit")


@dataclass
class BasicBlock:
    """Straight-line code. `jump` goes to block `target`, or ends the thread if there is none."""

    body: list[Statement]
    jump: Statement | None = None
    target: int | None = None

    @property
    def statements(self) -> list[Statement]:
        return [*self.body, self.jump] if self.jump else self.body


def is_block_barrier(statement: Statement) -> bool:
    return statement.opcode in ("bar", "barrier") and "warp" not in statement.modifiers


def is_warp_operation(statement: Statement) -> bool:
    return statement.opcode in ("shfl", "vote", "mma") or "warp" in statement.modifiers


def split_into_blocks(entry: Entry) -> list[BasicBlock]:
    """Threads wait only between blocks, so a block barrier starts a new one."""
    starts = {0, *entry.labels.values()}
    for statement in entry.statements:
        if statement.opcode in JUMPS:
            starts.add(statement.pc + 1)
        elif is_block_barrier(statement):
            starts.add(statement.pc)
    starts = sorted(starts | {len(entry.statements)})
    index_at = {pc: index for index, pc in enumerate(starts)}

    blocks = [BasicBlock(entry.statements[start:end]) for start, end in itertools.pairwise(starts)]
    for block in blocks:
        if block.body[-1].opcode in JUMPS:
            block.jump = block.body.pop()
            if block.jump.modifiers not in ([], ["uni"]):
                raise NotImplementedError(block.jump.text)
            if block.jump.opcode == "bra":
                block.target = index_at[entry.labels[block.jump.operands[0]]]
    return blocks


def find_lasting_registers(blocks: list[BasicBlock]) -> set[Register]:
    """The registers that carry a value from one block to another. All others are temporary."""
    lasting = set()
    for block in blocks:
        written = set()
        for statement in block.statements:
            lasting.update(set(statement.inputs) - written)
            if statement.guard:
                lasting.update(set(statement.outputs) - written)
            written.update(statement.outputs)
    return lasting


def assign_temporary_slots(block: BasicBlock, lasting: set[Register], first: int) -> dict:
    """Let temporaries take turns in a few slots, so that they stay in the CPU's cache."""
    last_use = {}
    for statement in block.statements:
        last_use.update(dict.fromkeys(statement.inputs + statement.outputs, statement))

    slots = {}
    free = []
    fresh = itertools.count(first)
    for statement in block.statements:
        for register in statement.outputs:
            if register not in lasting and register not in slots:
                slots[register] = free.pop() if free else next(fresh)
        for register in dict.fromkeys(statement.inputs + statement.outputs):
            if register in slots and last_use[register] is statement:
                free.append(slots[register])
    return slots


def find_loops_with_global_loads(blocks: list[BasicBlock]) -> set[int]:
    """The pc of each statement that shares a cycle with a global or generic load."""
    # Real cycles only: NVRTC also jumps backward out of code that it moved to the end.
    reachable = [_reachable_from(index, blocks) for index in range(len(blocks))]
    return {
        statement.pc
        for index, block in enumerate(blocks)
        if any(map(_may_load_global, block.body))
        for other in reachable[index]
        if index in reachable[other]
        for statement in blocks[other].body
    }


def _may_load_global(statement: Statement) -> bool:
    other_spaces = {"shared", "shared::cta", "local", "param", "const"}
    return statement.opcode == "cp" or (
        statement.opcode == "ld" and other_spaces.isdisjoint(statement.modifiers)
    )


def _reachable_from(start: int, blocks: list[BasicBlock]) -> set[int]:
    reached = set()
    pending = [start]
    while pending:
        index = pending.pop()
        block = blocks[index]
        falls_through = not block.jump or block.jump.guard
        for successor in (block.target, index + 1 if falls_through else None):
            if successor is not None and successor < len(blocks) and successor not in reached:
                reached.add(successor)
                pending.append(successor)
    return reached
