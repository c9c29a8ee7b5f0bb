"""How many threads the CPU's kernels use, and whose."""

import ctypes
import math
import os
import re
import sys
from contextlib import suppress
from functools import cache
from pathlib import Path

from qpack.format_spec.base.errors import bad_value
from qpack.format_spec.base.sizes import whole_number

# MOST_THREADS in pool.h.
_MOST_THREADS = 1024
_ROOT = Path("/")
_FIRST_PROCESS = os.getpid()


def thread_count(given: object = None) -> int:
    """By default $OMP_NUM_THREADS, or else the physical cores that this process may use."""
    if given is not None:
        if not 1 <= (count := whole_number("threads", given)) <= _MOST_THREADS:
            raise bad_value("threads", count, f"from 1 to {_MOST_THREADS}")
        return count
    asked = re.match(r"\s*([1-9][0-9]{0,8})", os.environ.get("OMP_NUM_THREADS", ""))
    count = int(asked[1]) if asked else min([_physical_cores(), *_cgroup_quotas()])
    return min(count, _MOST_THREADS)


def _physical_cores() -> int:
    """Hyperthreads share their core's vector units, so a second one adds only waiting."""
    cores = set()
    for cpu in os.sched_getaffinity(0):
        siblings = _ROOT / f"sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list"
        cores.add(_read(siblings) or str(cpu))
    return len(cores)


def _cgroup_quotas() -> list[int]:
    """The CPU limits of a container, in cores: of this process's cgroups, and of their parents."""
    quotas = []
    for line in _read(_ROOT / "proc/self/cgroup").splitlines():
        _, controllers, name = line.split(":", 2)
        for group in (Path(name), *Path(name).parents):
            folder = _ROOT / "sys/fs/cgroup" / controllers / group.relative_to("/")
            # Version 2 has the first file, and version 1 the other two.
            files = ("cpu.max", "cpu.cfs_quota_us", "cpu.cfs_period_us")
            numbers = " ".join(_read(folder / file) for file in files).split()
            if len(numbers) == 2 and numbers[0].isdigit():
                quotas.append(math.ceil(int(numbers[0]) / int(numbers[1])))
    return quotas


def _read(path: Path) -> str:
    with suppress(OSError):
        return path.read_text(encoding="utf-8", errors="replace")
    return ""


def torch_threads(count: int) -> int | None:
    """The address of GOMP_parallel in torch's OpenMP runtime, if that has `count` threads.

    Two pools that spin on the same cores slow each other several times over, so work on torch's
    tensors runs on torch's threads. A forked child has lost those, and would wait for them forever.
    """
    is_usable = sys.modules["torch"].get_num_threads() == count and os.getpid() == _FIRST_PROCESS
    return _openmp_of_torch() if is_usable else None


@cache
def _openmp_of_torch() -> int | None:
    entry = getattr(ctypes.CDLL(sys.modules["torch"]._C.__file__), "GOMP_parallel", None)
    return entry and ctypes.cast(entry, ctypes.c_void_p).value
