"""Global memory: separate regions at their real host addresses."""

import bisect
import ctypes
import mmap
from operator import attrgetter

import numpy as np

from . import native
from .errors import Fault

WIDEST_ACCESS = 16
ALLOCATION_ALIGNMENT = 256
_MAP_NORESERVE = getattr(mmap, "MAP_NORESERVE", 0x4000)  # Python names it from 3.13 on.
_start_of = attrgetter("start")


def _lazy_zeros(nbytes: int) -> np.ndarray:
    flags = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | _MAP_NORESERVE
    return np.frombuffer(mmap.mmap(-1, max(nbytes, 1), flags=flags), np.uint8)[:nbytes]


class _Region:
    """The bytes from `start` to `end`. `storage` owns them, unless they are foreign."""

    def __init__(self, start: int, nbytes: int, written: bool, storage: np.ndarray | None = None):
        self.start = start
        self.end = start + nbytes
        self.storage = storage
        self.bytes = np.frombuffer((ctypes.c_char * nbytes).from_address(start), np.uint8)
        self.written = None if written else _lazy_zeros(nbytes)
        self.bytes_read: ctypes.c_uint64 | None = None

    def span(self, address: int, nbytes: int) -> slice:
        return slice(address - self.start, address - self.start + nbytes)

    def describe(self, address: int) -> str:
        return f"offset {address - self.start} of {self.end - self.start} bytes at {self.start:#x}"


class Memory:
    """Everything that a kernel may touch through a global pointer."""

    def __init__(self):
        self._regions: list[_Region] = []  # Disjoint, and sorted by address.
        self._bus_bytes = ctypes.c_uint64()

    def allocate(self, nbytes: int) -> int:
        """Reserve unwritten bytes. Pages cost nothing until they are touched."""
        # The margins keep a small overrun from landing in a neighbour.
        storage = _lazy_zeros(ALLOCATION_ALIGNMENT + nbytes + mmap.PAGESIZE)
        address = storage.ctypes.data + ALLOCATION_ALIGNMENT
        # Any foreign mapping here is stale, since the system has handed out its pages again.
        self._regions[self._overlapping(storage.ctypes.data, storage.size)] = [
            _Region(address, nbytes, written=False, storage=storage)
        ]
        return address

    def map_host(self, memory: np.ndarray) -> int:
        """Admit pinned host memory. As under WSL, kernels reach it only at another address."""
        region = self._region_holding(self.allocate(memory.size), memory.size)
        region.bytes = memory
        region.written = None
        region.bytes_read = self._bus_bytes
        return region.start

    @property
    def bus_bytes(self) -> int:
        """What kernels have read of host memory so far, in whole sectors for each request."""
        return self._bus_bytes.value

    def release(self, address: int) -> None:
        """Forget the allocation or mapping that starts at `address`."""
        index = bisect.bisect_left(self._regions, address, key=_start_of)
        if index == len(self._regions) or self._regions[index].start != address:
            raise Fault(f"release of {address:#x}, where no region starts")
        del self._regions[index]

    def map(self, address: int, nbytes: int, written: bool = True) -> None:
        """Admit host memory that the caller keeps alive, in place of mappings that it overlaps."""
        address = int(address)
        nbytes = int(nbytes)
        if nbytes == 0:
            return
        overlapping = self._overlapping(address, nbytes)
        if any(region.storage is not None for region in self._regions[overlapping]):
            self._region_holding(address, nbytes)  # Part of an allocation is admitted already.
        else:
            self._regions[overlapping] = [_Region(address, nbytes, written)]

    def write(self, address: int, data: np.ndarray) -> None:
        if data.dtype != np.uint8:
            raise TypeError(f"expected uint8, not {data.dtype}")
        if data.size:
            region = self._region_holding(int(address), data.size)
            span = region.span(int(address), data.size)
            region.bytes[span] = data.reshape(-1)
            if region.written is not None:
                region.written[span] = 1

    def read(self, address: int, nbytes: int) -> np.ndarray:
        if nbytes == 0:
            return np.empty(0, np.uint8)
        region = self._region_holding(int(address), int(nbytes))
        span = region.span(int(address), int(nbytes))
        if region.written is not None and not region.written[span].all():
            first = int(address) + int(region.written[span].argmin())
            raise Fault(f"read of unwritten global memory at {region.describe(first)}")
        return region.bytes[span].copy()

    def for_core(self, address: int, nbytes: int) -> native.Region:
        region = self._region_holding(address, nbytes)
        written = 0 if region.written is None else region.written.ctypes.data
        counter = 0 if region.bytes_read is None else ctypes.addressof(region.bytes_read)
        return native.Region(region.start, region.end, region.bytes.ctypes.data, written, counter)

    def _region_holding(self, address: int, nbytes: int) -> _Region:
        index = bisect.bisect_right(self._regions, address, key=_start_of) - 1
        if index >= 0 and address + nbytes <= self._regions[index].end:
            return self._regions[index]
        message = f"out-of-bounds global access of {nbytes} bytes at {address:#x}"
        if self._regions:
            nearest = min(self._regions, key=lambda r: max(r.start - address, address - r.end))
            message += f" ({nearest.describe(address)})"
        raise Fault(message)

    def _overlapping(self, address: int, nbytes: int) -> slice:
        first = bisect.bisect_right(self._regions, address, key=attrgetter("end"))
        return slice(first, bisect.bisect_left(self._regions, address + nbytes, key=_start_of))
