"""What all operators share: their buffers, and how a backend runs a list of them."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, Protocol, TypeAlias

import numpy as np
from numpy.typing import DTypeLike, NDArray

# Activations, shaped [token, size] or [token, head, size]. An operator takes any strides between
# tokens and heads, unless it says that a buffer is contiguous. On a GPU they may have 16 bits.
Floats: TypeAlias = NDArray[np.float32]
Ids: TypeAlias = NDArray[np.int64]

CACHE_LINE = 64


class Operator(ABC):
    """One call of an operator: a frozen record of its buffers and settings.

    Making one computes nothing. It runs each time that its program does, on whatever its buffers
    then hold.
    """

    @abstractmethod
    def run_in_numpy(self) -> None:
        """What the operator means: the reference for the kernels, and the last fallback."""


class FusedOperator(Operator):
    """Operators that a backend may run in one launch. One that cannot runs the `parts`."""

    @abstractmethod
    def parts(self) -> list[Operator]: ...

    def run_in_numpy(self) -> None:
        for part in self.parts():
            part.run_in_numpy()


def unfused(operators: Iterable[Operator]) -> Iterator[Operator]:
    for operator in operators:
        yield from operator.parts() if isinstance(operator, FusedOperator) else [operator]


class Program(Protocol):
    """Operators that a backend has prepared, to run any number of times."""

    def run(self) -> None: ...


class NumpyProgram:
    def __init__(self, operators: Sequence[Operator]) -> None:
        self._operators = operators

    def run(self) -> None:
        # As in the kernels, a NaN or an overflow passes on to the logits, which are checked.
        with np.errstate(all="ignore"):
            for operator in self._operators:
                operator.run_in_numpy()


def aligned_zeros(shape: Sequence[int], dtype: DTypeLike = np.float32) -> NDArray[Any]:
    """An array that starts at a cache line. A large one takes memory only as it is written."""
    nbytes = math.prod(shape) * np.dtype(dtype).itemsize
    memory = np.zeros(nbytes + CACHE_LINE, np.uint8)
    start = -memory.ctypes.data % CACHE_LINE
    return memory[start : start + nbytes].view(dtype).reshape(shape)
