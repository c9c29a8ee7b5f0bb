"""Matrices and experts for the CPU's kernels: from the caller's arrays to `MatmulArguments`."""

import copy
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from qpack.loaders.core.arrays import Array, Arrays, ArraysFor, TorchArrays, name_of
from qpack.loaders.core.backend import ExpertMatrices, Fused, Hold, Placed, Routing
from qpack.loaders.core.placement import Cpu
from .driver import FusedMatrices, pointer, run
from .engine import CpuEngine
from .file_watch import FileWatch, Reading
from .host_matrices import HostMatrices
from .machine.torch_threads import torch_threads
from .structs import GATES, CpuMatrix, Threads


class BoundMatrices(FusedMatrices):
    """Fused matrices, with what a call needs: the engine, threads, and a check of their memory."""

    def __init__(
        self, engine: CpuEngine, cpu: Cpu, placed: Placed, hold: Hold, watches: Sequence[FileWatch]
    ) -> None:
        first = placed[0][1]
        experts = 1 if first.stacked is None else first.stacked
        matrices = [
            CpuMatrix(
                kernel=engine.kernel(storage.format, cpu.activations),
                bytes=address,
                expert_bytes=storage.nbytes // experts,
                rows=storage.rows,
            )
            for address, storage in placed
            if storage.nbytes
        ]
        super().__init__(matrices, first.cols, experts)
        self.engine = engine
        self.cpu = cpu
        self.hold = hold
        self.watches = watches

    def threads(self, for_torch: bool) -> Threads:
        count = self.cpu.threads
        return self.engine.driver.threads(count, torch_threads(count) if for_torch else None)

    def reading(self) -> Reading:
        """Run kernels inside this block. It raises if the model is closed or its file changes."""
        return Reading(self.watches, self.hold())

    def multiply(
        self, arrays: Arrays, out: Array, inputs: dict[str, Array], **numbers: float
    ) -> None:
        """`inputs` and `numbers` are fields of `MatmulArguments`. Inputs may have any dtype."""
        held = {
            name: _readable(arrays, name, array)
            for name, array in inputs.items()
            if array is not None
        }
        pointers = {name: pointer(array) for name, array in held.items()}
        is_float32 = name_of(out.dtype) == "float32"
        y = arrays.to_float32(out) if is_float32 and arrays.address(out) else None
        # The kernels read all of x before they write, but not so the other inputs.
        is_in_place = y is not None and not any(
            np.may_share_memory(y, array) for name, array in held.items() if name != "x"
        )
        if y is None or not is_in_place:
            y = np.empty(out.shape, np.float32)
        threads = self.threads(isinstance(arrays, TorchArrays))
        counts = {"inputs": held["x"].size // self.cols, "outputs": y.size // y.shape[-1]}
        arguments = self.arguments(threads, out=pointer(y), **counts, **pointers, **numbers)
        with self.reading():
            run(self.engine.driver.multiply, arguments)
        if not is_in_place:
            with np.errstate(over="ignore"):
                arrays.assign(out, arrays.from_numpy(y, "float32"))


def _readable(arrays: Arrays, name: str, array: Array) -> NDArray[np.int64] | NDArray[np.float32]:
    """Contiguous and aligned."""
    found = np.asarray(array, np.int64) if name == "ids" else arrays.to_float32(array)
    return found if found.flags.c_contiguous and found.flags.aligned else found.copy()


class CpuMatrices(HostMatrices):
    def __init__(self, bound: BoundMatrices, arrays_for: ArraysFor) -> None:
        super().__init__(arrays_for, bound.rows)
        self.bound = bound

    def matmul(self, arrays: Arrays, x: Array, bias: Array, out: Array) -> None:
        self.bound.multiply(arrays, out, {"x": x, "bias": bias})

    def product(self, arrays: Arrays, x: Array) -> NDArray[np.float32]:
        out = arrays.empty((len(x), self._rows), "float32")
        self.matmul(arrays, x, None, out)
        return arrays.to_float32(out)

    def fusable(self, dtype: str, batch: int, normed: bool, gate: str | None) -> set[str]:
        steps = {"residual"}
        if normed:
            steps.add("norm")
        if gate:
            steps.add("gate")
        return steps

    def fused_matmul(self, arrays: Arrays, x: Array, bias: Array, out: Array, fused: Fused) -> None:
        inputs = {"x": x, "bias": bias, "norm": fused.norm, "residual": fused.residual}
        self.bound.multiply(
            arrays, out, inputs, epsilon=fused.epsilon, gate=GATES.index(fused.gate)
        )

    def rows(self, arrays: Arrays, ids: Array, dtype: str) -> Array:
        return self._decode(arrays, [np.asarray(ids, np.int64).flatten()], dtype)

    def dequantize(self, arrays: Arrays, rows: range, dtype: str) -> Array:
        ids = []
        base = 0
        for matrix in self.bound.matrices:
            ids.append(np.arange(max(rows.start - base, 0), min(rows.stop - base, matrix.rows)))
            base += matrix.rows
        return self._decode(arrays, ids, dtype)

    def _decode(self, arrays: Arrays, ids: Sequence[NDArray[np.int64]], dtype: str) -> Array:
        """`ids` has the rows that are wanted of the first matrix, of the second, and so on."""
        bound = self.bound
        done = 0
        values = np.empty((sum(map(len, ids)), bound.cols), np.float32)
        threads = bound.threads(isinstance(arrays, TorchArrays))
        with bound.reading():
            for matrix, own in zip(bound.matrices, ids, strict=False):
                bound.engine.driver.dequantize(threads, matrix, own, values[done:])
                done += len(own)
        with np.errstate(over="ignore"):
            return arrays.from_numpy(values, dtype)


class CpuExperts(ExpertMatrices):
    takes_gate = True

    def __init__(self, bound: BoundMatrices, arrays_for: ArraysFor) -> None:
        super().__init__(arrays_for)
        self.bound = bound

    def matmul(self, arrays: Arrays, x: Array, bias: Array, out: Array, routing: Routing) -> None:
        inputs = {"x": x, "bias": bias, "ids": routing.ids, "factors": routing.factors}
        gate = GATES.index(routing.gate)
        self.bound.multiply(arrays, out, inputs, gate=gate, first_expert=routing.first)

    def expert(self, index: int) -> CpuMatrices:
        own = copy.copy(self.bound)
        own.matrices = type(own.matrices)(*own.matrices)
        own.experts = 1
        for matrix in own.matrices:
            matrix.bytes += index * matrix.expert_bytes
        return CpuMatrices(own, self.arrays_for)
