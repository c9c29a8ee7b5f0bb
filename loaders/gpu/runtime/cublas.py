"""cuBLAS's GEMM, called directly, since CuPy's wrapper refuses to run during graph capture."""

import ctypes
import threading
from ctypes import byref, c_char_p, c_float, c_int, c_size_t, c_void_p
from functools import cache

from qpack.format_spec.base.errors import DeviceError
from .device import Array2D
from .libraries import library

_DATA_TYPES = {"float32": 0, "float16": 2, "bfloat16": 14}
_AS_IT_IS = 0
_TRANSPOSED = 1
_COMPUTE_32F = 68
_DEFAULT_ALGORITHM = -1
_DISALLOW_REDUCED_PRECISION_REDUCTION = 16

_OPERAND = [c_void_p, c_int, c_int]
_SIGNATURES: dict[str, list[type]] = {
    "cublasCreate_v2": [c_void_p],
    "cublasSetMathMode": [c_void_p, c_int],
    "cublasSetStream_v2": [c_void_p, c_void_p],
    "cublasSetWorkspace_v2": [c_void_p, c_void_p, c_size_t],
    "cublasGemmEx": [
        c_void_p, *[c_int] * 5, c_void_p, *_OPERAND, *_OPERAND, c_void_p, *_OPERAND, c_int, c_int
    ],
}  # fmt: skip


@cache
def _library() -> ctypes.CDLL:
    cublas = library("cublas")
    for name, arguments in _SIGNATURES.items():
        getattr(cublas, name).argtypes = arguments
    cublas.cublasGetStatusString.restype = c_char_p
    return cublas


def _call(name: str, *arguments: object) -> None:
    if status := getattr(_library(), name)(*arguments):
        raise DeviceError(f"{name} failed: {_library().cublasGetStatusString(status).decode()}")


class Cublas:
    """A cuBLAS handle for the current GPU."""

    def __init__(self) -> None:
        self._handle = c_void_p()
        self._lock = threading.Lock()
        _call("cublasCreate_v2", byref(self._handle))
        _call("cublasSetMathMode", self._handle, _DISALLOW_REDUCED_PRECISION_REDUCTION)

    def gemm(
        self, stream: int, x: Array2D, weights: Array2D, y: Array2D, add: bool, workspace: range
    ) -> None:
        a, b, c = (
            (array.address, _DATA_TYPES[array.dtype], array.stride) for array in (weights, x, y)
        )
        alpha = byref(c_float(1))
        beta = byref(c_float(add))
        with self._lock:
            # In this order, since setting the stream resets the workspace.
            _call("cublasSetStream_v2", self._handle, stream)
            _call("cublasSetWorkspace_v2", self._handle, workspace.start, len(workspace))
            # cuBLAS is column-major, so it sees each matrix transposed: y.T = weights @ x.T.
            _call(
                "cublasGemmEx", self._handle, _TRANSPOSED, _AS_IT_IS, y.cols, y.rows, x.cols,
                alpha, *a, *b, beta, *c, _COMPUTE_32F, _DEFAULT_ALGORITHM,
            )  # fmt: skip
