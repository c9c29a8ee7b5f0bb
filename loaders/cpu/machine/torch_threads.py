"""torch's OpenMP threads: qpack's kernels share them, and a forked child must not wait for them."""

import ctypes
import sys
from functools import cache

from qpack.system.native import preloaded_symbols
from qpack.system.processes import at_fork

# omp_pause_soft in omp.h.
_PAUSE_SOFT = 1


def torch_threads(count: int) -> int | None:
    """The address of GOMP_parallel in torch's OpenMP runtime, if that has `count` threads.

    Two pools that spin on the same cores slow each other several times over, so work on torch's
    tensors runs on torch's threads.
    """
    return _parallel_function() if sys.modules["torch"].get_num_threads() == count else None


@cache
def _parallel_function() -> int | None:
    if not _has("GOMP_parallel"):
        return None
    return ctypes.cast(_openmp().GOMP_parallel, ctypes.c_void_p).value


def cpus_of_bound_threads() -> set[int]:
    """The CPUs of OpenMP's places, if it binds its threads.

    With $OMP_PROC_BIND, importing torch binds the main thread to the first place. Its affinity then
    no longer tells which CPUs the process was given.
    """
    if not _has("omp_get_num_places"):
        return set()
    cpus: set[int] = set()
    for place in range(_openmp().omp_get_num_places()):
        ids = (ctypes.c_int * _openmp().omp_get_place_num_procs(place))()
        _openmp().omp_get_place_proc_ids(place, ids)
        cpus.update(ids)
    return cpus


def _has(function: str) -> bool:
    return "torch._C" in sys.modules and hasattr(_openmp(), function)


@cache
def _openmp() -> ctypes.CDLL:
    """The runtime that torch calls: a preloaded one, or else the one that it depends on."""
    preloaded = preloaded_symbols()
    if preloaded and hasattr(preloaded, "GOMP_parallel"):
        return preloaded
    return ctypes.CDLL(sys.modules["torch._C"].__file__)


def _end_threads() -> None:
    """GNU's OpenMP does not notice a fork, so a child would wait forever for its parent's threads.

    Once they have ended, parent and child each start their own when they next need them.
    """
    if _has("omp_pause_resource_all"):
        _openmp().omp_pause_resource_all(_PAUSE_SOFT)


def _do_without_threads() -> None:
    """For an OpenMP that is too old to end its threads."""
    if "torch._C" in sys.modules and not _has("omp_pause_resource_all"):
        sys.modules["torch"].set_num_threads(1)


at_fork(before=_end_threads, after_in_child=_do_without_threads)
