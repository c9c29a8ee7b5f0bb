"""The narrow interface to a GPU. CuPy implements it, and so does the tests' PTX interpreter."""

import os
import threading
import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import TypeAlias

import numpy as np
from msgspec import Struct
from msgspec.structs import replace
from numpy.typing import NDArray

from qpack.format_spec.base.digests import Bytes
from qpack.format_spec.base.errors import DeviceError
from qpack.format_spec.base.sizes import format_size
from qpack.loaders.core.arrays import Arrays
from qpack.loaders.core.dtypes import ITEM_BYTES
from qpack.loaders.gpu.catalog import Kernel

# The size of a grid or of a thread block, as CUDA's `dim3`.
Dim3: TypeAlias = tuple[int, int, int]
# A scalar, or a struct as an array of one element.
KernelArgument: TypeAlias = np.generic | NDArray[np.void]
MATMUL_SWITCHES = ("ring", "staging", "several_passes", "raw_tensor_cores", "mixed_types")
SWITCHES = (
    *MATMUL_SWITCHES,
    "norm",
    "gate",
    "residual",
    "router",
    "lookahead",
)


class CompileError(DeviceError):
    """A kernel does not compile, or the driver cannot load its code."""


class NoKernelError(DeviceError):
    """No kernel can run one of the engine's operators, so NumPy must. The argument says why."""


class Allocation:
    """Device memory, which is freed by `release` or when this object is garbage-collected."""

    def __init__(self, address: int, free: Callable[[], object]) -> None:
        self.address = address
        self._free = weakref.finalize(self, _free_unless_forked, os.getpid(), free)
        self._free.atexit = False

    def release(self) -> None:
        self._free()


def _free_unless_forked(owner_pid: int, free: Callable[[], object]) -> None:
    if os.getpid() == owner_pid:
        free()


class Array2D(Struct, frozen=True):
    """A row-major array in device memory, whose rows are `stride` elements apart."""

    address: int
    dtype: str
    rows: int
    cols: int
    stride: int
    fits_float16: bool = True

    @staticmethod
    def dense(address: int, dtype: str, rows: int, cols: int) -> "Array2D":
        return Array2D(address, dtype, rows, cols, cols)

    @property
    def end(self) -> int:
        return self.address + ((self.rows - 1) * self.stride + self.cols) * ITEM_BYTES[self.dtype]

    def overlaps(self, other: "Array2D") -> bool:
        return (
            self.address < other.end if other.address <= self.address else other.address < self.end
        )

    def some_rows(self, rows: range) -> "Array2D":
        offset = rows.start * self.stride * ITEM_BYTES[self.dtype]
        return replace(self, address=self.address + offset, rows=len(rows))

    def some_cols(self, first: int, count: int) -> "Array2D":
        return replace(self, address=self.address + first * ITEM_BYTES[self.dtype], cols=count)


class Device(ABC):
    """One GPU. Streams are raw CUDA handles. Call every method inside `active()`.

    Nothing here synchronizes the whole GPU, which would stall other work and invalidate any CUDA
    graph capture.
    """

    label: str
    name: str
    arch: int
    multiprocessors: int
    l2_bytes: int
    # The most shared memory that a thread block can have.
    shared_bytes: int
    # Whether its memory is the host's own, as on a DGX Spark or a Jetson.
    shares_host_memory = False
    # The optimizations, from SWITCHES, that the benchmark has turned off to measure their effect.
    switched_off: frozenset[str] = frozenset()

    def __init__(self) -> None:
        # A call is several launches, which must not mix with another thread's, or with `close`.
        self.lock = threading.RLock()
        self._is_abandoned = False

    def abandon_after_fork(self) -> None:
        """Refuse all later work, in a child that lacks the pinned memory which kernels read."""
        self._is_abandoned = True
        # A thread that held the parent's lock does not exist here.
        self.lock = threading.RLock()

    def check_process(self) -> None:
        if self._is_abandoned:
            raise DeviceError(
                f"a forked process cannot use {self.name}, which its parent has opened; "
                "start it with multiprocessing's 'spawn' method, and load the model there"
            )

    @property
    @abstractmethod
    def versions(self) -> dict[str, str]:
        """What else can affect a kernel's results: the driver, the compiler and the GPU's UUID."""

    @property
    @abstractmethod
    def rated_bandwidth(self) -> float:
        """The peak memory bandwidth, in bytes per second."""

    @abstractmethod
    def enter(self) -> int | None:
        """Make this the current GPU. Returns what `leave` needs to restore the previous one."""

    @abstractmethod
    def leave(self, earlier: int | None, error: BaseException | None, used: int | None) -> None:
        """Undo `enter`, and re-raise `error` as DeviceError if it came from CUDA.

        `used` is the caller's stream, if work that reads weights was queued on it.
        """

    @contextmanager
    def active(self) -> Iterator[None]:
        self.check_process()
        earlier = self.enter()
        try:
            yield
        except BaseException as error:
            self.leave(earlier, error, None)
            raise
        self.leave(earlier, None, None)

    @abstractmethod
    def beside_captures(self) -> AbstractContextManager[None]:
        """Like `active`, for work on qpack's own streams while some thread may be capturing."""

    @abstractmethod
    def arrays(self, torch: bool) -> Arrays: ...

    @abstractmethod
    def try_allocate(self, nbytes: int) -> Allocation | None: ...

    @abstractmethod
    def free_bytes(self) -> int: ...

    @abstractmethod
    def pinned(self, nbytes: int) -> Bytes: ...

    @abstractmethod
    def map_host(self, memory: Bytes) -> Allocation:
        """Pin host memory so that kernels can use it, at an address that may not be the host's."""

    @abstractmethod
    def new_stream(self) -> AbstractContextManager[int]:
        """A context manager for a new stream, which waits for the stream's work on exit."""

    @abstractmethod
    def wait(self, stream: int) -> None: ...

    @abstractmethod
    def wait_for_uses(self) -> None:
        """Wait for the work of every call so far, except for the replays of graphs."""

    def note_reads(self, stream: int, weight_addresses: Sequence[int]) -> None:  # noqa: B027
        """Record that any graph which `stream` is capturing reads these weights."""

    def free_after_graphs(self, weights: Sequence[range], free: Callable[[], None]) -> None:
        """Call `free` once no graph can read the weights at these addresses, which may be later."""
        free()

    @abstractmethod
    def zero(self, stream: int, address: int, nbytes: int) -> None: ...

    @abstractmethod
    def upload(self, stream: int, address: int, data: Bytes) -> None:
        """Queue a copy to the device. Pinned `data` must not change until it has finished."""

    @abstractmethod
    def download(self, stream: int, address: int, nbytes: int) -> Bytes: ...

    @abstractmethod
    def download_later(self, stream: int, address: int, nbytes: int) -> Callable[[], Bytes]:
        """Queue a copy to the host. The returned function waits for it, and for nothing later."""

    @abstractmethod
    def capture(self, stream: int, queue_work: Callable[[], None]) -> Callable[[], None]:
        """Record the stream's work as a CUDA graph, and return the function that launches it."""

    @abstractmethod
    def copy(self, stream: int, target: int, source: int, nbytes: int) -> None: ...

    @abstractmethod
    def launch(
        self,
        stream: int,
        kernel: Kernel,
        grid: Dim3,
        block: Dim3,
        arguments: Sequence[KernelArgument],
        shared_bytes: int = 0,
    ) -> None: ...

    @abstractmethod
    def gemm(
        self, stream: int, x: Array2D, weights: Array2D, y: Array2D, add: bool, workspace: range
    ) -> None:
        """y = x @ weights.T, with fp32 accumulation. With `add`, the product is added to y."""

    def allocate(self, nbytes: int, purpose: str, also_needed: int = 0) -> Allocation:
        """Allocate memory, or raise a DeviceError that says how much `purpose` needs.

        `also_needed` is memory that the same purpose already holds, and will free on failure.
        """
        if allocation := self.try_allocate(nbytes):
            return allocation
        raise self.out_of_memory(nbytes, purpose, also_needed)

    def out_of_memory(self, nbytes: int, purpose: str, also_needed: int = 0) -> DeviceError:
        needed = nbytes + also_needed
        free = self.free_bytes() + also_needed
        return DeviceError(
            f"out of GPU memory on {self.name}: {purpose} needs {format_size(needed)} "
            f"({needed:,} bytes), and {format_size(free)} ({free:,} bytes) is free"
        )


class Stream(Struct, frozen=True):
    """A CUDA stream and the device that it belongs to."""

    device: Device
    handle: int

    def launch(self, kernel: Kernel, grid: Dim3, block: Dim3, *arguments: KernelArgument) -> None:
        self.device.launch(self.handle, kernel, grid, block, arguments)
