"""Move the threads of a batch through the program."""

import numpy as np

from .batch import Batch
from .datatypes import WARP_SIZE
from .errors import Fault
from .program import DecodedBlock


class Scheduler:
    """Always runs the earliest block that can run, which lets diverged threads meet again."""

    def __init__(self, program: list[DecodedBlock], batch: Batch):
        self._program, self._batch = program, batch
        self._waiting: dict[int, np.ndarray] = {}  # For each block, a mask of threads.
        self._send(batch.live, 0)

    def run(self, max_instructions: int) -> None:
        executed = 0
        while self._waiting:
            index, mask = self._take_runnable()
            block = self._program[index]
            executed += len(block.steps) + 1
            if executed > max_instructions:
                raise Fault(f"runaway loop: still running after {max_instructions} instructions")
            self._batch.activate(mask)
            block.run(self._batch)

            if block.condition:
                jumping = block.jumping_threads(self._batch)
                self._send(jumping, block.source.target)
                self._send(mask ^ jumping, index + 1)
            else:
                self._send(mask, block.source.target if block.source.jump else index + 1)

    def _send(self, mask: np.ndarray, index: int | None) -> None:
        if not np.count_nonzero(mask):
            return
        if index is None or index == len(self._program):
            self._batch.retire(mask)
        elif index in self._waiting:
            self._waiting[index] = self._waiting[index] | mask
        else:
            self._waiting[index] = mask

    def _take_runnable(self) -> tuple[int, np.ndarray]:
        for index in sorted(self._waiting):
            ready = self._ready_threads(self._program[index], self._waiting[index])
            if np.count_nonzero(ready):
                self._send(self._waiting.pop(index) ^ ready, index)
                return index, ready
        waits = [self._program[index].describe_wait() for index in sorted(self._waiting)]
        raise Fault(f"divergent barrier or warp operation: threads wait for ever at {waits}")

    def _ready_threads(self, block: DecodedBlock, arrived: np.ndarray) -> np.ndarray:
        """Those whose whole block or warp is here, if need be. Exited threads are not awaited."""
        if not (block.starts_with_barrier or block.has_warp_operation):
            return arrived
        absent = self._batch.live ^ arrived
        if not np.count_nonzero(absent):
            return arrived
        group = self._batch.block_size if block.starts_with_barrier else WARP_SIZE
        return arrived & ~absent.reshape(-1, group).any(axis=1).repeat(group)
