"""How fast the CPU's threads read memory, which is the limit of decoding."""

import statistics

import numpy as np

from qpack.loaders.cpu.engine import CpuEngine
from qpack.system.memory import weight_memory
from .files import seconds_of

# More than any CPU's cache holds.
BUFFER_BYTES = 512 << 20
_RUNS = 5


class MemoryReader:
    """A large buffer, in the kind of pages that weights get, and the threads that read it."""

    def __init__(self, engine: CpuEngine, threads: int) -> None:
        self._driver = engine.driver
        self.threads = engine.driver.threads(threads)
        self.memory = np.frombuffer(weight_memory(BUFFER_BYTES), np.uint8)
        self.memory[:] = 1

    def read_seconds(self) -> float:
        return seconds_of(lambda: self._driver.read_memory(self.threads, self.memory))

    def bandwidth(self) -> float:
        """In bytes a second."""
        return self.memory.size / statistics.median(self.read_seconds() for _ in range(_RUNS))
