"""How many threads the CPU's kernels use."""

import os
import re

from qpack.format_spec.base.errors import bad_value
from qpack.format_spec.base.sizes import whole_number
from qpack.system import cgroups
from qpack.system.processor import allowed_cpus, performance_cores
from .machine.torch_threads import cpus_of_bound_threads

# MOST_THREADS in job.h.
_MOST_THREADS = 1024


def thread_count(given: object = None) -> int:
    """By default $OMP_NUM_THREADS, or else the performance cores that this process may use."""
    if given is not None:
        count = whole_number("threads", given)
        if not 1 <= count <= _MOST_THREADS:
            raise bad_value("threads", count, f"from 1 to {_MOST_THREADS}")
        return count
    asked = re.match(r"\s*([1-9][0-9]{0,8})", os.environ.get("OMP_NUM_THREADS", ""))
    if asked:
        return min(int(asked[1]), _MOST_THREADS)
    return min(performance_cores(_own_cpus()), _MOST_THREADS, *cgroups.cpu_quotas())


def usable_cpus() -> int:
    """With hyperthreads, which help work that often waits: compiling, or reading a file."""
    return min([len(_own_cpus()), *cgroups.cpu_quotas()])


def _own_cpus() -> set[int]:
    return allowed_cpus() | cpus_of_bound_threads()
