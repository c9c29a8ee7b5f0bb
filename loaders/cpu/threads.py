"""How many threads the CPU's kernels use."""

import os
import re

from qpack.format_spec.base.errors import bad_value
from qpack.format_spec.base.sizes import whole_number
from .machine import cgroups
from .machine.cores import allowed_cpus, performance_cores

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
    count = int(asked[1]) if asked else min([performance_cores(), *cgroups.cpu_quotas()])
    return min(count, _MOST_THREADS)


def usable_cpus() -> int:
    """With hyperthreads, which help work that often waits: compiling, or reading a file."""
    return min([len(allowed_cpus()), *cgroups.cpu_quotas()])
