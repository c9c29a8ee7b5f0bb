"""Binds addresses in host memory to the CPU's kernels, or to NumPy where there are none."""

import ctypes
from functools import cached_property

import numpy as np

from qpack.format_spec.artifact.transforms import tiling_of
from qpack.format_spec.base.digests import Bytes
from qpack.format_spec.layouts.ggml_types import WEIGHT_DTYPES, type_by_name
from qpack.format_spec.layouts.shipped import LAYOUTS, RAW
from qpack.loaders.core.arrays import Arrays, ArraysFor, NumpyArrays, TorchArrays
from qpack.loaders.core.backend import Binder, ExpertMatrices, Hold, Matrices, Placed, Storage
from qpack.loaders.core.placement import Cpu
from .engine import CpuEngine, find_engine
from .file_watch import Reading, watches_at
from .matrices import BoundMatrices, CpuExperts, CpuMatrices
from .reference import Blocks, NumpyExperts, NumpyMatrices

_FLOAT_TYPES = {dtype: name for name, dtype in WEIGHT_DTYPES.items()}


class CpuBinder(Binder):
    """Matrices without kernels have a ggml type as their format, and hold raw blocks."""

    def __init__(self, cpu: Cpu) -> None:
        self._cpu = cpu

    @cached_property
    def _engine(self) -> CpuEngine:
        """Finding it searches the PATH, which is too slow to do for each matrix."""
        return find_engine()

    def arrays(self, torch: bool) -> Arrays:
        return TorchArrays("cpu") if torch else NumpyArrays()

    def matrices(self, placed: Placed, arrays_for: ArraysFor, hold: Hold) -> Matrices:
        if bound := self._bind(placed, hold):
            return CpuMatrices(bound, arrays_for)
        return NumpyMatrices([_blocks_at(*place, hold) for place in placed], arrays_for)

    def experts(self, placed: Placed, arrays_for: ArraysFor, hold: Hold) -> ExpertMatrices:
        if bound := self._bind(placed, hold):
            return CpuExperts(bound, arrays_for)
        members = [_blocks_at(*place, hold) for place in placed]
        return NumpyExperts(members, placed[0][1].stacked or 0, arrays_for)

    def _bind(self, placed: Placed, hold: Hold) -> BoundMatrices | None:
        formats = [storage.format for _, storage in placed if storage.nbytes]
        if not formats or not all(name in LAYOUTS or name in _FLOAT_TYPES for name in formats):
            return None
        watches = watches_at(address for address, _ in placed)
        return BoundMatrices(self._engine, self._cpu, placed, hold, watches)


def _blocks_at(address: int, storage: Storage, hold: Hold) -> Blocks:
    """Tiles get here only if they are fused with a matrix that has no kernel."""
    experts = 1 if storage.stacked is None else storage.stacked
    layout = LAYOUTS.get(storage.format)
    name = layout.contract.type if layout else _FLOAT_TYPES.get(storage.format, storage.format)
    kind = type_by_name(name)
    watches = watches_at([address])

    def read(rows: range) -> Bytes:
        with Reading(watches, hold()):
            held: Bytes = np.asarray((ctypes.c_uint8 * storage.nbytes).from_address(address))
            if layout and layout.variant != RAW:
                tiling = tiling_of(layout, storage.rows, storage.cols, experts)
                held = tiling.undo(held, range(tiling.tile_rows))
            return held.reshape(experts * storage.rows, -1)[rows.start : rows.stop].copy()

    return Blocks(kind, range(experts * storage.rows), storage.cols, read)
