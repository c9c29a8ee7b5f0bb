"""Decode basic blocks, once, into closures that are ready to run."""

from dataclasses import dataclass

import numpy as np

from . import flow
from .batch import Batch
from .datatypes import WARP_SIZE
from .decoder import Context, Decoder, Reader, Step
from .errors import Fault, UndefinedRegister
from .instructions import decode

# NVRTC moves, and computes with, undefined values that it will never use. So they are an error
# only where they have an effect.
_WITH_EFFECTS = ("ld", "st", "atom", "red", "bar", "barrier", "cp", "ldmatrix")


@dataclass(frozen=True)
class DecodedBlock:
    source: flow.BasicBlock
    steps: list[tuple[Step, Decoder]]
    condition: Reader | None
    starts_with_barrier: bool
    has_warp_operation: bool

    def run(self, batch: Batch) -> None:
        for step, decoder in self.steps:
            try:
                step(batch)
            except Fault as fault:
                if not isinstance(fault, UndefinedRegister) or decoder.opcode in _WITH_EFFECTS:
                    raise Fault(f"{fault}, in `{decoder.statement.text}`") from None
                decoder.undefine_outputs(batch)

    def jumping_threads(self, batch: Batch) -> np.ndarray:
        try:
            return batch.mask & self.condition(batch.registers)
        except UndefinedRegister as fault:
            raise Fault(f"{fault}, in `{self.source.jump.text}`") from None

    def describe_wait(self) -> str:
        waits = flow.is_block_barrier if self.starts_with_barrier else flow.is_warp_operation
        return next(filter(waits, self.source.body)).text


def decode_blocks(blocks: list[flow.BasicBlock], addresses: dict[str, int]) -> list[DecodedBlock]:
    lasting = flow.find_lasting_registers(blocks)
    flushed = flow.find_flushed_registers([each for block in blocks for each in block.body])
    return [
        _decode_block(
            block, Context(addresses, flushed, flow.assign_temporary_slots(block, lasting))
        )
        for block in blocks
    ]


def _decode_block(block: flow.BasicBlock, context: Context) -> DecodedBlock:
    decoders = [Decoder(statement, context) for statement in block.body]
    condition = None
    if block.jump and block.jump.guard:
        condition = Decoder(block.jump, context).reader(block.jump.guard, "pred")
    return DecodedBlock(
        source=block,
        steps=[(_guard(decode(decoder), decoder), decoder) for decoder in decoders],
        condition=condition,
        starts_with_barrier=any(map(flow.is_block_barrier, block.body)),
        has_warp_operation=any(map(flow.is_warp_operation, block.body)),
    )


def _guard(step: Step, decoder: Decoder) -> Step:
    """Narrow the active threads to those that pass the statement's `@p`."""
    statement = decoder.statement
    if not statement.guard:
        return step
    decoder.require(not flow.is_block_barrier(statement))
    read_guard = decoder.reader(statement.guard, "pred")
    needs_whole_warps = flow.is_warp_operation(statement)

    def guarded(batch):
        arrived = batch.mask
        passing = arrived & read_guard(batch.registers)
        if not np.count_nonzero(passing):
            return
        if needs_whole_warps:
            taking_part = passing.reshape(-1, WARP_SIZE).any(axis=1).repeat(WARP_SIZE)
            if (arrived & taking_part & ~passing).any():
                raise Fault("divergent warp operation")
        batch.activate(passing)
        try:
            step(batch)
        except UndefinedRegister:
            if decoder.opcode in _WITH_EFFECTS:
                raise
            decoder.undefine_outputs(batch)
        batch.activate(arrived)

    return guarded
