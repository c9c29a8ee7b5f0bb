"""The CPUs that this process may run on, and the cores that they belong to."""

import os

from . import cgroups
from .torch_threads import cpus_of_bound_threads


def allowed_cpus() -> set[int]:
    return os.sched_getaffinity(0) | cpus_of_bound_threads()


def performance_cores() -> int:
    """How many physical cores the allowed CPUs have, without a hybrid CPU's efficiency cores.

    Hyperthreads share their core's vector units, and a slow core is the last to end each job, so
    either adds mostly waiting.
    """
    cpus = allowed_cpus()
    fast = cpus - _efficiency_cpus(cpus) or cpus
    return len({_of_cpu(cpu, "topology/thread_siblings_list") or cpu for cpu in fast})


def _efficiency_cpus(cpus: set[int]) -> set[int]:
    """Linux lists Intel's, and gives Arm's cores a capacity."""
    found: set[int] = set()
    for span in cgroups.read_or_empty(cgroups.ROOT / "sys/devices/cpu_atom/cpus").split(","):
        if ends := [int(end) for end in span.split("-") if end.strip()]:
            found.update(range(ends[0], ends[-1] + 1))
    capacities = {cpu: int(_of_cpu(cpu, "cpu_capacity") or 0) for cpu in cpus}
    largest = max(capacities.values())
    return found | {cpu for cpu, capacity in capacities.items() if capacity < largest / 2}


def _of_cpu(cpu: int, name: str) -> str:
    return cgroups.read_or_empty(cgroups.ROOT / f"sys/devices/system/cpu/cpu{cpu}" / name)
