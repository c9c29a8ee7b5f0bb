"""A limit on the memory of a child process."""

import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import psutil

if sys.platform == "linux":
    import resource

_SECONDS_BETWEEN_LOOKS = 0.005


class MemoryLimit:
    """Keeps another process from growing far beyond the size that it has now.

    Linux refuses its allocations. Elsewhere it is watched, and killed, which `has_killed` tells.
    """

    def __init__(self, pid: int) -> None:
        self._process = psutil.Process(pid)
        self._at_start = self._process.memory_info()
        self.has_killed = False

    @contextmanager
    def allowing(self, growth: int) -> Iterator[None]:
        if sys.platform == "linux":
            inherited, hard = resource.getrlimit(resource.RLIMIT_AS)
            most = self._at_start.vms + growth
            if inherited != resource.RLIM_INFINITY:
                most = min(most, inherited)
            with suppress(ProcessLookupError):
                resource.prlimit(self._process.pid, resource.RLIMIT_AS, (most, hard))
            yield
        else:
            is_done = threading.Event()
            watcher = threading.Thread(target=self._watch, args=(growth, is_done), daemon=True)
            watcher.start()
            try:
                yield
            finally:
                is_done.set()
                watcher.join()

    def _watch(self, growth: int, is_done: threading.Event) -> None:
        with suppress(psutil.NoSuchProcess):
            while not is_done.wait(_SECONDS_BETWEEN_LOOKS):
                if self._process.memory_info().rss > self._at_start.rss + growth:
                    self.has_killed = True
                    self._process.kill()
                    return
