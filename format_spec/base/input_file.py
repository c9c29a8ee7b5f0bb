"""An open input file, read by position from any thread."""

import io
import os
import stat
import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from qpack.system import files
from qpack.system.processes import at_fork
from .errors import DamageError, FormatError, QpackError, os_errors
from .paths import StrPath

_SIGNS_OF_CHANGE = ("st_size", "st_mtime_ns", "st_ctime_ns")

# Keeps a file open while its descriptor is copied. No child may inherit it from a busy thread.
_CLOSING = threading.RLock()
at_fork(before=_CLOSING.acquire, after_in_parent=_CLOSING.release, after_in_child=_CLOSING.release)


class InputFile:
    """A file to read. Without `stays_open` it is reopened for each read, so it must not move."""

    def __init__(self, path: StrPath, stays_open: bool = True) -> None:
        self.path = Path(path)
        self._closed = False
        with os_errors(f"read {self.path}"):
            # Checked first, since opening a pipe would wait for its writer.
            mode = self.path.stat().st_mode
            if not stat.S_ISREG(mode):
                kind = "a directory" if stat.S_ISDIR(mode) else "a pipe or device"
                raise FormatError(f"{self.path} is {kind}, not a GGUF or artifact file")
            self._file = io.FileIO(files.open_to_read(self.path))
            self.opened = os.fstat(self._file.fileno())
            self._reopen_at = None if stays_open else self.path.resolve()
        self.size = self.opened.st_size
        if not stays_open:
            self._file.close()

    @contextmanager
    def descriptor(self) -> Iterator[int]:
        """A private descriptor, so that a concurrent `close` cannot free its number for reuse."""
        with os_errors(f"read {self.path}"):
            with _CLOSING:
                if self._closed:
                    raise QpackError(f"{self.path} is closed")
                if self._reopen_at:
                    fd = files.open_to_read(self._reopen_at)
                else:
                    fd = os.dup(self._file.fileno())
            try:
                if self._reopen_at and not os.path.samestat(os.fstat(fd), self.opened):
                    raise DamageError(f"{self.path} was replaced while it was being read")
                yield fd
            finally:
                os.close(fd)

    def close(self) -> None:
        with _CLOSING:
            self._closed = True
            self._file.close()

    def read_into(self, out: memoryview, offset: int) -> None:
        self.read_scattered([(out, offset)])

    def read_scattered(self, reads: Iterable[tuple[memoryview, int]]) -> None:
        """Fill each buffer from its offset."""
        with self.descriptor() as fd:
            for out, offset in reads:
                self._fill(fd, out, offset)

    def _fill(self, fd: int, out: memoryview, offset: int) -> None:
        while out.nbytes:
            count = files.read_at(fd, out, offset)
            if count == 0:
                raise DamageError(f"{self.path} changed while it was being read: it shrank")
            out = out[count:]
            offset = offset + count

    def read(self, offset: int, nbytes: int) -> bytes:
        out = bytearray(nbytes)
        self.read_into(memoryview(out), offset)
        return bytes(out)

    def status(self) -> os.stat_result:
        """The file's `fstat`. It takes no lock on an open file, since every CPU matmul calls it."""
        if files.READERS_KEEP_WRITERS_OUT and not self._file.closed:
            # It cannot have changed, and Windows is slow to answer.
            return self.opened
        try:
            return os.fstat(self._file.fileno())
        except (ValueError, OSError):
            with self.descriptor() as fd:
                return os.fstat(fd)

    def check_unchanged(self) -> None:
        """Raise if the file has changed. The ctime reveals a restored mtime, and also a rename."""
        now = self.status()
        if any(getattr(now, key) != getattr(self.opened, key) for key in _SIGNS_OF_CHANGE):
            raise DamageError(f"{self.path} changed while it was being read; try again")
