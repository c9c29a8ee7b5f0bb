"""Notices when a model's file changes after the load, before its weights are used again."""

import os
import time
from collections.abc import Callable, Iterable, Sequence
from weakref import WeakValueDictionary

from qpack.format_spec.base.errors import DamageError
from qpack.format_spec.base.input_file import InputFile
from qpack.format_spec.base.workers import in_order

_SECOND = 10**9


class FileWatch:
    """A look at the file's size and times is enough, until one of those changes.

    A rename or a `touch` changes them too, so the bytes are then compared with their checksums, by
    `checks`. Make the watch before the load reads anything.
    """

    def __init__(self, file: InputFile, checks: Sequence[Callable[[], object]]) -> None:
        self._file, self._checks = file, checks
        self._trusted = _lasting_signs(file.status())

    def check(self) -> None:
        status = self._file.status()
        if _signs(status) == self._trusted:
            return
        # Reading the mapped pages of a file that was cut would kill the process with SIGBUS.
        if status.st_size != self._file.size:
            raise DamageError(
                f"{self._file.path} changed after it was loaded: it had {self._file.size:,} bytes, "
                f"and has {status.st_size:,}; load it again"
            )
        signs = _lasting_signs(status)
        for _ in in_order(self._checks):
            pass
        self._trusted = signs

    def cover(self, address: int) -> None:
        """Let `watches_at` find this watch, for torch operators, which know only addresses."""
        _WATCHES[address] = self

    def close(self) -> None:
        for address, watch in list(_WATCHES.items()):
            if watch is self:
                del _WATCHES[address]


_WATCHES: WeakValueDictionary[int, FileWatch] = WeakValueDictionary()


def watches_at(addresses: Iterable[int]) -> list[FileWatch]:
    return list(dict.fromkeys(filter(None, map(_WATCHES.get, addresses))))


def _signs(status: os.stat_result) -> tuple[int, ...]:
    return status.st_size, status.st_mtime_ns, status.st_ctime_ns


def _lasting_signs(status: os.stat_result) -> tuple[int, ...] | None:
    """None while another write could still get the same time: a file system's clock is coarse."""
    tick = _SECOND // 50 if status.st_ctime_ns % _SECOND else 2 * _SECOND
    return _signs(status) if abs(time.time_ns() - status.st_ctime_ns) > tick else None
