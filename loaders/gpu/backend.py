"""The GPU backend, which keeps all of a model's weights in one allocation, unless it offloads."""

from collections.abc import Sequence
from contextlib import ExitStack

from qpack.format_spec.base.errors import UsageError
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
            self._addresses = memory.addresses
            self._repacker = memory.repacker
            self._cache = memory.cache
            rounded = {
                placement.tensor.name for placement in placements if placement.dtype == "float16"
            }
            with store.loading():
                self._beyond_float16 = Uploader(store, gpu, memory).upload(placements, progress)
                if out_of_range := self._beyond_float16 & rounded:
                    raise RangeExceededError(out_of_range)
            unless_loaded.pop_all()

    def close(self) -> None:
        with self.gpu.lock:
            super().close()
        self._memory = None

    def _as_tensor(self, selection: Selection, arrays: Arrays) -> tuple[Array, Storage]:
        placement = selection.placement
        if placement.is_table:
            raise UsageError(
                f"{placement.tensor.name!r} stays in the file, so a torch module on a GPU cannot "
                "hold it; load with tables_in_file=False"
            )
        address, storage = self._place(placement, selection.experts)
        with self.gpu.beside_captures():
            return arrays.view(address, storage.nbytes, self._memory), storage

    def matrices(self, selections: Sequence[Selection], exact: bool = False) -> Matrices:
        has_table = any(selection.placement.is_table for selection in selections)
        if has_table or (exact and selections[0].placement.is_expanded):
            blocks = [Blocks.in_file(self, selection) for selection in selections]
            return NumpyMatrices(blocks, self.arrays_for)
        placed = [
            self._place(selection.placement, range(expert, expert + 1))
            for selection in selections
            for expert in selection.experts
        ]
        return self._binder.matrices(placed, self.arrays_for, self.check_open)

    def experts(self, selections: Sequence[Selection]) -> ExpertMatrices:
        placed = [self._place(selection.placement, selection.experts) for selection in selections]
        return self._binder.experts(placed, self.arrays_for, self.check_open)

    def _place(self, placement: Placement, experts: range) -> tuple[int, Storage]:
        tensor = placement.tensor
        layout = placement.layout
        address = self._addresses[tensor.name]
        nbytes = placement.nbytes
        first_expert = experts.start
        covered_experts = tensor.experts
        if layout is None or layout.contract.is_sequential:
            expert_bytes = nbytes // max(tensor.experts, 1)
            address += experts.start * expert_bytes
            nbytes = len(experts) * expert_bytes
            first_expert = 0
            covered_experts = len(experts)
        return address, Storage(
            placement.format,
            tensor.rows,
            tensor.cols,
            nbytes,
            self._processor,
            fits_float16=tensor.name not in self._beyond_float16,
            expert=first_expert,
            experts=covered_experts,
            stacked=len(experts),
        )

    def hit_rate(self) -> float | None:
        self.check_open()
        return self._cache.hit_rate() if self._cache else None

    def raw_blocks(self, selection: Selection, arrays: Arrays) -> Array:
        placement = selection.placement
        rows = selection.all_rows
        is_held = not (placement.is_expanded or placement.path == "unsupported")
        is_held &= placement.home is Home.GPU or placement.tiling is not None
        if not is_held or (placement.tiling and not self_tests(self.gpu).trusts(MOVE_BYTES)):
            return super().raw_blocks(selection, arrays)
        address = self._addresses[placement.tensor.name]
        width = placement.tensor.row_bytes
        with StreamContext(self.gpu, arrays, self.check_open, [address]) as context:
            blocks, table = context.result(len(rows), width, "uint8")
            if tiling := placement.tiling:
                held = range(tiling.tile_rows)
                self._repacker.undo(context.stream, tiling, address, held, table.address, rows)
            else:
                start = address + rows.start * width
                self.gpu.copy(context.stream.handle, table.address, start, len(rows) * width)
            return blocks
