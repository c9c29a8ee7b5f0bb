"""The signs by which a write to a file shows, without reading it."""

import os
import time
from typing import NamedTuple

_SECOND = 10**9


class Signs(NamedTuple):
    size: int
    modified: int
    changed: int

    @staticmethod
    def of(status: os.stat_result) -> "Signs":
        return Signs(status.st_size, status.st_mtime_ns, status.st_ctime_ns)

    def are_lasting(self) -> bool:
        """False while another write could still get the same time: a file's clock is coarse."""
        tick = _SECOND // 50 if self.changed % _SECOND else 2 * _SECOND
        return abs(time.time_ns() - self.changed) > tick
