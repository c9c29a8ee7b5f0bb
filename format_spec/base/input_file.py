"""An open input file, read by position from any thread, and recognised by its content."""

import os
import stat
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TypeAlias

from .errors import DamageError, FormatError, QpackError, UsageError, os_errors

StrPath: TypeAlias = str | os.PathLike[str]

_HEAD_BYTES = 256
_SIGNS_OF_CHANGE = ("st_size", "st_mtime_ns", "st_ctime_ns")
# Either mark is enough, so that an artifact with one damaged byte is still recognised.
_ARTIFACT_MARKS = (b'{"__metadata__":{"qpack.digest":"', b'","qpack.manifest":"')

# Keeps a file open while its descriptor is copied. No child may inherit it from a busy thread.
_CLOSING = threading.RLock()
os.register_at_fork(
    before=_CLOSING.acquire, after_in_parent=_CLOSING.release, after_in_child=_CLOSING.release
)


def as_path(given: object, what: str) -> Path:
    try:
        encoded = os.fsencode(given)  # type: ignore[arg-type]
    except (TypeError, UnicodeEncodeError):
        raise UsageError(f"{what} must be a path, not {given!r}") from None
    if b"\0" in encoded:
        raise UsageError(f"{what} is {given!r}, but no path can hold a NUL")
    return Path(os.fsdecode(encoded))


class InputFile:
    """A file to read. Without `stays_open` it is reopened for each read, so it must not move."""

    def __init__(self, path: StrPath, stays_open: bool = True) -> None:
        self.path = Path(path)
        self._closed = False
        with os_errors(f"read {self.path}"):
            # Checked first, since opening a pipe would wait for its writer.
            if not stat.S_ISREG(mode := self.path.stat().st_mode):
                kind = "a directory" if stat.S_ISDIR(mode) else "a pipe or device"
                raise FormatError(f"{self.path} is {kind}, not a GGUF or artifact file")
            self._file = self.path.open("rb", buffering=0)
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
                    fd = os.open(self._reopen_at, os.O_RDONLY | os.O_NONBLOCK)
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
        with self.descriptor() as fd:
            while out.nbytes:
                count = os.preadv(fd, [out], offset)
                if count == 0:
                    raise DamageError(f"{self.path} changed while it was being read: it shrank")
                out, offset = out[count:], offset + count

    def read(self, offset: int, nbytes: int) -> bytes:
        out = bytearray(nbytes)
        self.read_into(memoryview(out), offset)
        return bytes(out)

    def status(self) -> os.stat_result:
        """The file's `fstat`. It takes no lock on an open file, since every CPU matmul calls it."""
        with suppress(ValueError, OSError):
            return os.fstat(self._file.fileno())
        with self.descriptor() as fd:
            return os.fstat(fd)

    def check_unchanged(self) -> None:
        """Raise if the file has changed. The ctime reveals a restored mtime, and also a rename."""
        now = self.status()
        if any(getattr(now, key) != getattr(self.opened, key) for key in _SIGNS_OF_CHANGE):
            raise DamageError(f"{self.path} changed while it was being read; try again")

    @property
    def head(self) -> bytes:
        return self.read(0, min(self.size, _HEAD_BYTES))

    @property
    def is_artifact(self) -> bool:
        head = self.head
        return not head.startswith(b"GGUF") and any(mark in head for mark in _ARTIFACT_MARKS)

    def describe_foreign(self) -> str:
        """Why a file without GGUF's magic is refused, and what to do about it."""
        head = self.head
        if not head:
            return "the file is empty; download or copy it again"
        if b"GGUF".startswith(head):
            return f"truncated: {self.size} bytes found, at least 24 needed; download it again"
        return f"not a GGUF file{self._guess_format(head)}"

    def _guess_format(self, head: bytes) -> str:
        text = head.removeprefix(b"\xef\xbb\xbf").lstrip().lower()
        if self.is_artifact:
            return ": it is a qpack artifact; `qpack unpack` gives back its GGUF"
        if text.startswith(b"version https://git-lfs"):
            return ": it is a Git LFS pointer; run `git lfs pull` to fetch the model"
        if text.startswith((b"<!doctype html", b"<html", b"<head", b"<!--")):
            return (
                ": it is an HTML page; download the model by its direct link, signed in if need be"
            )
        if head.startswith((b"lmgg", b"fmgg", b"tjgg")):
            return ": it is in the older GGML format; use llama.cpp's convert_llama_ggml_to_gguf.py"
        if head[8:10] == b'{"':
            return ": it looks like safetensors; use llama.cpp's convert_hf_to_gguf.py"
        if head.startswith((b"PK\3\4", b"\x1f\x8b", b"\x28\xb5\x2f\xfd", b"\xfd7zXZ")):
            return ": it is an archive or a PyTorch checkpoint; extract or convert it first"
        return f": it starts with {head[:4]!r}, not b'GGUF'"
