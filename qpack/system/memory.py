"""Mapping files and fresh memory."""

import mmap
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

# Linux's value, which the mmap module has only from Python 3.13 on.
_MAP_NORESERVE = 0x4000


def map_file(fd: int, nbytes: int, must_be_writable: bool) -> mmap.mmap:
    """Pages that never change the file. Raises ValueError if the file is shorter."""
    if sys.platform == "linux":
        return _in_huge_pages(mmap.mmap(fd, nbytes, mmap.MAP_PRIVATE | _MAP_NORESERVE))
    elif sys.platform == "win32" and not must_be_writable:
        # Windows would reserve memory for every page that could be copied on write.
        return mmap.mmap(fd, nbytes, access=mmap.ACCESS_READ)
    else:
        return mmap.mmap(fd, nbytes, access=mmap.ACCESS_COPY)


def weight_memory(nbytes: int) -> mmap.mmap:
    """Private, zeroed memory, in huge pages where the system gives them."""
    if sys.platform == "win32":
        return mmap.mmap(-1, nbytes)
    else:
        return _in_huge_pages(mmap.mmap(-1, nbytes, mmap.MAP_PRIVATE))


def _in_huge_pages(pages: mmap.mmap) -> mmap.mmap:
    """Each token reads all the weights, so small pages would miss the TLB every 4 KiB."""
    if sys.platform == "linux":
        with suppress(OSError):
            pages.madvise(mmap.MADV_HUGEPAGE)
    return pages


def keep_from_children(pages: mmap.mmap) -> None:
    """A forked child will not have these pages."""
    if sys.platform == "linux":
        pages.madvise(mmap.MADV_DONTFORK)


@contextmanager
def turn_to_allocate() -> Iterator[None]:
    """One process at a time, so that each sees how much memory the earlier ones have left."""
    # It is slow to import, and only offloading needs it here.
    import filelock

    if sys.platform == "linux":
        # Every user's process can open this file, so it serves as a lock for the whole machine.
        with open("/proc/meminfo", "rb") as file:
            filelock.lock_descriptor(file.fileno())
            yield
    else:
        with filelock.FileLock(Path(tempfile.gettempdir(), "qpack-memory.lock")):
            yield
