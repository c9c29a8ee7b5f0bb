"""A GPU set up for timing: its memory, copies of weights, and inputs."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import cached_property, partial

import numpy as np
from numpy.typing import NDArray

from qpack.bench.results import TimedGpu
from qpack.bench.workload import MatrixShape
from qpack.format_spec.base.digests import Bytes
from qpack.format_spec.base.sizes import ceil_div, round_up
from qpack.loaders.core.dtypes import ITEM_BYTES
from qpack.loaders.core.placement import ALIGNMENT
from qpack.loaders.gpu.catalog import COPY_BYTES, MOVE_BYTES
from qpack.loaders.gpu.launch.dense import copy_bytes
from qpack.loaders.gpu.launch.matrix import Matrix
from qpack.loaders.gpu.launch.repack import Repacker
from qpack.loaders.gpu.matmul.autotuning import Tuning
from qpack.loaders.gpu.matmul.launcher import MatmulLauncher
from qpack.loaders.gpu.offload.host_memory import pin
from qpack.loaders.gpu.runtime.device import Array2D, Device, Stream
from qpack.loaders.gpu.self_tests.results import self_tests
from .timer import time_graph

# A copy of the weights is reused only after this many L2 cache sizes of other copies were read.
_CACHES_BETWEEN_USES = 3
_MAX_COPIES = 1024
_CACHES_IN_A_COPY = 16


class Rig:
    """Allocates and times on one GPU stream. Memory is freed when the innermost `scope` ends."""

    def __init__(self, stream: Stream) -> None:
        self.stream = stream
        self.device = stream.device
        self.tuning = Tuning(self.device)
        self.repacker = Repacker(self.device)
        self.tests = self_tests(self.device)
        self._scope = ExitStack()
        self._scratch = range(0)

    @contextmanager
    def scope(self) -> Iterator[None]:
        outer_scope = self._scope
        outer_scratch = self._scratch
        try:
            with ExitStack() as self._scope:
                try:
                    yield
                finally:
                    self.device.wait(self.stream.handle)
        finally:
            self._scope = outer_scope
            self._scratch = outer_scratch

    def allocate(self, nbytes: int) -> int:
        allocation = self.device.allocate(nbytes, "the benchmark")
        self._scope.callback(allocation.release)
        self.device.zero(self.stream.handle, allocation.address, nbytes)
        return allocation.address

    def pinned(self, data: Bytes) -> tuple[Bytes, int]:
        """A copy of `data` in pinned host memory, and the address at which kernels read it."""
        (piece,) = self._scope.enter_context(pin(self.device, [data.size], "the benchmark"))
        piece.data[:] = data
        return piece.data, piece.address

    def scratch(self, nbytes: int) -> int:
        if nbytes > len(self._scratch):
            address = self.allocate(nbytes)
            self._scratch = range(address, address + nbytes)
        return self._scratch.start

    def launcher(
        self, matrices: Sequence[Matrix | Array2D], arch: int | None = None
    ) -> MatmulLauncher:
        return MatmulLauncher(matrices, arch or self.device.arch, self.tuning)

    def table(self, rows: int, cols: int, dtype: str = "float16") -> Array2D:
        return Array2D.dense(self.allocate(rows * cols * ITEM_BYTES[dtype]), dtype, rows, cols)

    def activations(self, batch: int, cols: int) -> tuple[NDArray[np.float16], Array2D]:
        x = np.random.default_rng(1).standard_normal((batch, cols), np.float32).astype(np.float16)
        table = self.table(batch, cols)
        self.device.upload(self.stream.handle, table.address, x.view(np.uint8).reshape(-1))
        return x, table

    def seconds_for_each(self, calls: Sequence[Callable[[], object]]) -> float:
        """The mean time of the calls, which are replayed as one CUDA graph."""

        def enqueue() -> None:
            for call in calls:
                call()

        return time_graph(self.stream, enqueue) / len(calls)

    @cached_property
    def timed_gpu(self) -> TimedGpu:
        """The card and its bandwidth, as bytes read plus bytes written a second."""
        device = self.device
        nbytes = _CACHES_IN_A_COPY * device.l2_bytes
        self.tests.require(COPY_BYTES)
        with self.scope():
            target = self.allocate(nbytes)
            source = self.allocate(nbytes)
            memcpy = partial(device.copy, self.stream.handle, target, source, nbytes)
            kernel = partial(copy_bytes, self.stream, target, source, nbytes)
            memcpy_rate = 2 * nbytes / self.seconds_for_each([memcpy]) / 1e9
            kernel_rate = 2 * nbytes / self.seconds_for_each([kernel]) / 1e9
        return TimedGpu(
            name=device.name,
            arch=f"sm_{device.arch}",
            multiprocessors=device.multiprocessors,
            l2_bytes=device.l2_bytes,
            # A large memcpy in a CUDA graph can be slow, which would inflate every share.
            copy_gb_per_second=max(memcpy_rate, kernel_rate),
            memcpy_gb_per_second=memcpy_rate,
            kernel_copy_gb_per_second=kernel_rate,
            rated_gb_per_second=device.rated_bandwidth / 1e9,
        )

    def bandwidth_share(self, bytes_per_second: float) -> float:
        return bytes_per_second / (self.timed_gpu.copy_gb_per_second * 1e9)

    def copies_to_rotate(self, nbytes: int) -> int:
        return min(ceil_div(_CACHES_BETWEEN_USES * self.device.l2_bytes, nbytes), _MAX_COPIES)

    def copies(self, address: int, nbytes: int, count: int) -> list[int]:
        """Copy a buffer until there are `count`. Returns their addresses, the original's first."""
        stride = round_up(nbytes, ALIGNMENT)
        start = self.allocate(stride * (count - 1)) if count > 1 else 0
        others = [start + i * stride for i in range(count - 1)]
        for other in others:
            self.device.copy(self.stream.handle, other, address, nbytes)
        return [address, *others]

    def raw_blocks(self, shape: MatrixShape, sample: Bytes) -> int:
        """The sample's rows, repeated on the device until they fill the shape."""
        nbytes = shape.rows * shape.row_bytes
        stream = self.stream.handle
        address = self.allocate(nbytes)
        self.device.upload(stream, address, sample.reshape(-1))
        for at in range(sample.size, nbytes, sample.size):
            self.device.copy(stream, address + at, address, min(sample.size, nbytes - at))
        return address

    def packed(self, shape: MatrixShape, raw: int) -> tuple[int, int]:
        """The address and size of the matrix in its layout."""
        if (tiling := shape.tiling) is None:
            return raw, shape.rows * shape.row_bytes
        self.tests.require(MOVE_BYTES)
        address = self.allocate(tiling.nbytes)
        self.repacker.apply(self.stream, tiling, raw, range(shape.rows), address)
        return address, tiling.nbytes

    def matrices(self, shape: MatrixShape, count: int) -> tuple[list[Matrix | Array2D], int]:
        """Separate copies of a matrix as a load would leave it, and the size of one."""
        if shape.layout is None:
            assert shape.dtype is not None
            tables = [self.table(shape.rows, shape.cols, shape.dtype) for _ in range(count)]
            return [*tables], tables[0].end - tables[0].address
        address, nbytes = self.packed(shape, self.raw_blocks(shape, shape.sample()))
        copies = self.copies(address, nbytes, count)
        return [Matrix.at(at, shape.layout, shape.rows, shape.cols) for at in copies], nbytes


@contextmanager
def open_rig(gpu: Device) -> Iterator[Rig]:
    with gpu.new_stream() as stream:
        yield Rig(Stream(gpu, stream))


@contextmanager
def switched_off(gpu: Device, *switches: str) -> Iterator[None]:
    """Run without these optimisations."""
    earlier = gpu.switched_off
    gpu.switched_off = earlier | set(switches)
    try:
        yield
    finally:
        gpu.switched_off = earlier
