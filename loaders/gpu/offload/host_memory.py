"""Pinned host memory for weights, refused up front if the host cannot spare it."""

import ctypes
import mmap
import weakref
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass

import numpy as np

from qpack.format_spec.base.digests import Bytes
from qpack.format_spec.base.errors import DeviceError
from qpack.format_spec.base.sizes import format_size
from qpack.loaders.core.offload import PinningError
from qpack.loaders.cpu.free_memory import available_memory
from qpack.loaders.gpu.runtime.device import Device
from qpack.system.memory import keep_from_children, turn_to_allocate, weight_memory
from qpack.system.processes import at_fork

_gpu_of_pages = weakref.WeakKeyDictionary[mmap.mmap, Device]()


@dataclass(frozen=True)
class Pinned:
    """Host memory, and the address at which kernels reach it."""

    data: Bytes
    address: int


@contextmanager
def pin(gpu: Device, sizes: Sequence[int], purpose: str) -> Iterator[list[Pinned]]:
    """A piece of zeroed memory for each size. The GPU may see the pieces far apart."""
    nbytes = sum(sizes)
    needs = (
        f"{purpose} needs {format_size(nbytes)} ({nbytes:,} bytes) of pinned host memory for the "
        "weights that are not on the GPU"
    )
    with ExitStack() as mappings:
        with turn_to_allocate():
            available = available_memory()
            if nbytes > available:
                raise PinningError(
                    f"out of host memory: {needs}, and {format_size(available)} "
                    f"({available:,} bytes) is available"
                )
            pieces: list[Pinned] = []
            try:
                for size in sizes:
                    pieces.append(mappings.enter_context(_pin_piece(gpu, size)))
            except (OSError, DeviceError) as error:
                missing = format_size(sum(sizes[len(pieces) :]))
                raise PinningError(f"{needs}, but {missing} cannot be pinned: {error}") from error
        yield pieces


@contextmanager
def _pin_piece(gpu: Device, nbytes: int) -> Iterator[Pinned]:
    # Not every driver can map a file, and CuPy's pinned pool would round up to a power of two.
    pages = weight_memory(nbytes)
    # Pinned pages cannot be copied on write, so a fork would copy them all at once.
    keep_from_children(pages)
    _gpu_of_pages[pages] = gpu
    data = np.frombuffer(pages, np.uint8)
    mapping = gpu.map_host(data)
    try:
        yield Pinned(data, mapping.address)
    finally:
        mapping.release()


def _abandon_pages() -> None:
    """A forked child lacks the pages, and may come to keep other things at their addresses."""
    for pages, gpu in _gpu_of_pages.items():
        # A reference that is never dropped, not even at exit, so that nothing is unmapped there.
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(pages))
        gpu.abandon_after_fork()


at_fork(after_in_child=_abandon_pages)
