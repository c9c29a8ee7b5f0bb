"""The cuBLAS functions that qpack calls, with the checks that cuBLAS's documentation lists."""

from ctypes import POINTER, c_float, c_int, c_size_t
from dataclasses import dataclass

import ml_dtypes
import numpy as np

from .errors import Refusal
from .hooks import Api
from .machine import machine
from .runtime import Handle, OutHandle

_INVALID_VALUE = 7
_NOT_SUPPORTED = 15
_COMPUTE_32F = 68
_FLOAT32 = 0
_DTYPES = {_FLOAT32: np.float32, 2: np.float16, 14: ml_dtypes.bfloat16}

api = Api()
api.answer(0, "cublasSetMathMode")
workspace_sizes = []


@dataclass
class _Session:
    gpu: object
    stream: int = 0
    workspace: tuple | None = None


@api
def cublasCreate_v2(handle: OutHandle):
    machine.check_safe("an allocation")
    handle[0] = machine.register(_Session(machine.current_gpu()))


@api
def cublasSetStream_v2(handle: Handle, stream: Handle):
    session = machine.lookup(handle)
    session.stream = stream
    session.workspace = None


@api
def cublasSetWorkspace_v2(handle: Handle, address: Handle, nbytes: c_size_t):
    if address % 256:
        raise Refusal(_INVALID_VALUE, "a workspace that is not aligned to 256 bytes")
    machine.lookup(handle).workspace = (address, nbytes)
    workspace_sizes.append(nbytes)


@api
def cublasGemmEx(
    handle: Handle, turn_a: c_int, turn_b: c_int, m: c_int, n: c_int, k: c_int,
    alpha: POINTER(c_float),
    a: Handle, a_type: c_int, a_stride: c_int,
    b: Handle, b_type: c_int, b_stride: c_int,
    beta: POINTER(c_float),
    c: Handle, c_type: c_int, c_stride: c_int,
    compute: c_int,
):  # fmt: skip
    session = machine.lookup(handle)
    stream = machine.own_stream(session.stream)
    workspace = session.workspace
    if session.gpu is not stream.gpu:
        raise Refusal(_INVALID_VALUE, "a cuBLAS handle of another device")
    if compute != _COMPUTE_32F or a_type != b_type or c_type not in (a_type, _FLOAT32):
        raise Refusal(_NOT_SUPPORTED, "a mix of types that cuBLAS does not take")
    left = _matrix(stream.gpu, a, a_type, a_stride, (m, k), turn_a)
    right = _matrix(stream.gpu, b, b_type, b_stride, (k, n), turn_b)
    result = _matrix(stream.gpu, c, c_type, c_stride, (m, n), False)
    scale = alpha[0]
    kept = beta[0]

    def multiply():
        if workspace:
            stream.gpu.heap.view(*workspace).fill(0xFF)
        with np.errstate(all="ignore"):
            product = scale * (left().astype(np.float32) @ right().astype(np.float32))
            result()[...] = product + (kept * result().astype(np.float32) if kept else 0)

    stream.enqueue(multiply)


def _matrix(gpu, address, kind, stride, shape, is_turned):
    """A call that gives the column-major matrix, once the work is due."""
    rows, cols = shape[::-1] if is_turned else shape
    if stride < rows:
        raise Refusal(_INVALID_VALUE, "a leading dimension that is too small")
    size = np.dtype(_DTYPES[kind]).itemsize

    def view():
        data = gpu.heap.view(address, ((cols - 1) * stride + rows) * size)
        stored = np.ndarray((rows, cols), _DTYPES[kind], data, 0, (size, stride * size))
        return stored.T if is_turned else stored

    return view
