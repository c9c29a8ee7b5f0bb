"""A real GPU, through CuPy."""

import sys
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cache, cached_property, lru_cache, partial
from types import ModuleType
from typing import Any, cast

import cupy
import numpy as np
from cupy.cuda import driver, runtime

from qpack.format_spec.base.digests import Bytes
from qpack.format_spec.base.errors import DeviceError, option
from qpack.loaders.core.arrays import Arrays, TorchArrays
from qpack.loaders.cpu.free_memory import available_memory
from qpack.loaders.gpu.catalog import Kernel
from qpack.system import native
from .cublas import Cublas
from .cupy_arrays import CupyArrays
from .device import Allocation, Array2D, CompileError, Device, Dim3, KernelArgument
from .graphs import Graphs
from .libraries import relaxed_capture, require_compiler, require_driver

_OUT_OF_MEMORY = 2
# The driver's statuses for code that it cannot load: a bad image or PTX, or none for this GPU.
_UNLOADABLE = (200, 209, 218, 222)
_MEMORY_CLOCK_KHZ = 36
_PORTABLE_AND_MAPPED = 3
# A kernel must opt in to use more shared memory than this.
_DEFAULT_SHARED_BYTES = 48 << 10
_CUDA_ERRORS = (runtime.CUDARuntimeError, driver.CUDADriverError)


def open_device(index: int | None) -> Device:
    require_driver(driver.get_build_version() // 1000)
    try:
        count = runtime.getDeviceCount()
        index = _current_index() if index is None else index
    except runtime.CUDARuntimeError as error:
        raise DeviceError(
            f"CuPy found no CUDA GPU ({error}); install NVIDIA's driver, "
            f"or pass {option('device', 'cpu')}. "
            "`qpack doctor` says more"
        ) from error
    if index >= count:
        raise DeviceError(f"there is no cuda:{index}; this machine has {count} GPUs")
    return _device_at(index)


def _current_index() -> int:
    """The current GPU. torch is asked first, as it tells CUDA only once that GPU has been used."""
    torch = _torch_with_cuda()
    if torch and torch.cuda.is_initialized():
        return int(torch.cuda.current_device())
    return int(runtime.getDevice())


@cache
def _device_at(index: int) -> Device:
    require_compiler()
    return CupyDevice(index)


@dataclass(frozen=True)
class _Handle:
    stream: int

    def __cuda_stream__(self) -> tuple[int, int]:
        return 0, self.stream


@lru_cache(maxsize=256)
def cupy_stream(stream: int) -> Any:
    return cupy.cuda.Stream.from_external(_Handle(stream))


def _torch_with_cuda() -> ModuleType | None:
    """torch, if the program has imported it and it has CUDA; otherwise None.

    Memory is then allocated through torch, whose allocator would not otherwise know about it.
    """
    torch = sys.modules.get("torch")
    return torch if torch and torch.cuda.is_available() else None


class _Download:
    """A queued copy into pinned `data`, which must not go back to the pool before it has ended."""

    def __init__(self, device: Device, stream: int, data: Bytes) -> None:
        event = runtime.eventCreateWithFlags(runtime.eventDisableTiming)
        runtime.eventRecord(event, stream)
        self._finish = weakref.finalize(self, _finish_download, device, event, data)
        self._finish.atexit = False

    def wait(self) -> Bytes:
        return cast(Bytes, self._finish())


def _finish_download(device: Device, event: int, data: Bytes) -> Bytes:
    with device.beside_captures():
        runtime.eventSynchronize(event)
        runtime.eventDestroy(event)
    return data.copy()


class _Executable:
    """An instantiated graph. CUDA lets its queued launches finish when it is destroyed."""

    def __init__(self, handle: int, stream: int) -> None:
        self._handle = handle
        self._stream = stream
        weakref.finalize(self, runtime.graphExecDestroy, handle).atexit = False

    def launch(self) -> None:
        runtime.graphLaunch(self._handle, self._stream)


class CupyDevice(Device):
    def __init__(self, index: int) -> None:
        super().__init__()
        self._index = index
        self.label = f"cuda:{index}"
        self._properties = properties = runtime.getDeviceProperties(index)
        self.name = properties["name"].decode()
        self.arch = 10 * properties["major"] + properties["minor"]
        self.multiprocessors = properties["multiProcessorCount"]
        self.l2_bytes = properties["l2CacheSize"]
        self.shared_bytes = max(properties["sharedMemPerBlockOptin"], _DEFAULT_SHARED_BYTES)
        # Under WSL, the GPU's memory is Windows', and no part of what Linux has.
        self.shares_host_memory = bool(properties["integrated"]) and not native.is_wsl()
        self._functions: dict[str, cupy.RawKernel] = {}
        self._allowed: dict[str, int] = {}
        new_event = partial(runtime.eventCreateWithFlags, runtime.eventDisableTiming)
        self._last_uses: dict[int, int] = defaultdict(new_event)
        self._graphs = Graphs()

    @cached_property
    def versions(self) -> dict[str, str]:
        cuda = runtime.driverGetVersion()
        found = {"driver": f"for CUDA {cuda // 1000}.{cuda % 1000 // 10}"}
        if release := native.nvidia_driver_release():
            found["driver"] = f"{release}, {found['driver']}"
        nvrtc = "{}.{}".format(*cupy.cuda.nvrtc.getVersion())
        return found | {"NVRTC": nvrtc, "GPU": self._properties["uuid"][:16].hex()}

    @property
    def rated_bandwidth(self) -> float:
        hertz = 1000 * runtime.deviceGetAttribute(_MEMORY_CLOCK_KHZ, self._index)
        # Memory moves data on both edges of its clock.
        return float(2 * hertz * self._properties["memoryBusWidth"] / 8)

    def enter(self) -> int | None:
        try:
            if runtime.getDevice() == self._index:
                return None
            # Not cudaSetDevice: selecting the earlier GPU again would make a context on it.
            earlier = int(driver.ctxGetCurrent())
            driver.ctxSetCurrent(self._context)
        except _CUDA_ERRORS as error:
            raise DeviceError(f"CUDA failed on {self.name}: {error}") from error
        return earlier

    def leave(self, earlier: int | None, error: BaseException | None, used: int | None) -> None:
        try:
            # Record an event: by the time it is needed, the stream may be destroyed or capturing.
            if not (
                used is None or isinstance(error, _CUDA_ERRORS) or runtime.streamIsCapturing(used)
            ):
                runtime.eventRecord(self._last_uses[used], used)
        except _CUDA_ERRORS as later:
            error = later
        finally:
            if earlier is not None:
                driver.ctxSetCurrent(earlier)
        if isinstance(error, _CUDA_ERRORS):
            raise DeviceError(f"CUDA failed on {self.name}: {error}") from error

    @cached_property
    def _context(self) -> int:
        """This GPU's context, opened on another thread to leave the caller's current GPU alone."""

        def open_context() -> int:
            cupy.cuda.Device(self._index).use()
            # CuPy selects the GPU when it first reads this, so read it on this thread.
            assert cupy.cuda.Device().compute_capability
            return int(driver.ctxGetCurrent())

        with ThreadPoolExecutor(1) as other_thread:
            return other_thread.submit(open_context).result()

    @contextmanager
    def beside_captures(self) -> Iterator[None]:
        with self.active(), relaxed_capture():
            yield

    def arrays(self, torch: bool) -> Arrays:
        return TorchArrays(self.label) if torch else CupyArrays(self, self._index, self._graphs)

    def try_allocate(self, nbytes: int) -> Allocation | None:
        self._graphs.forget_destroyed()
        with self.beside_captures():
            if torch := _torch_with_cuda():
                return self._allocate_from_torch(torch, nbytes)
            # Not from CuPy's pool, which would keep the memory after the model is closed.
            for _ in range(2):
                try:
                    address = runtime.malloc(nbytes)
                except runtime.CUDARuntimeError as error:
                    if error.status != _OUT_OF_MEMORY:
                        raise
                    cupy.get_default_memory_pool().free_all_blocks()
                else:
                    return Allocation(address, partial(self._free, address))
        return None

    def _allocate_from_torch(self, torch: ModuleType, nbytes: int) -> Allocation | None:
        # torch reuses memory within a stream. No work is queued on ours, so none needs waiting for.
        stream = torch.cuda.ExternalStream(self._allocation_stream, self.label)
        try:
            with torch.cuda.device(self._index), torch.cuda.stream(stream):
                held = [torch.empty(nbytes, dtype=torch.uint8, device=self.label)]
        except torch.OutOfMemoryError:
            return None
        # With a stream-ordered allocator, the memory is ours only once the stream reaches this
        # point.
        self.wait(self._allocation_stream)
        return Allocation(held[0].data_ptr(), held.clear)

    @cached_property
    def _allocation_stream(self) -> int:
        return int(runtime.streamCreateWithFlags(runtime.streamNonBlocking))

    def _free(self, address: int) -> None:
        with self.beside_captures():
            runtime.free(address)

    def free_bytes(self) -> int:
        if self.shares_host_memory:
            # CUDA would count cached files as used, though they give way to an allocation.
            return available_memory()
        return int(runtime.memGetInfo()[0])

    def pinned(self, nbytes: int) -> Bytes:
        # From CuPy's pool, since freeing pinned memory waits for every GPU.
        return np.frombuffer(cupy.cuda.alloc_pinned_memory(nbytes), np.uint8, nbytes)

    def map_host(self, memory: Bytes) -> Allocation:
        with self.beside_captures():
            runtime.hostRegister(memory.ctypes.data, memory.size, _PORTABLE_AND_MAPPED)
            address = runtime.pointerGetAttributes(memory.ctypes.data).devicePointer
        return Allocation(address, partial(self._unmap, memory))

    def _unmap(self, memory: Bytes) -> None:
        with self.beside_captures():
            runtime.hostUnregister(memory.ctypes.data)

    @contextmanager
    def new_stream(self) -> Iterator[int]:
        stream = runtime.streamCreateWithFlags(runtime.streamNonBlocking)
        try:
            yield stream
        finally:
            self.wait(stream)
            runtime.streamDestroy(stream)

    def wait(self, stream: int) -> None:
        with relaxed_capture():
            runtime.streamSynchronize(stream)

    def wait_for_uses(self) -> None:
        with self.beside_captures():
            for event in list(self._last_uses.values()):
                runtime.eventSynchronize(event)

    def note_reads(self, stream: int, weight_addresses: Sequence[int]) -> None:
        if runtime.streamIsCapturing(stream):
            self._graphs.captured_on(stream).weight_addresses.update(weight_addresses)

    def free_after_graphs(self, weights: Sequence[range], free: Callable[[], None]) -> None:
        self._graphs.free_after_readers(weights, free)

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

    def download_later(self, stream: int, address: int, nbytes: int) -> Callable[[], Bytes]:
        data = self.pinned(nbytes)
        runtime.memcpyAsync(data.ctypes.data, address, nbytes, runtime.memcpyDeviceToHost, stream)
        return _Download(self, stream, data).wait

    def capture(self, stream: int, queue_work: Callable[[], None]) -> Callable[[], None]:
        # Relaxed, so that other threads, and this one's finalizers, may go on using the GPU.
        runtime.streamBeginCapture(stream, runtime.streamCaptureModeRelaxed)
        try:
            queue_work()
        except BaseException:
            with suppress(*_CUDA_ERRORS):
                runtime.graphDestroy(runtime.streamEndCapture(stream))
            raise
        graph = runtime.streamEndCapture(stream)
        try:
            return _Executable(runtime.graphInstantiate(graph), stream).launch
        finally:
            runtime.graphDestroy(graph)

    def copy(self, stream: int, target: int, source: int, nbytes: int) -> None:
        runtime.memcpyAsync(target, source, nbytes, runtime.memcpyDeviceToDevice, stream)

    def launch(
        self,
        stream: int,
        kernel: Kernel,
        grid: Dim3,
        block: Dim3,
        arguments: Sequence[KernelArgument],
        shared_bytes: int = 0,
    ) -> None:
        function = self._functions.get(kernel.name) or self._compile(kernel)
        # The default limit counts a kernel's static shared memory too, so it is not relied on.
        if shared_bytes > self._allowed.get(kernel.name, 0):
            function.max_dynamic_shared_size_bytes = self._allowed[kernel.name] = shared_bytes
        function(grid, block, tuple(arguments), shared_mem=shared_bytes, stream=cupy_stream(stream))

    def _compile(self, kernel: Kernel) -> cupy.RawKernel:
        function = cupy.RawKernel(kernel.source, kernel.name)
        try:
            with relaxed_capture():
                function.compile()
        except (cupy.cuda.compiler.CompileException, driver.CUDADriverError) as error:
            if isinstance(error, driver.CUDADriverError) and error.status not in _UNLOADABLE:
                raise
            cause = " ".join(str(error).split())[:300]
            raise CompileError(
                f"cannot compile {kernel.name} for sm_{self.arch}: {cause}"
            ) from error
        self._functions[kernel.name] = function
        self._allowed.pop(kernel.name, None)
        return function

    @cached_property
    def _cublas(self) -> Cublas:
        with relaxed_capture():
            return Cublas()

    def gemm(
        self, stream: int, x: Array2D, weights: Array2D, y: Array2D, add: bool, workspace: range
    ) -> None:
        self._cublas.gemm(stream, x, weights, y, add, workspace)
