"""Weights on the CPU: raw blocks, which are decoded at each use."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
from numpy.typing import NDArray

from ..format_spec.base.digests import Bytes
from ..format_spec.base.workers import in_order
from ..format_spec.layouts.ggml_types import GgmlType, decode, decode_rows
from ..format_spec.store import Store
from .arrays import Array, Arrays, NumpyArrays, TorchArrays
from .backend import Backend, Matrices, Routing, Selection, Stacks, Storage
from .plan import Placement


@dataclass(frozen=True)
class Blocks:
    """Some `rows` of raw blocks. `groups` cuts any of them into what `read` takes at once."""

    kind: GgmlType
    rows: range
    cols: int
    read: Callable[[range], Bytes]
    groups: Callable[[range], Iterable[range]] = lambda rows: [rows]

    @staticmethod
    def in_file(backend: Backend, selection: Selection) -> "Blocks":
        part = selection.placement.part
        reads = (partial(part.read, backend.store), partial(part.groups, backend.store))
        return Blocks(part.tensor.type, selection.all_rows, part.tensor.cols, *reads)


class CpuMatrices(Matrices):
    def __init__(self, members: Sequence[Blocks], arrays_for: Callable[[object], Arrays]) -> None:
        super().__init__(arrays_for)
        self._members, self._rows = members, sum(len(member.rows) for member in members)

    def matmul(self, arrays: Arrays, x: Array, bias: Array, out: Array) -> None:
        y = self._product(arrays.to_float32(x))
        if bias is not None:
            y += arrays.to_float32(bias)
        with np.errstate(over="ignore"):
            arrays.assign(out, arrays.from_numpy(y.reshape(out.shape), "float32"))

    def argmax(self, arrays: Arrays, x: Array) -> Array:
        return arrays.from_numpy(self._product(arrays.to_float32(x)).argmax(1), "int64")

    def topk(self, arrays: Arrays, x: Array, k: int) -> tuple[Array, Array]:
        logits = self._product(arrays.to_float32(x))
        # NumPy sorts NaN last, so reading backwards puts it first; reversing twice keeps ties.
        backwards = np.argsort(logits[:, ::-1], axis=1, kind="stable")[:, : -k - 1 : -1]
        ids = logits.shape[1] - 1 - backwards
        values = np.take_along_axis(logits, ids, 1)
        return arrays.from_numpy(values, "float32"), arrays.from_numpy(ids, "int64")

    def rows(self, arrays: Arrays, ids: Array, dtype: str) -> Array:
        table = self._members[0]
        wanted = np.asarray(ids, np.int64).ravel() + table.rows.start
        values = np.empty((len(wanted), table.cols), np.float32)
        for group in table.groups(table.rows):
            inside = (wanted >= group.start) & (wanted < group.stop)
            if inside.any():
                blocks = table.read(group)[wanted[inside] - group.start]
                values[inside] = decode(table.kind, blocks).reshape(-1, table.cols)
        return arrays.from_numpy(values, dtype)

    def dequantize(self, arrays: Arrays, rows: range, dtype: str) -> Array:
        values = np.empty((len(rows), self._members[0].cols), np.float32)
        for first, decoded in self._decode(rows):
            values[first - rows.start :][: len(decoded)] = decoded
        return arrays.from_numpy(values, dtype)

    def _product(self, x: NDArray[np.float32]) -> NDArray[np.float32]:
        x = x.reshape(-1, x.shape[-1])
        y = np.zeros((len(x), self._rows), np.float32)
        for first, values in self._decode(range(self._rows)):
            with np.errstate(invalid="ignore", over="ignore"):
                y[:, first : first + len(values)] = x @ values.T
        return y

    def _decode(self, rows: range) -> Iterator[tuple[int, NDArray[np.float32]]]:
        """A few rows at a time, with the number of the first."""
        base = 0
        for member in self._members:
            own = member.rows[max(rows.start - base, 0) : max(rows.stop - base, 0)]
            for group in member.groups(own) if own else ():
                for first, values in decode_rows(member.kind, member.read(group)):
                    yield base + group.start - member.rows.start + first, values
            base += len(member.rows)


class CpuStacks(Stacks):
    def __init__(
        self, members: Sequence[Blocks], experts: int, arrays_for: Callable[[object], Arrays]
    ) -> None:
        super().__init__(arrays_for)
        self._members, self._experts = members, experts

    def matmul(self, arrays: Arrays, x: Array, bias: Array, out: Array, routing: Routing) -> None:
        ids = np.asarray(routing.ids, np.int64).ravel() - routing.first
        inputs = arrays.to_float32(x).reshape(-1, x.shape[-1])
        y = np.zeros((len(ids), out.shape[-1]), np.float32)
        with np.errstate(invalid="ignore", over="ignore"):
            for expert in np.unique(ids[(ids >= 0) & (ids < self._experts)]).tolist():
                (pairs,) = np.nonzero(ids == expert)
                y[pairs] = self.expert(expert)._product(inputs[pairs // (len(ids) // len(inputs))])
                if bias is not None:
                    y[pairs] += arrays.to_float32(bias[expert])
            if routing.factors is not None:
                y *= arrays.to_float32(routing.factors).reshape(-1, 1)
            arrays.assign(out, arrays.from_numpy(y.reshape(out.shape), "float32"))

    def expert(self, index: int) -> CpuMatrices:
        def own(stack: Blocks) -> Blocks:
            each = len(stack.rows) // self._experts
            return replace(stack, rows=stack.rows[index * each :][:each])

        return CpuMatrices([own(stack) for stack in self._members], self.arrays_for)


class CpuBackend(Backend):
    """Its weights stay in the file, and are read and checked at each use."""

    def __init__(self, store: Store, placements: Sequence[Placement]) -> None:
        super().__init__(store, "cpu")
        # Damage should fail the load, as on a GPU, and not some request hours later.
        parts = [placement.part for placement in placements]
        reads = (partial(store.read_chunk, p.source, i) for p in parts for i in p.chunks(store))
        with store.loading():
            for _ in in_order(reads):
                pass

    def _open_arrays(self, torch: bool) -> Arrays:
        return TorchArrays("cpu") if torch else NumpyArrays()

    def _as_tensor(self, selection: Selection, arrays: Arrays) -> tuple[Array, Storage]:
        tensor, blocks = selection.placement.tensor, self.raw_blocks(selection, NumpyArrays())
        sizes = (tensor.rows, tensor.cols, blocks.size)
        storage = Storage(tensor.type.name, *sizes, stacked=len(selection.experts))
        return arrays.from_numpy(blocks.reshape(-1), "uint8"), storage

    def matrices(self, selections: Sequence[Selection], exact: bool = False) -> Matrices:
        return CpuMatrices([Blocks.in_file(self, one) for one in selections], self.arrays_for)

    def stacks(self, selections: Sequence[Selection]) -> Stacks:
        members = [Blocks.in_file(self, one) for one in selections]
        return CpuStacks(members, len(selections[0].experts), self.arrays_for)
