"""A stand-in for CUDA, so that the real CuPy and torch wheels run on a machine with no GPU.

Real: both libraries' arrays, allocators, streams and graph classes, NVRTC, and all of qpack.
Replaced, inside this process: the runtime, the driver and cuBLAS. There are two devices, whose
memory is the host's. CuPy's kernels and qpack's run in `testing.ptx`, and torch's on the CPU.

Streams are lazy: work is done only when something waits for it, so a missing wait gives a wrong
result every time. A call that CUDA's documentation forbids gets CUDA's error and a complaint.

It is not a GPU. It cannot show speed, races, machine code, cuBLAS's own results or NCCL.
"""

import os
import sys

from . import cublas, driver, hooks, runtime
from .machine import NAME, machine

__all__ = ["NAME", "install", "is_installed", "machine"]


def is_installed():
    return bool(hooks.redirected)


def install(with_torch=True):
    """Before CuPy or torch is imported. Needs x86-64 Linux, gcc and nm."""
    if is_installed():
        return
    assert not {"cupy", "torch"} & sys.modules.keys(), "the stand-in must be installed first"
    # The interpreter reads PTX, and CuPy's reductions through CUB come as machine code.
    os.environ.update(CUPY_COMPILE_WITH_PTX="1", CUPY_ACCELERATORS="")
    from cuda.pathfinder import load_nvidia_dynamic_lib

    os.environ["TRITON_LIBCUDA_PATH"] = str(hooks.make_library("libcuda.so.1", driver.api).parent)
    hooks.redirect(load_nvidia_dynamic_lib("cudart").abs_path, runtime.api(), runtime.NAMES)
    hooks.redirect(load_nvidia_dynamic_lib("cublas").abs_path, cublas.api)

    # CuPy has a copy of the runtime linked into it.
    from cupy_backends.cuda.api import runtime as cupys_runtime

    hooks.redirect(cupys_runtime.__file__, runtime.api(), runtime.NAMES)

    if with_torch:
        from . import torch_kernels

        torch_kernels.install()
