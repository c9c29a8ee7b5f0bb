"""NVIDIA's libraries, for the few calls that CuPy does not offer."""

import ctypes
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache

from qpack.format_spec.base.errors import DeviceError, option
from qpack.system import SYSTEM, System
from qpack.system.native import CUDA_DRIVER
from .install import install_command

_TITLES = {"nvrtc": "NVRTC, CUDA's compiler", "cudart": "CUDA's runtime", "cublas": "cuBLAS"}
_RELAXED_CAPTURE = 2


@cache
def library(name: str) -> ctypes.CDLL:
    from cuda.pathfinder import DynamicLibNotFoundError, load_nvidia_dynamic_lib

    try:
        return ctypes.CDLL(load_nvidia_dynamic_lib(name).abs_path)
    except DynamicLibNotFoundError as error:
        raise _missing(_TITLES[name]) from error


@cache
def driver_library() -> ctypes.CDLL:
    """The driver, whose functions take the same arguments under CUDA 12 and 13."""
    return ctypes.CDLL(CUDA_DRIVER)


def require_driver(cuda: int) -> None:
    """On Windows, CuPy crashes at its first call if no driver runs its major version of CUDA."""
    if SYSTEM is not System.WINDOWS:
        return
    version = ctypes.c_int()
    with suppress(OSError):
        driver_library().cuDriverGetVersion(ctypes.byref(version))
    if version.value // 1000 < cuda:
        raise DeviceError(
            f"CuPy found no driver for CUDA {cuda}; install or update NVIDIA's driver, "
            f"or pass {option('device', 'cpu')}. `qpack doctor` says more"
        )


def require_compiler() -> None:
    """Check for NVRTC, CUDA's runtime and its headers. CuPy imports even without them."""
    from cuda.pathfinder import find_nvidia_header_directory

    library("nvrtc")
    library("cudart")
    if find_nvidia_header_directory("cudart") is None:
        raise _missing("CUDA's header files")


def _missing(what: str) -> DeviceError:
    return DeviceError(f"CuPy cannot find {what}; run `{install_command()}`")


@contextmanager
def relaxed_capture() -> Iterator[None]:
    """Let this thread allocate and synchronize, which CUDA forbids during any graph capture."""
    exchange = library("cudart").cudaThreadExchangeStreamCaptureMode
    mode = ctypes.c_int(_RELAXED_CAPTURE)
    exchange(ctypes.byref(mode))
    try:
        yield
    finally:
        exchange(ctypes.byref(mode))
