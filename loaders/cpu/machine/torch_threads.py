"""torch's OpenMP threads: qpack's kernels share them, and a forked child must not wait for them."""

import ctypes
import os
import sys
from functools import cache

# omp_pause_soft in omp.h.
_PAUSE_SOFT = 1


def torch_threads(count: int) -> int | None:
    """The address of GOMP_parallel in torch's OpenMP runtime, if that has `count` threads.

    Two pools that spin on the same cores slow each other several times over, so work on torch's
    tensors runs on torch's threads.
    """
    return _parallel_entry() if sys.modules["torch"].get_num_threads() == count else None


@cache
def _torch_library() -> ctypes.CDLL:
    """A symbol is also looked for in the libraries that this one depends on, such as OpenMP's."""
    return ctypes.CDLL(sys.modules["torch._C"].__file__)


@cache
def _parallel_entry() -> int | None:
    entry = getattr(_torch_library(), "GOMP_parallel", None)
    return entry and ctypes.cast(entry, ctypes.c_void_p).value


def _end_threads() -> None:
    """GNU's OpenMP does not notice a fork, so a child would wait forever for its parent's threads.

    Once they have ended, parent and child each start their own when they next need them.
    """
    if "torch._C" in sys.modules and hasattr(_torch_library(), "omp_pause_resource_all"):
        _torch_library().omp_pause_resource_all(_PAUSE_SOFT)


def _do_without_threads() -> None:
    """For an OpenMP that is too old to end its threads."""
    if "torch._C" in sys.modules and not hasattr(_torch_library(), "omp_pause_resource_all"):
        sys.modules["torch"].set_num_threads(1)


os.register_at_fork(before=_end_threads, after_in_child=_do_without_threads)
