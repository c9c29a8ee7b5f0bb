"""A real GPU, through CuPy."""

import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache, cached_property
from typing import Any

import cupy
import numpy as np
from cupy.cuda import runtime
from numpy.typing import NDArray

from ...format_spec.digests import Bytes
from ...format_spec.errors import DeviceError
from ..arrays import Array, Arrays, TorchArrays, numpy_dtype
from .catalog import Kernel
from .cublas import Cublas
from .device import Allocation, Device, Shape, Table

_OUT_OF_MEMORY = 2
_CUDA_ERRORS = (runtime.CUDARuntimeError, cupy.cuda.driver.CUDADriverError)


def open_device(index: int | None) -> Device:
    try:
        count = runtime.getDeviceCount()
        index = runtime.getDevice() if index is None else index
    except runtime.CUDARuntimeError as error:
        raise DeviceError(
            f"CuPy found no CUDA GPU ({error}); install NVIDIA's driver, and the qpack extra that "
            "matches it (cuda12 or cuda13), or pass device='cpu'"
        ) from error
    if index >= count:
        raise DeviceError(f"there is no cuda:{index}; this machine has {count} GPUs")
    return _device_at(index)


@cache
def _device_at(index: int) -> Device:
    return CupyDevice(index)


@cache
def _raw_kernel(kernel: Kernel) -> Any:
    return cupy.RawKernel(kernel.source, kernel.name)


@dataclass(frozen=True)
class _Handle:
    stream: int

    def __cuda_stream__(self) -> tuple[int, int]:
        return 0, self.stream


@cache
def cupy_stream(stream: int) -> Any:
    return cupy.cuda.Stream.from_external(_Handle(stream))


def _torch_with_cuda() -> Any:
    """torch, if the program uses it: its allocator would not see memory taken behind its back."""
    torch = sys.modules.get("torch")
    return torch if torch and torch.cuda.is_available() else None


class CupyDevice(Device):
    def __init__(self, index: int) -> None:
        self._index, self.label = index, f"cuda:{index}"
        properties = runtime.getDeviceProperties(index)
        self.name = properties["name"].decode()
        self.arch = 10 * properties["major"] + properties["minor"]
        self.multiprocessors = properties["multiProcessorCount"]
        self.l2_bytes = properties["l2CacheSize"]

    @contextmanager
    def active(self) -> Iterator[None]:
        try:
            with cupy.cuda.Device(self._index):
                yield
        except _CUDA_ERRORS as error:
            raise DeviceError(f"CUDA failed on {self.name}: {error}") from error

    def arrays(self, torch: bool) -> Arrays:
        return TorchArrays(self.label) if torch else CupyArrays(self._index)

    def try_allocate(self, nbytes: int) -> Allocation | None:
        if torch := _torch_with_cuda():
            try:
                tensor = torch.empty(nbytes, dtype=torch.uint8, device=self.label)
            except torch.OutOfMemoryError:
                return None
            return Allocation(tensor.data_ptr(), tensor)
        # Not from CuPy's pool, which would keep the memory after the model is closed.
        for _ in range(2):
            try:
                memory = cupy.cuda.Memory(nbytes)
            except runtime.CUDARuntimeError as error:
                if error.status != _OUT_OF_MEMORY:
                    raise
                cupy.get_default_memory_pool().free_all_blocks()
            else:
                return Allocation(memory.ptr, memory)
        return None

    def free_bytes(self) -> int:
        return int(runtime.memGetInfo()[0])

    def pinned(self, nbytes: int) -> Bytes:
        memory = cupy.cuda.PinnedMemoryPointer(cupy.cuda.PinnedMemory(nbytes), 0)
        return np.frombuffer(memory, np.uint8, nbytes)

    @contextmanager
    def new_stream(self) -> Iterator[int]:
        stream = cupy.cuda.Stream(non_blocking=True)
        try:
            yield stream.ptr
        finally:
            stream.synchronize()

    def wait(self, stream: int | None = None) -> None:
        if stream is None:
            runtime.deviceSynchronize()
        else:
            runtime.streamSynchronize(stream)

    def zero(self, stream: int, address: int, nbytes: int) -> None:
        runtime.memsetAsync(address, 0, nbytes, stream)

    def upload(self, stream: int, address: int, data: Bytes) -> None:
        runtime.memcpyAsync(
            address, data.ctypes.data, data.size, runtime.memcpyHostToDevice, stream
        )

    def download(self, stream: int, address: int, nbytes: int) -> Bytes:
        data = np.empty(nbytes, np.uint8)
        runtime.memcpyAsync(data.ctypes.data, address, nbytes, runtime.memcpyDeviceToHost, stream)
        self.wait(stream)
        return data

    def copy(self, stream: int, target: int, source: int, nbytes: int) -> None:
        runtime.memcpyAsync(target, source, nbytes, runtime.memcpyDeviceToDevice, stream)

    def launch(
        self, stream: int, kernel: Kernel, grid: Shape, block: Shape, arguments: Sequence[Any]
    ) -> None:
        try:
            _raw_kernel(kernel)(grid, block, tuple(arguments), stream=cupy_stream(stream))
        except cupy.cuda.compiler.CompileException as error:
            advice = "; CUDA 13 has dropped sm_70, so use the cuda12 extra" * (self.arch < 75)
            raise DeviceError(
                f"cannot compile {kernel.name} for sm_{self.arch}: {error}{advice}"
            ) from error

    @cached_property
    def _cublas(self) -> Cublas:
        return Cublas()

    def gemm(
        self, stream: int, x: Table, weights: Table, y: Table, add: bool, workspace: range
    ) -> None:
        self._cublas.gemm(stream, x, weights, y, add, workspace)


class CupyArrays(Arrays):
    """CuPy's pool would hand a captured graph's temporaries to others, so they are kept here."""

    def __init__(self, index: int) -> None:
        self._index = index
        self.description = f"a CuPy array or a torch tensor on cuda:{index}"
        self._captured: list[Array] = []
        self._captured_scratch: dict[int, Array] = {}

    def holds(self, value: object) -> bool:
        return isinstance(value, cupy.ndarray) and value.device.id == self._index

    def empty(self, shape: tuple[int, ...], dtype: str) -> Array:
        with cupy.cuda.Device(self._index):
            return cupy.empty(shape, numpy_dtype(dtype))

    def from_numpy(self, array: NDArray[Any], dtype: str) -> Array:
        with cupy.cuda.Device(self._index):
            return cupy.asarray(array.astype(numpy_dtype(dtype), copy=False), blocking=True)

    def to_float32(self, array: Array) -> NDArray[np.float32]:
        return np.asarray(array.get(), np.float32)

    def assign(self, target: Array, source: Array) -> None:
        with cupy.cuda.Device(self._index):
            target[...] = source

    def address(self, array: Array) -> int:
        return int(array.data.ptr)

    def is_contiguous(self, array: Array) -> bool:
        return bool(array.flags.c_contiguous)

    def stream(self) -> int:
        return int(cupy.cuda.get_current_stream(self._index).ptr)

    def temporary(self, shape: tuple[int, ...], dtype: str) -> Array:
        array = self.empty(shape, dtype)
        if runtime.streamIsCapturing(self.stream()):
            self._captured.append(array)
        return array

    def scratch(self, nbytes: int) -> Array:
        stream = self.stream()
        if not runtime.streamIsCapturing(stream):
            return self.empty((nbytes,), "uint8")
        if stream not in self._captured_scratch or self._captured_scratch[stream].size < nbytes:
            self._captured_scratch[stream] = self.temporary((nbytes,), "uint8")
        return self._captured_scratch[stream]
