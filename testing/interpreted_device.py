"""The loader's Device, on the PTX interpreter. NumPy arrays and CPU tensors stand in for the GPU's.

Work is only done when something waits for it, so a buffer that is refilled too early, or read too
soon, gives a wrong result here too. The caller's own stream, 0, works at once.
"""

import contextlib
import ctypes
import functools
import itertools
import weakref
from collections import defaultdict
from dataclasses import dataclass

import ml_dtypes  # noqa: F401  (names bfloat16 to NumPy)
import numpy as np

from qpack.loaders.core.arrays import NumpyArrays, TorchArrays
from qpack.loaders.gpu.runtime.device import Allocation, CompileError, Device
from testing import ptx
from testing.ptx import nvrtc

SHARED_KIB = {70: 96, 75: 64, 80: 163, 90: 227, 100: 227}


@functools.cache
def _interpreted(kernel, arch):
    if arch < kernel.oldest_arch:
        raise ptx.Fault(f"{kernel.name} does not run on sm_{arch}")
    try:
        return ptx.Kernel(nvrtc.compile_ptx(kernel.source, arch), kernel.name)
    except nvrtc.CompileError as error:
        raise CompileError(f"cannot compile {kernel.name}: {error}") from None


@dataclass
class Launch:
    name: str
    grid: tuple
    block: tuple
    stream: int
    traffic: ptx.Traffic | None


class _Mapped:
    """Admits an array to the interpreter's memory when the loader takes its address."""

    def __init__(self, device, *args):
        super().__init__(*args)
        self._gpu = device
        self._live = []

    def empty(self, shape, dtype):
        array = super().empty(shape, dtype)
        # A kernel that skips an item must not inherit the right answer from a freed array.
        if self._gpu.poisons_new_arrays:
            array[...] = float("nan") if "float" in dtype else 0x5A
        return array

    def address(self, array):
        address = super().address(array)
        if address:
            span = range(address, address + array.nbytes)
            self._live = [(ref, other) for ref, other in self._live if ref() is not None]
            self._live.append((weakref.ref(array), span))
            # A view must not push out the larger array that the same call has just admitted.
            around = (s for _, s in self._live if s.start <= span.start and span.stop <= s.stop)
            span = max(around, key=len)
            self._gpu.memory.map(span.start, len(span))
        return address


class _Numpy(_Mapped, NumpyArrays):
    pass


class _Torch(_Mapped, TorchArrays):
    def view(self, address, nbytes, owner):
        memory = (ctypes.c_uint8 * nbytes).from_address(address)
        memory.owner = owner
        return self._torch.from_numpy(np.frombuffer(memory, np.uint8))


class InterpretedDevice(Device):
    label = "cpu"
    l2_bytes = 1 << 14
    rated_bandwidth = 1e10
    versions = {"driver": "none", "NVRTC": "12"}  # noqa: RUF012

    def __init__(self, arch=90, multiprocessors=1, capacity=1 << 40):
        super().__init__()
        self.name = f"the PTX interpreter as sm_{arch}"
        self.arch = arch
        self.multiprocessors = multiprocessors
        self.capacity = capacity
        self.memory = ptx.Memory()
        self.shared_bytes = SHARED_KIB.get(arch, 99) << 10
        self.launches = []
        self.gemms = 0
        self.replays = 0
        self._capturing = None
        self._used_streams = {0}
        self.used = self.peak = self.pinned_bytes = self.uploaded = self.mapped = 0
        self.count_traffic = False
        self.poisons_new_arrays = True
        self.truncate_mma_bits = None
        self.runs_backward = False
        self._pending = defaultdict(list)
        self._streams = itertools.count(1)
        self._pinned = []

    def enter(self):
        return None

    def leave(self, earlier, error, used):
        self._used_streams.add(used or 0)

    def beside_captures(self):
        return self.active()

    @contextlib.contextmanager
    def uncounted(self):
        """For work that should show in none of the device's figures."""
        names = ("capacity", "peak", "uploaded", "gemms", "launches")
        kept = {name: getattr(self, name) for name in names}
        self.capacity = 1 << 40
        self.launches = []
        try:
            yield
        finally:
            vars(self).update(kept)

    def arrays(self, torch):
        return _Torch(self, "cpu") if torch else _Numpy(self)

    def try_allocate(self, nbytes):
        if nbytes > self.free_bytes():
            return None
        address = self.memory.allocate(nbytes)
        self.used += nbytes
        self.peak = max(self.peak, self.used)
        return Allocation(address, functools.partial(self._free, address, nbytes))

    def _free(self, address, nbytes):
        self.memory.release(address)
        self.used -= nbytes

    def free_bytes(self):
        return self.capacity - self.used

    def pinned(self, nbytes):
        buffer = np.empty(nbytes, np.uint8)
        self._pinned = [ref for ref in self._pinned if ref() is not None] + [weakref.ref(buffer)]
        self.pinned_bytes = max(self.pinned_bytes, nbytes * len(self._pinned))
        return buffer

    def map_host(self, memory):
        self.mapped += memory.size
        address = self.memory.map_host(memory)
        return Allocation(address, functools.partial(self._unmap, address, memory.size))

    def _unmap(self, address, nbytes):
        self.memory.release(address)
        self.mapped -= nbytes

    @contextlib.contextmanager
    def new_stream(self):
        stream = next(self._streams)
        try:
            yield stream
        finally:
            self.wait(stream)

    def wait(self, stream):
        assert stream != self._capturing
        for work in self._pending.pop(stream, []):
            work()

    def wait_for_uses(self):
        for stream in self._used_streams - {self._capturing}:
            self.wait(stream)

    def _queue(self, stream, work, *args, **options):
        self._pending[stream].append(functools.partial(work, *args, **options))
        if stream == 0:
            self.wait(0)

    def zero(self, stream, address, nbytes):
        self._queue(stream, self.memory.write, address, np.zeros(nbytes, np.uint8))

    def upload(self, stream, address, data):
        assert data.flags.c_contiguous and stream != self._capturing
        self.uploaded += data.size
        is_pinned = any(
            ref() is (data if data.base is None else data.base)
            for ref in self._pinned
            if ref() is not None
        )
        self._queue(stream, self.memory.write, address, data if is_pinned else data.copy())

    def download(self, stream, address, nbytes):
        self.wait(stream)
        return self.memory.read(address, nbytes)

    def download_later(self, stream, address, nbytes):
        received = []
        self._queue(stream, lambda: received.append(self.memory.read(address, nbytes)))

        def wait():
            while not received:
                self._pending[stream].pop(0)()
            return received[0]

        return wait

    def capture(self, stream, queue_work):
        """Its launches are noted in `launches` once, and each replay in `replays`."""
        earlier = self._pending[stream]
        self._pending[stream] = []
        self._capturing = stream
        try:
            queue_work()
        finally:
            nodes = self._pending[stream]
            self._pending[stream] = earlier
            self._capturing = None

        def launch():
            self.replays += 1
            self._pending[stream] += nodes

        return launch

    def copy(self, stream, target, source, nbytes):
        self._queue(stream, lambda: self.memory.write(target, self.memory.read(source, nbytes)))

    def launch(self, stream, kernel, grid, block, arguments, shared_bytes=0):
        traffic = ptx.Traffic() if self.count_traffic else None
        self.launches.append(Launch(kernel.name, grid, block, stream, traffic))
        interpreted = _interpreted(kernel, self.arch)
        assert shared_bytes + interpreted.static_shared_bytes <= self.shared_bytes
        options = {"truncate_mma_bits": self.truncate_mma_bits, "shared_bytes": shared_bytes}
        options["backward"] = self.runs_backward
        self._queue(
            stream, interpreted.launch, self.memory, grid, block, arguments, traffic, **options
        )

    def gemm(self, stream, x, weights, y, add, workspace):
        # What cuBLAS demands of its arguments.
        assert x.dtype == weights.dtype and y.dtype in (x.dtype, "float32")
        assert (x.cols, x.rows, weights.rows) == (weights.cols, y.rows, y.cols)
        assert all(table.stride >= table.cols for table in (x, weights, y))
        assert not any(t.address < workspace.stop and workspace.start < t.end for t in (x, weights))
        self.gemms += 1
        self._queue(stream, self._gemm, x, weights, y, add)

    def _gemm(self, x, weights, y, add):
        product = self._read(x) @ self._read(weights).T + (self._read(y) if add else 0)
        for row, values in enumerate(product.astype(y.dtype)):
            self.memory.write(y.some_rows(range(row, row + 1)).address, values.view(np.uint8))

    def _read(self, table):
        rows = [table.some_rows(range(row, row + 1)) for row in range(table.rows)]
        data = np.stack([self.memory.read(row.address, row.end - row.address) for row in rows])
        return data.view(table.dtype).astype(np.float32)
