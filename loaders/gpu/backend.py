"""The GPU backend, which keeps all of a model's weights in one allocation."""

from collections.abc import Sequence
from contextlib import ExitStack
from functools import partial
from itertools import accumulate

from qpack.format_spec.store import Store
from qpack.loaders.core.arrays import Array, Arrays
from qpack.loaders.core.backend import Backend, ExpertMatrices, Matrices, Selection, Storage
from qpack.loaders.core.placement import ALIGNMENT, Gpu, Placement
from qpack.loaders.cpu.reference import Blocks, NumpyMatrices
from .catalog import MOVE_BYTES
from .checks.self_test import self_tests
from .launch.replay import Replayer
from .loading.upload import Uploader
from .matmul.binder import GpuBinder
from .matmul.call import Call
from .runtime.device import Allocation, Device


class RangeExceededError(Exception):
    """Tensors that were expanded to float16 do not fit it. The load must be planned again."""

    def __init__(self, names: frozenset[str]) -> None:
        self.names = names


class GpuBackend(Backend):
    def __init__(
        self, store: Store, placements: Sequence[Placement], gpu: Device, arch: int
    ) -> None:
        super().__init__(store, gpu.label, GpuBinder(gpu, arch))
        self._gpu, self._processor, self._replayer = gpu, Gpu(arch), Replayer(gpu)
        *offsets, nbytes = accumulate((p.aligned_bytes for p in placements), initial=0)
        with gpu.beside_captures(), ExitStack() as unless_loaded:
            memory = gpu.allocate(max(nbytes, ALIGNMENT), f"loading {store.path}")
            # torch tensors that view the weights also hold this, so the memory outlives them all.
            self._memory: Allocation | None
            self._memory = Allocation(memory.address, partial(_free, gpu, memory, self._replayer))
            unless_loaded.callback(self._memory.release)
            self._addresses = {
                placement.tensor.name: memory.address + offset
                for placement, offset in zip(placements, offsets, strict=True)
            }
            with gpu.new_stream() as stream:
                gpu.zero(stream, memory.address, nbytes)
            uploader = Uploader(store, gpu, self._replayer, self._addresses)
            rounded = {p.tensor.name for p in placements if p.dtype == "float16"}
            with store.loading():
                self._beyond_float16 = uploader.upload(placements, nbytes)
                if spoiled := self._beyond_float16 & rounded:
                    raise RangeExceededError(spoiled)
            unless_loaded.pop_all()

    def close(self) -> None:
        with self._gpu.lock:
            super().close()
        self._memory = None

    def _as_tensor(self, selection: Selection, arrays: Arrays) -> tuple[Array, Storage]:
        address, storage = self._place(selection.placement, selection.experts)
        with self._gpu.beside_captures():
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

    def raw_blocks(self, selection: Selection, arrays: Arrays) -> Array:
        placement, rows = selection.placement, selection.all_rows
        is_held = not (placement.is_expanded or placement.path == "unsupported")
        if not is_held or (placement.tiling and not self_tests(self._gpu).trusts(MOVE_BYTES)):
            return super().raw_blocks(selection, arrays)
        with Call(self._gpu, arrays, self.check_open) as call:
            address, width = self._addresses[placement.tensor.name], placement.tensor.row_bytes
            blocks, table = call.result(len(rows), width, "uint8")
            if tiling := placement.tiling:
                held = range(tiling.tile_rows)
                self._replayer.undo(call.stream, tiling, address, held, table.address, rows)
            else:
                start = address + rows.start * width
                self._gpu.copy(call.stream.handle, table.address, start, len(rows) * width)
            return blocks


def _free(gpu: Device, memory: Allocation, replayer: Replayer) -> None:
    """Free a closed or garbage-collected model's memory, once all work that reads it is done."""
    try:
        gpu.wait_for_uses()
    finally:
        memory.release()
        replayer.release()
