"""The limits that a container, Slurm or systemd puts on this process, in cgroups v1 or v2."""

import math
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from . import SYSTEM, System

ROOT = Path("/")
# Version 1 has no word for "no limit", and gives a number near 2**63.
_NO_LIMIT = 1 << 62


def cpu_quotas() -> Iterator[int]:
    """Each limit on CPU time, in cores."""
    for folder in _folders("cpu"):
        # Version 2 has the first file, and version 1 the other two.
        files = ("cpu.max", "cpu.cfs_quota_us", "cpu.cfs_period_us")
        numbers = " ".join(read_or_empty(folder / file) for file in files).split()
        if len(numbers) == 2 and numbers[0].isdigit():
            yield math.ceil(int(numbers[0]) / int(numbers[1]))


def memory_headrooms() -> Iterator[int]:
    """The bytes left under each limit on memory. Cached files give way, so they count as free."""
    for folder in _folders("memory"):
        limits = _numbers(folder, "memory.max", "memory.high", "memory.limit_in_bytes")
        if limits and min(limits) < _NO_LIMIT:
            used = sum(_numbers(folder, "memory.current", "memory.usage_in_bytes"))
            yield max(min(limits) - used + _cached_bytes(folder), 0)


def _cached_bytes(folder: Path) -> int:
    lines = read_or_empty(folder / "memory.stat").splitlines()
    counters = dict(line.split() for line in lines)
    # Version 1 counts a cgroup's descendants only under these longer names.
    prefix = "total_" if "total_active_file" in counters else ""
    return sum(int(counters.get(prefix + name, 0)) for name in ("active_file", "inactive_file"))


def _numbers(folder: Path, *files: str) -> list[int]:
    texts = (read_or_empty(folder / file).strip() for file in files)
    return [int(text) for text in texts if text.isdigit()]


def _folders(controller: str) -> Iterator[Path]:
    """This process's cgroup and all its ancestors, since a limit on any of them applies."""
    if SYSTEM is not System.LINUX:
        return
    for line in read_or_empty(ROOT / "proc/self/cgroup").splitlines():
        _, controllers, name = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            for group in (Path(name), *Path(name).parents):
                yield ROOT / "sys/fs/cgroup" / controllers / group.relative_to("/")


def read_or_empty(path: Path) -> str:
    with suppress(OSError):
        return path.read_text(encoding="utf-8", errors="replace")
    return ""
