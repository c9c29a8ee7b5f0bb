"""Where a backend keeps activations and caches: in the host's memory, or in a GPU's."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from .base import aligned_zeros


def buffer_dtype(name: str) -> np.dtype[Any]:
    """NumPy has no bfloat16, so such a buffer is an array of its bits."""
    return np.dtype(np.uint16 if name == "bfloat16" else name)


class Block(ABC):
    """Bytes that kernels reach at `address`, such as a page of the KV cache."""

    address: int
    nbytes: int

    @abstractmethod
    def read(self, offset: int, nbytes: int) -> NDArray[np.uint8]:
        """Some of its bytes, which may be a copy. Changes to them count once they are written."""

    @abstractmethod
    def write(self, data: NDArray[np.generic], offset: int = 0) -> None:
        """Copy a contiguous array's bytes into it."""

    @abstractmethod
    def copy_from(self, source: "Block") -> None: ...

    @abstractmethod
    def clear(self) -> None: ...


class Memory(ABC):
    """`purpose` is a noun, such as "the KV cache", for the error if there is no room."""

    @abstractmethod
    def block(self, nbytes: int, purpose: str) -> Block:
        """It holds zeros."""

    @abstractmethod
    def array(self, shape: Sequence[int], dtype: DTypeLike, purpose: str) -> NDArray[Any]:
        """A buffer for operators. On any backend, NumPy's indexing gives views of it.

        Its numbers may be elsewhere, so they are reached only through `read` and `write`.
        """

    @abstractmethod
    def write(self, buffer: NDArray[np.generic], values: NDArray[np.generic]) -> None:
        """Fill a contiguous buffer, before the programs that run later."""

    @abstractmethod
    def read(self, buffer: NDArray[np.generic]) -> NDArray[Any]:
        """What the programs so far leave in a contiguous buffer. It lasts until the next runs."""

    def read_later(self, buffer: NDArray[np.generic]) -> Callable[[], NDArray[Any]]:
        """Like `read`, but only the returned function waits, and programs may run before it."""
        return self.read(buffer).copy().view


class HostBlock(Block):
    def __init__(self, nbytes: int) -> None:
        self.bytes = aligned_zeros([nbytes], np.uint8)
        self.address = self.bytes.ctypes.data
        self.nbytes = nbytes

    def read(self, offset: int, nbytes: int) -> NDArray[np.uint8]:
        return self.bytes[offset : offset + nbytes]

    def write(self, data: NDArray[np.generic], offset: int = 0) -> None:
        self.bytes[offset : offset + data.nbytes] = data.reshape(-1).view(np.uint8)

    def copy_from(self, source: Block) -> None:
        self.write(source.read(0, source.nbytes))

    def clear(self) -> None:
        self.bytes[...] = 0


class HostMemory(Memory):
    def block(self, nbytes: int, purpose: str) -> Block:
        return HostBlock(nbytes)

    def array(self, shape: Sequence[int], dtype: DTypeLike, purpose: str) -> NDArray[Any]:
        return aligned_zeros(shape, dtype)

    def write(self, buffer: NDArray[np.generic], values: NDArray[np.generic]) -> None:
        buffer[...] = values

    def read(self, buffer: NDArray[np.generic]) -> NDArray[Any]:
        return buffer
