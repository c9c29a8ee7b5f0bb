"""The temporaries of the engine's operators, which all share the same memory."""

from qpack.loaders.core.dtypes import ITEM_BYTES
from qpack.loaders.gpu.runtime.device import Array2D, Stream
from qpack.loaders.gpu.runtime.memory import GpuMemory
from qpack.loaders.operators.memory import Block

_LARGE = -1


class Workspace:
    """Each operator's first temporary takes the same block, and so does its second, and so on.

    A block grows when it must, so nothing is allocated when a program runs again. `moves` counts
    the times that one has, which leaves a graph with stale addresses.
    """

    def __init__(self, memory: GpuMemory) -> None:
        self._memory = memory
        self.stream: Stream = memory.stream
        self.moves = 0
        self._blocks: dict[int, Block] = {}
        self._taken = 0

    def begin_operator(self) -> None:
        self._taken = 0

    def scratch(self, nbytes: int) -> int:
        return self._address(_LARGE, nbytes)

    def small_scratch(self, nbytes: int) -> int:
        self._taken += 1
        return self._address(self._taken, nbytes)

    def temporary(self, rows: int, cols: int, dtype: str) -> Array2D:
        return Array2D.dense(self.small_scratch(rows * cols * ITEM_BYTES[dtype]), dtype, rows, cols)

    def _address(self, index: int, nbytes: int) -> int:
        if index in self._blocks and self._blocks[index].nbytes < nbytes:
            self.moves += 1
            del self._blocks[index]
        if index not in self._blocks:
            self._blocks[index] = self._memory.empty_block(nbytes, "a step's scratch memory")
        return self._blocks[index].address
