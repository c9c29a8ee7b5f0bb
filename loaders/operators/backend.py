"""`OperatorBackend`: what the engine needs of a processor."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from .base import Operator, Program
from .memory import Memory


class OperatorBackend(ABC):
    memory: Memory
    # The dtype of activations.
    dtype = "float32"
    # Whether some program has been replayed as a CUDA graph.
    has_graph = False

    @property
    def looks_ahead(self) -> bool:
        """Whether `Program.run` only queues work, so that it pays to queue the next step early."""
        return False

    @abstractmethod
    def prepare(
        self, operators: Sequence[Operator], tokens: int, inputs: Sequence[NDArray[np.generic]] = ()
    ) -> Program:
        """`tokens` is the size of their batch.

        An array that is not from `memory` must not change, unless it is one of the `inputs`. Those
        own their numbers, and the host fills them anew before each run.
        """

    def close(self) -> None:  # noqa: B027
        """Free the memory, once the queued work is done."""
