"""Weights on the CPU: they stay in the file, and are read, checked and decoded at each use."""

from collections.abc import Sequence
from functools import partial

import numpy as np
from numpy.typing import NDArray

from ..format_spec.base.workers import in_order
from ..format_spec.layouts.ggml_types import decode
from ..format_spec.store import Store
from .arrays import Array, Arrays, NumpyArrays, TorchArrays
from .backend import Backend, Selection
from .plan import Placement


class CpuBackend(Backend):
    def __init__(self, store: Store, placements: Sequence[Placement]) -> None:
        super().__init__(store, "cpu")
        # Damage should fail the load, as on a GPU, and not some request hours later.
        parts = [placement.part for placement in placements if store.is_artifact]
        reads = (partial(store.read_chunk, p.source, i) for p in parts for i in p.chunks(store))
        for _ in in_order(reads):
            pass

    def _open_arrays(self, torch: bool) -> Arrays:
        return TorchArrays("cpu") if torch else NumpyArrays()

    def matmul(
        self, segments: Sequence[Selection], arrays: Arrays, x: Array, bias: Array, out: Array
    ) -> None:
        y = self._product(segments, arrays.to_float32(x))
        if bias is not None:
            y += arrays.to_float32(bias)
        with np.errstate(over="ignore"):
            arrays.assign(out, arrays.from_numpy(y.reshape(out.shape), "float32"))

    def argmax(self, segments: Sequence[Selection], arrays: Arrays, x: Array) -> Array:
        return arrays.from_numpy(self._product(segments, arrays.to_float32(x)).argmax(1), "int64")

    def topk(
        self, segments: Sequence[Selection], arrays: Arrays, x: Array, k: int
    ) -> tuple[Array, Array]:
        logits = self._product(segments, arrays.to_float32(x))
        # NumPy sorts NaN last, so reading backwards puts it first; reversing twice keeps ties.
        backwards = np.argsort(logits[:, ::-1], axis=1, kind="stable")[:, : -k - 1 : -1]
        ids = logits.shape[1] - 1 - backwards
        values = np.take_along_axis(logits, ids, 1)
        return arrays.from_numpy(values, "float32"), arrays.from_numpy(ids, "int64")

    def rows(self, selection: Selection, arrays: Arrays, ids: Array, dtype: str) -> Array:
        part = selection.placement.part
        wanted = np.asarray(ids, np.int64).ravel() + selection.all_rows.start
        values = np.empty((len(wanted), selection.cols), np.float32)
        for group in part.groups(self.store, selection.all_rows):
            inside = (wanted >= group.start) & (wanted < group.stop)
            if inside.any():
                blocks = self._read(part, group)[wanted[inside] - group.start]
                values[inside] = decode(part.tensor.type, blocks).reshape(-1, selection.cols)
        return arrays.from_numpy(values, dtype)

    def _product(
        self, segments: Sequence[Selection], x: NDArray[np.float32]
    ) -> NDArray[np.float32]:
        x = x.reshape(-1, x.shape[-1])
        y = np.zeros((len(x), sum(segment.rows for segment in segments)), np.float32)
        first = 0
        for segment in segments:
            shift = first - segment.all_rows.start
            for rows, values in self._decode(segment.placement, segment.all_rows):
                with np.errstate(invalid="ignore", over="ignore"):
                    y[:, rows.start + shift : rows.stop + shift] = x @ values.T
            first += segment.rows
        return y
