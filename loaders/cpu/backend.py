"""Weights for the CPU: in host memory for its kernels, or else in the file, for NumPy."""

from collections import defaultdict
from collections.abc import Callable, Sequence

from qpack.format_spec.base.digests import Bytes
from qpack.format_spec.base.input_file import InputFile
from qpack.format_spec.base.workers import Progress
from qpack.format_spec.store import Store
from qpack.loaders.core.arrays import Array, Arrays, NumpyArrays
from qpack.loaders.core.backend import Backend, ExpertMatrices, Matrices, Placed, Selection, Storage
from qpack.loaders.core.placement import Cpu, Home, Placement
from .binder import CpuBinder
from .file_watch import FileWatch
from .loading.mapped_file import MappedFile
from .loading.memory import chunk_checks, hold_in_memory
from .reference import Blocks, NumpyExperts, NumpyMatrices


class CpuBackend(Backend):
    def __init__(
        self, store: Store, placements: Sequence[Placement], cpu: Cpu, progress: Progress | None
    ) -> None:
        super().__init__(store, "cpu", CpuBinder(cpu))
        checks: dict[InputFile, list[Callable[[], object]]] = defaultdict(list)
        mapped: dict[InputFile, MappedFile] = {}
        for placement in placements:
            file = store.file_of(placement.tensor)
            checks[file] += chunk_checks(store, placement.part)
            if placement.home is Home.MAPPED and file not in mapped:
                mapped[file] = MappedFile(file)
        self._watches = {
            file: FileWatch(file, own, mapped.get(file)) for file, own in checks.items()
        }
        self._cpu = cpu
        self._bytes = hold_in_memory(store, placements, mapped, progress)

    def close(self) -> None:
        super().close()
        for watch in self._watches.values():
            watch.close()
        self._bytes = {}

    def matrices(self, selections: Sequence[Selection], exact: bool = False) -> Matrices:
        if exact or not _have_kernels(selections):
            return NumpyMatrices(self._blocks(selections), self.arrays_for)
        return self._binder.matrices(self._placed(selections), self.arrays_for, self._hold)

    def experts(self, selections: Sequence[Selection]) -> ExpertMatrices:
        if not _have_kernels(selections):
            members = self._blocks(selections)
            return NumpyExperts(members, len(selections[0].experts), self.arrays_for)
        return self._binder.experts(self._placed(selections), self.arrays_for, self._hold)

    def _blocks(self, selections: Sequence[Selection]) -> list[Blocks]:
        return [Blocks.in_file(self, selection) for selection in selections]

    def _hold(self) -> object:
        held = self._bytes
        self.check_open()
        return held

    def _as_tensor(self, selection: Selection, arrays: Arrays) -> tuple[Array, Storage]:
        held, storage = self._bytes_of(selection)
        return arrays.from_numpy(held, "uint8"), storage

    def _placed(self, selections: Sequence[Selection]) -> Placed:
        return [(held.ctypes.data, storage) for held, storage in map(self._bytes_of, selections)]

    def _bytes_of(self, selection: Selection) -> tuple[Bytes, Storage]:
        """For a tensor whose home is the file, a copy of its raw blocks."""
        placement = selection.placement
        experts = selection.experts
        tensor = placement.tensor
        if placement.home is Home.FILE:
            held = self.raw_blocks(selection, NumpyArrays()).ravel()
            format = tensor.type.name
        else:
            format = placement.format
            each = placement.nbytes // tensor.experts
            held = self._bytes[tensor.name][experts.start * each : experts.stop * each]
            self._watches[self.store.file_of(tensor)].cover(held.ctypes.data)
        sizes = (tensor.rows, tensor.cols, held.nbytes)
        return held, Storage(format, *sizes, self._cpu, stacked=len(experts))


def _have_kernels(selections: Sequence[Selection]) -> bool:
    placements = [selection.placement for selection in selections]
    homes = {placement.home for placement in placements if placement.tensor.nbytes}
    return bool(homes) and Home.FILE not in homes
