"""The engine's memory on a GPU: its activations, its caches, and copies of small tensors."""

import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from qpack.format_spec.base.digests import Bytes
from qpack.format_spec.base.errors import DeviceError, QpackError
from qpack.loaders.operators.memory import Block, Memory
from qpack.loaders.operators.number_formats import decoded, encoded
from .device import Allocation, Array2D, Device, Stream


class NoRoomError(DeviceError, MemoryError):
    """Also a MemoryError, so that a caller gives the same advice on either processor."""


def dtype_of(buffer: NDArray[np.generic]) -> str:
    return "bfloat16" if buffer.dtype == np.uint16 else buffer.dtype.name


class _Pool:
    """One stream and the allocations that its work uses.

    A dropped block's allocation is only put aside, since queued work may still use it. The next
    block of its size takes it, which the stream's order makes safe. Any other size frees them all.
    """

    def __init__(self, device: Device) -> None:
        self._opened = ExitStack()
        with device.beside_captures():
            self.stream = Stream(device, self._opened.enter_context(device.new_stream()))
        self.is_closed = False
        self.spare: list[tuple[int, Allocation]] = []
        self._allocations: set[Allocation] = set()

    def allocate(self, nbytes: int, purpose: str) -> Allocation:
        for index, (size, _) in enumerate(self.spare):
            if size == nbytes:
                return self.spare.pop(index)[1]
        while self.spare:
            _, allocation = self.spare.pop()
            self.stream.device.wait(self.stream.handle)
            self._allocations.discard(allocation)
            allocation.release()
        new = self.stream.device.try_allocate(nbytes)
        if new is None:
            raise NoRoomError(*self.stream.device.out_of_memory(nbytes, purpose).args)
        self._allocations.add(new)
        return new

    def close(self) -> None:
        with self.stream.device.beside_captures():
            self.is_closed = True
            self._opened.close()
            while self._allocations:
                self._allocations.pop().release()


class GpuBlock(Block):
    def __init__(self, memory: "GpuMemory", address: int, nbytes: int) -> None:
        self._memory = memory
        self.address = address
        self.nbytes = nbytes

    def read(self, offset: int, nbytes: int) -> NDArray[np.uint8]:
        return self._memory.download(self.address + offset, nbytes)

    def write(self, data: NDArray[np.generic], offset: int = 0) -> None:
        self._memory.upload(self.address + offset, data)

    def copy_from(self, source: Block) -> None:
        with self._memory.using() as stream:
            if self.nbytes:
                stream.device.copy(stream.handle, self.address, source.address, self.nbytes)

    def clear(self) -> None:
        with self._memory.using() as stream:
            if self.nbytes:
                stream.device.zero(stream.handle, self.address, self.nbytes)


class GpuMemory(Memory):
    """Operators name their buffers by NumPy arrays, and this gives each a place on the GPU.

    One from `array` only stands for its place: its own pages are never touched, and so take no
    memory. Any other is copied to the GPU when it is first needed. A place lasts as long as its
    array. All work goes through one stream.
    """

    def __init__(self, device: Device) -> None:
        self._pool = _Pool(device)
        self.stream = self._pool.stream
        # By the id of the array that owns the numbers: the block that it lies in, and its address.
        self._places: dict[int, tuple[Block, int]] = {}
        # A finalizer may run in any thread, so it must not wait for the device's lock.
        self._free = weakref.finalize(self, self._pool.close)
        self._free.atexit = False

    def close(self) -> None:
        """Free everything, once the queued work is done. Later calls raise."""
        with self.stream.device.lock:
            self._free()

    @contextmanager
    def using(self) -> Iterator[Stream]:
        """Lock and select the GPU, to queue work."""
        stream = self.stream
        with stream.device.lock, stream.device.beside_captures():
            if self._pool.is_closed:
                raise QpackError("the model is closed")
            yield stream

    def block(self, nbytes: int, purpose: str) -> Block:
        block = self.empty_block(nbytes, purpose)
        block.clear()
        return block

    def empty_block(self, nbytes: int, purpose: str) -> Block:
        if not nbytes:
            return GpuBlock(self, 0, 0)
        with self.using():
            allocation = self._pool.allocate(nbytes, purpose)
        block = GpuBlock(self, allocation.address, nbytes)
        weakref.finalize(block, self._pool.spare.append, (nbytes, allocation)).atexit = False
        return block

    def array(self, shape: Sequence[int], dtype: DTypeLike, purpose: str) -> NDArray[Any]:
        array = np.zeros(shape, dtype)
        array.flags.writeable = False
        self.place(array, self.block(array.nbytes, purpose))
        return array

    def is_only_on_gpu(self, buffer: NDArray[np.generic]) -> bool:
        """Whether it is a view of one from `array`. The host has the numbers of any other."""
        return not buffer.flags.writeable and id(_owner_of(buffer)) in self._places

    def place(self, array: NDArray[np.generic], block: Block, offset: int = 0) -> None:
        """From now on this array, which owns its numbers, and its views mean bytes of the block."""
        self._places[id(array)] = block, block.address + offset
        weakref.finalize(array, _forget, weakref.ref(self), id(array)).atexit = False

    def address(self, buffer: NDArray[np.generic] | None) -> int:
        if buffer is None:
            return 0
        owner = _owner_of(buffer)
        if id(owner) not in self._places:
            block = self.empty_block(owner.nbytes, "a small tensor")
            block.write(owner.ravel("K"))
            self.place(owner, block)
        return self._places[id(owner)][1] + buffer.ctypes.data - owner.ctypes.data

    def table(self, buffer: NDArray[np.generic]) -> Array2D:
        """A contiguous buffer, with a row for each run of its last axis."""
        assert buffer.flags.c_contiguous
        cols = buffer.shape[-1]
        return Array2D.dense(self.address(buffer), dtype_of(buffer), buffer.size // cols, cols)

    def optional_table(self, buffer: NDArray[np.generic] | None) -> Array2D | None:
        return None if buffer is None else self.table(buffer)

    def upload(self, address: int, data: NDArray[np.generic]) -> None:
        """`data` is not pinned, so CUDA has taken its bytes when this returns."""
        with self.using() as stream:
            stream.device.upload(stream.handle, address, data.reshape(-1).view(np.uint8))

    def download(self, address: int, nbytes: int) -> Bytes:
        with self.using() as stream:
            return stream.device.download(stream.handle, address, nbytes)

    def write(self, buffer: NDArray[np.generic], values: NDArray[np.generic]) -> None:
        self.upload(self.address(buffer), encoded(values, dtype_of(buffer)))

    def read(self, buffer: NDArray[np.generic]) -> NDArray[Any]:
        return _numbers(self.download(self.address(buffer), buffer.nbytes), buffer)

    def read_later(self, buffer: NDArray[np.generic]) -> Callable[[], NDArray[Any]]:
        with self.using() as stream:
            wait = stream.device.download_later(stream.handle, self.address(buffer), buffer.nbytes)
        return lambda: _numbers(wait(), buffer)


def _owner_of(buffer: NDArray[np.generic]) -> NDArray[Any]:
    while isinstance(buffer.base, np.ndarray):
        buffer = buffer.base
    return buffer


def _numbers(data: Bytes, buffer: NDArray[np.generic]) -> NDArray[Any]:
    return decoded(data, dtype_of(buffer)).reshape(buffer.shape)


def _forget(reference: "weakref.ref[GpuMemory]", key: int) -> None:
    if memory := reference():
        del memory._places[key]
