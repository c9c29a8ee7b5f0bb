"""Notices when a model's file changes after the load, before any result of its weights is used."""

from collections.abc import Callable, Iterable, Sequence
from weakref import WeakValueDictionary

from qpack.format_spec.base.errors import DamageError
from qpack.format_spec.base.input_file import InputFile
from qpack.format_spec.base.workers import in_order
from qpack.loaders.core.file_signs import Signs
from .loading.mapped_file import MappedFile


class FileWatch:
    """A look at the file's size and times is enough, until one of those changes.

    A rename or a `touch` changes them too, so the bytes are then compared with their checksums, by
    `checks`. Make the watch before the load reads anything.
    """

    def __init__(
        self, file: InputFile, checks: Sequence[Callable[[], object]], mapped: MappedFile | None
    ) -> None:
        self._file = file
        self._checks = checks
        self._mapped = mapped
        signs = Signs.of(file.status())
        self._trusted = signs if signs.are_lasting() else None

    def check(self, since: int | None = None) -> int:
        """Raise a DamageError unless the file has the bytes that were loaded.

        Call it before kernels read the weights, and again before their result is used. It returns
        the time of the last write. Given that as `since`, the second call also refuses a file that
        was written to and is whole again, which `Reading` arranges.
        """
        mapped = self._mapped
        signs = Signs.of(self._file.status())
        if signs.size != self._file.size:
            raise self._damage(f"it had {self._file.size:,} bytes, and has {signs.size:,}")
        if mapped and mapped.has_faulted():
            raise self._damage("it was cut, or its disk failed, while it was being read")
        if signs != self._trusted:
            are_lasting = signs.are_lasting()
            for _ in in_order(self._checks):
                pass
            self._trusted = signs if are_lasting else None
        if mapped and since not in (None, signs.modified):
            raise self._damage("it was written to while it was being read")
        return signs.modified

    def _damage(self, how: str) -> DamageError:
        return DamageError(f"{self._file.path} changed after it was loaded: {how}; load it again")

    def cover(self, address: int) -> None:
        """Let `watches_at` find this watch, for torch operators, which know only addresses."""
        _WATCHES[address] = self

    def close(self) -> None:
        self._mapped = None
        for address, watch in list(_WATCHES.items()):
            if watch is self:
                del _WATCHES[address]


_WATCHES: WeakValueDictionary[int, FileWatch] = WeakValueDictionary()


def watches_at(addresses: Iterable[int]) -> list[FileWatch]:
    return list(dict.fromkeys(filter(None, map(_WATCHES.get, addresses))))


class Reading:
    """Read weights inside this block. It raises if their files change before it or during it.

    It keeps `memory` alive meanwhile. Each matmul has one, and a generator would cost it more.
    """

    def __init__(self, watches: Iterable[FileWatch], memory: object = None) -> None:
        self._watches = watches
        self._memory = memory

    def __enter__(self) -> None:
        self._before = [(watch, watch.check()) for watch in self._watches]

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        if error_type is None:
            for watch, modified in self._before:
                watch.check(since=modified)
