"""Calls into the library that runs the CPU's kernels on threads."""

import ctypes
from collections.abc import Callable, Sequence
from ctypes import addressof, c_int64, c_void_p
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

from qpack.system.processes import at_fork
from .machine.torch_threads import cpus_of_bound_threads
from .structs import CpuMatrix, Lookup, MatmulArguments, Threads

# A kernel takes the address of its struct, and gives 0 if it ran out of memory.
Function: TypeAlias = Callable[[int], int]


def address_of(library: ctypes.CDLL, name: str) -> int:
    return addressof(ctypes.c_char.in_dll(library, name))


def function_in(library: ctypes.CDLL, name: str) -> Function:
    return ctypes.CFUNCTYPE(ctypes.c_int, c_void_p)(address_of(library, name))


def pointer(array: NDArray[np.generic] | None) -> int | None:
    return None if array is None else array.ctypes.data


def run(function: Function, task: ctypes.Structure) -> None:
    """Call the kernel, with the GIL released."""
    if not function(addressof(task)):
        raise MemoryError("there is no memory for the activations of a matmul")


class Driver:
    def __init__(self, library: ctypes.CDLL) -> None:
        self.multiply = function_in(library, "multiply")
        self.look_up = function_in(library, "look_up")
        self.replay = function_in(library, "replay")
        self.library = library
        self._run_on_threads = address_of(library, "run_on_threads")
        library.read_memory.argtypes = [c_void_p, c_void_p, c_int64]
        for cpu in cpus_of_bound_threads():
            library.allow_cpu(cpu)
        at_fork(after_in_child=library.forget_threads)

    def threads(self, count: int, openmp: int | None = None) -> Threads:
        return Threads(self._run_on_threads, count, openmp)

    def dequantize(
        self, threads: Threads, matrix: CpuMatrix, ids: NDArray[np.int64], out: NDArray[np.float32]
    ) -> None:
        """Write the weights of the rows `ids` to `out`. Both arrays are contiguous."""
        arguments = (out.shape[1], pointer(ids), len(ids), pointer(out))
        run(self.look_up, Lookup(addressof(threads), addressof(matrix), *arguments))

    def read_memory(self, threads: Threads, memory: NDArray[np.generic]) -> None:
        """Only read these bytes: the limit that a benchmark compares a matmul with."""
        self.library.read_memory(addressof(threads), pointer(memory), memory.nbytes)


class FusedMatrices:
    """Matrices that share their input, as `MatmulArguments` points to them."""

    def __init__(self, matrices: Sequence[CpuMatrix], cols: int, experts: int = 1) -> None:
        self.matrices = (CpuMatrix * len(matrices))(*matrices)
        self.rows = sum(matrix.rows for matrix in matrices)
        self.cols = cols
        self.experts = experts

    def arguments(self, threads: Threads, **fields: object) -> MatmulArguments:
        """The caller keeps this object, `threads` and the arrays alive while it is used."""
        sizes = (len(self.matrices), self.rows, self.cols)
        fields = {"scale": 1.0, "experts": self.experts, **fields}
        return MatmulArguments(addressof(threads), addressof(self.matrices), *sizes, **fields)
