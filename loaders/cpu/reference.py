"""Matmul in NumPy, which decodes raw blocks at each use: the fallback, and the tests' reference."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
from numpy.typing import NDArray

from qpack.format_spec.base.digests import Bytes
from qpack.format_spec.layouts.ggml_types import GgmlType, decode, decode_rows
from qpack.loaders.core.arrays import Array, Arrays, ArraysFor, NumpyArrays
from qpack.loaders.core.backend import Backend, ExpertMatrices, Routing, Selection
from .host_matrices import HostMatrices


@dataclass(frozen=True)
class Blocks:
    """Some `rows` of raw blocks. `groups` cuts any of them into what `read` takes at once.

    If single rows are cheap to read, `take` reads any, by their ids.
    """

    kind: GgmlType
    rows: range
    cols: int
    read: Callable[[range], Bytes]
    groups: Callable[[range], Iterable[range]] = lambda rows: [rows]
    take: Callable[[NDArray[np.int64]], Bytes] | None = None

    @staticmethod
    def in_file(backend: Backend, selection: Selection) -> "Blocks":
        part = selection.placement.part
        if selection.placement.is_table:
            take = backend.file_table(selection.placement).read
            return Blocks(
                part.tensor.type,
                selection.all_rows,
                part.tensor.cols,
                read=lambda rows: take(np.arange(rows.start, rows.stop)),
                groups=partial(part.groups, backend.store),
                take=take,
            )
        reads = (partial(part.read, backend.store), partial(part.groups, backend.store))
        return Blocks(part.tensor.type, selection.all_rows, part.tensor.cols, *reads)


class NumpyMatrices(HostMatrices):
    def __init__(self, members: Sequence[Blocks], arrays_for: ArraysFor) -> None:
        super().__init__(arrays_for, sum(len(member.rows) for member in members))
        self._members = members

    def matmul(self, arrays: Arrays, x: Array, bias: Array, out: Array) -> None:
        y = self.product(arrays, x)
        if bias is not None:
            y += arrays.to_float32(bias)
        with np.errstate(over="ignore"):
            arrays.assign(out, arrays.from_numpy(y.reshape(out.shape), "float32"))

    def rows(self, arrays: Arrays, ids: Array, dtype: str) -> Array:
        table = self._members[0]
        # `tolist` also fetches ids from a GPU, which nothing has checked yet.
        wanted = np.array(ids.reshape(-1).tolist(), np.int64) + table.rows.start
        if table.take:
            is_row = (wanted >= 0) & (wanted < len(table.rows))
            found = np.full((len(wanted), table.cols), np.nan, np.float32)
            found[is_row] = decode(table.kind, table.take(wanted[is_row])).reshape(-1, table.cols)
            return arrays.from_numpy(found, dtype)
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

    def product(self, arrays: Arrays, x: Array) -> NDArray[np.float32]:
        x = arrays.to_float32(x).reshape(-1, x.shape[-1])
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


class NumpyExperts(ExpertMatrices):
    def __init__(self, members: Sequence[Blocks], experts: int, arrays_for: ArraysFor) -> None:
        super().__init__(arrays_for)
        self._members = members
        self._experts = experts

    def matmul(self, arrays: Arrays, x: Array, bias: Array, out: Array, routing: Routing) -> None:
        ids = np.asarray(routing.ids, np.int64).ravel() - routing.first
        inputs = arrays.to_float32(x).reshape(-1, x.shape[-1])
        y = np.zeros((len(ids), out.shape[-1]), np.float32)
        with np.errstate(invalid="ignore", over="ignore"):
            for expert in np.unique(ids[(ids >= 0) & (ids < self._experts)]).tolist():
                (pairs,) = np.nonzero(ids == expert)
                own = inputs[pairs // (len(ids) // len(inputs))]
                y[pairs] = self.expert(expert).product(NumpyArrays(), own)
                if bias is not None:
                    y[pairs] += arrays.to_float32(bias[expert])
            if routing.factors is not None:
                y *= arrays.to_float32(routing.factors).reshape(-1, 1)
            arrays.assign(out, arrays.from_numpy(y.reshape(out.shape), "float32"))

    def expert(self, index: int) -> NumpyMatrices:
        def own(stack: Blocks) -> Blocks:
            each = len(stack.rows) // self._experts
            return replace(stack, rows=stack.rows[index * each :][:each])

        return NumpyMatrices([own(stack) for stack in self._members], self.arrays_for)
