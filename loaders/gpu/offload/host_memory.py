"""Pinned host memory for weights, refused up front if the host cannot spare it."""

import fcntl
import os
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import numpy as np

from qpack.format_spec.base.digests import Bytes
from qpack.format_spec.base.errors import DeviceError
from qpack.format_spec.base.sizes import format_size
from qpack.loaders.cpu.loading.memory import weight_memory
from qpack.loaders.gpu.runtime.device import Allocation, Device

MEMINFO, CGROUP = Path("/proc/meminfo"), Path("/sys/fs/cgroup")
# A container's limit, and the line of memory.stat for what it cannot drop: for cgroups v2 and v1.
_CGROUP_FILES = (("memory.max", "anon"), ("memory/memory.limit_in_bytes", "total_rss"))


def pinnable_bytes() -> int:
    return max(min(_limits()), 0)


def _limits() -> Iterator[int]:
    facts = MEMINFO.read_text()
    yield 1024 * _number(facts, "MemAvailable:")
    # WSL pins at most half of its memory.
    if "microsoft" in os.uname().release.lower():
        yield 1024 * _number(facts, "MemTotal:") // 2
    for name, used in _CGROUP_FILES:
        with suppress(OSError, ValueError):
            stats = (CGROUP / name).with_name("memory.stat").read_text()
            yield int((CGROUP / name).read_text()) - _number(stats, used)


def _number(text: str, name: str) -> int:
    return sum(map(int, re.findall(rf"(?m)^{name} +(\d+)", text)))


def pin(gpu: Device, nbytes: int, purpose: str) -> tuple[Bytes, Allocation]:
    """Zeroed host memory, and its mapping on the GPU.

    It is anonymous memory: not every driver can map a file, and CuPy's pinned pool would round the
    size up to a power of two.
    """
    with MEMINFO.open() as turn:
        # Ranks take turns, so that each sees what the earlier ones have pinned.
        fcntl.flock(turn, fcntl.LOCK_EX)
        return _pin(gpu, nbytes, purpose)


def _pin(gpu: Device, nbytes: int, purpose: str) -> tuple[Bytes, Allocation]:
    available = pinnable_bytes()
    sizes = (
        f"{purpose} needs {format_size(nbytes)} ({nbytes:,} bytes) of pinned host memory for the "
        f"weights that are not on the GPU, and {format_size(available)} ({available:,} bytes) is "
        "available"
    )
    if nbytes > available:
        raise DeviceError(f"out of host memory: {sizes}")
    try:
        memory = np.frombuffer(weight_memory(nbytes), np.uint8)
        return memory, gpu.map_host(memory)
    except (OSError, DeviceError) as error:
        raise DeviceError(f"{sizes}, but it cannot be pinned: {error}") from error
