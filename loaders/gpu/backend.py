"""The GPU backend, which keeps all of a model's weights in one allocation, unless it offloads."""

from collections.abc import Sequence
from contextlib import ExitStack

from qpack.format_spec.base.workers import Progress
from qpack.format_spec.store import Store
from qpack.loaders.core.arrays import Array, Arrays
from qpack.loaders.core.backend import Backend, ExpertMatrices, Matrices, Selection, Storage
from qpack.loaders.core.placement import Gpu, Home, Placement
from qpack.loaders.cpu.reference import Blocks, NumpyMatrices
from .catalog import MOVE_BYTES
from .loading.upload import Uploader
from .loading.weight_memory import WeightMemory
from .matmul.binder import GpuBinder
from .matmul.stream_context import StreamContext
from .runtime.device import Allocation, Device
from .self_tests.results import self_tests


class RangeExceededError(Exception):
    """Tensors that were expanded to float16 do not fit it. The load must be planned again."""

    def __init__(self, names: frozenset[str]) -> None:
        self.names = names


class GpuBackend(Backend):
    def __init__(
        self,
        store: Store,
        placements: Sequence[Placement],
        gpu: Device,
        arch: int,
        limit: int | None,
        progress: Progress | None,
    ) -> None:
        super().__init__(store, gpu.label, GpuBinder(gpu, arch))
        self.gpu = gpu
        self.arch = arch
        self._processor = Gpu(arch)
        with gpu.beside_captures(), ExitStack() as unless_loaded:
            memory = WeightMemory(gpu, placements, limit, f"loading {store.path}")
            # torch tensors that view the weights also hold this, so the memory outlives them all.
            self._memory: Allocation | None = Allocation(0, memory.free)
            unless_loaded.callback(self._memory.release)
            self._addresses, self._repacker, self._cache = (
                memory.addresses,
                memory.repacker,
                memory.cache,
            )
            rounded = {p.tensor.name for p in placements if p.dtype == "float16"}
            with store.loading():
                self._beyond_float16 = Uploader(store, gpu, memory).upload(placements, progress)
                if spoiled := self._beyond_float16 & rounded:
                    raise RangeExceededError(spoiled)
            unless_loaded.pop_all()

    def close(self) -> None:
        with self.gpu.lock:
            super().close()
        self._memory = None

    def _as_tensor(self, selection: Selection, arrays: Arrays) -> tuple[Array, Storage]:
        address, storage = self._place(selection.placement, selection.experts)
        with self.gpu.beside_captures():
            return arrays.view(address, storage.nbytes, self._memory), storage

    def matrices(self, selections: Sequence[Selection], exact: bool = False) -> Matrices:
        if exact and selections[0].placement.is_expanded:
            return NumpyMatrices([Blocks.in_file(self, one) for one in selections], self.arrays_for)
        placed = [self._place(s.placement, range(i, i + 1)) for s in selections for i in s.experts]
        return self._binder.matrices(placed, self.arrays_for, self.check_open)

    def experts(self, selections: Sequence[Selection]) -> ExpertMatrices:
        placed = [self._place(one.placement, one.experts) for one in selections]
        return self._binder.experts(placed, self.arrays_for, self.check_open)

    def _place(self, placement: Placement, experts: range) -> tuple[int, Storage]:
        tensor, layout = placement.tensor, placement.layout
        address, nbytes = self._addresses[tensor.name], placement.nbytes
        within = (experts.start, tensor.experts, len(experts))
        if layout is None or layout.contract.is_sequential:
            each = nbytes // max(tensor.experts, 1)
            address, nbytes = address + experts.start * each, len(experts) * each
            within = (0, len(experts), len(experts))
        sizes = (tensor.rows, tensor.cols, nbytes)
        fits = tensor.name not in self._beyond_float16
        return address, Storage(placement.format, *sizes, self._processor, fits, *within)

    def hit_rate(self) -> float | None:
        self.check_open()
        return self._cache.hit_rate() if self._cache else None

    def raw_blocks(self, selection: Selection, arrays: Arrays) -> Array:
        placement, rows = selection.placement, selection.all_rows
        is_held = not (placement.is_expanded or placement.path == "unsupported")
        is_held &= placement.home is Home.GPU or placement.tiling is not None
        if not is_held or (placement.tiling and not self_tests(self.gpu).trusts(MOVE_BYTES)):
            return super().raw_blocks(selection, arrays)
        address, width = self._addresses[placement.tensor.name], placement.tensor.row_bytes
        with StreamContext(self.gpu, arrays, self.check_open, [address]) as call:
            blocks, table = call.result(len(rows), width, "uint8")
            if tiling := placement.tiling:
                held = range(tiling.tile_rows)
                self._repacker.undo(call.stream, tiling, address, held, table.address, rows)
            else:
                start = address + rows.start * width
                self.gpu.copy(call.stream.handle, table.address, start, len(rows) * width)
            return blocks
