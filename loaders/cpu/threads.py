"""How many threads the CPU's kernels use."""

import os
import re

from qpack.format_spec.base.errors import bad_value
from qpack.format_spec.base.sizes import whole_number
from .machine import cgroups

# MOST_THREADS in pool.h.
_MOST_THREADS = 1024


def thread_count(given: object = None) -> int:
    """By default $OMP_NUM_THREADS, or else the physical cores that this process may use."""
    if given is not None:
        if not 1 <= (count := whole_number("threads", given)) <= _MOST_THREADS:
            raise bad_value("threads", count, f"from 1 to {_MOST_THREADS}")
        return count
    asked = re.match(r"\s*([1-9][0-9]{0,8})", os.environ.get("OMP_NUM_THREADS", ""))
    count = int(asked[1]) if asked else min([_physical_cores(), *cgroups.cpu_quotas()])
    return min(count, _MOST_THREADS)


def usable_cpus() -> int:
    """With hyperthreads, which help work that often waits: compiling, or reading a file."""
    return min([len(os.sched_getaffinity(0)), *cgroups.cpu_quotas()])


def _physical_cores() -> int:
    """Hyperthreads share their core's vector units, so a second one adds only waiting."""
    cores = set()
    for cpu in os.sched_getaffinity(0):
        siblings = cgroups.ROOT / f"sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list"
        cores.add(cgroups.read_or_empty(siblings) or str(cpu))
    return len(cores)
