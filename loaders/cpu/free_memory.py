"""How much more memory this process can take before the system would kill it."""

import psutil

from qpack.format_spec.base.errors import DeviceError
from qpack.format_spec.base.sizes import format_size
from qpack.system import cgroups


def available_memory() -> int:
    """The bytes of RAM that are free or hold only cached files, within every cgroup's limit."""
    return min([int(psutil.virtual_memory().available), *cgroups.memory_headrooms()])


def require_memory(nbytes: int, purpose: str) -> None:
    """Raise unless `nbytes` more are available. `purpose` is a noun, such as "the KV cache".

    Linux grants an allocation that it has no memory for, and kills the process that then fills it.
    """
    available = available_memory()
    if nbytes > available:
        is_limited = available in cgroups.memory_headrooms()
        where = " under this process's cgroup limit" if is_limited else ""
        raise DeviceError(
            f"not enough memory for {purpose}: it needs {format_size(nbytes)}, and "
            f"{format_size(available)} is available{where}"
        )
