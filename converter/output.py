"""Output files that appear whole or not at all."""

import fcntl
import glob
import os
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from ..format_spec.base.digests import digest
from ..format_spec.base.errors import UsageError, os_errors
from ..format_spec.base.input_file import InputFile
from ..format_spec.base.limits import MIB

_WRITE_BACK_BYTES = 32 * MIB


class Output:
    """A file written under a temporary name, which only one process at a time can hold.

    The name follows from the final one, so two writers of one output take turns.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        self.position = self._written_back = 0
        self._partial = _partial_path(path)
        self._published = False
        with os_errors(f"write {path}"):
            self._fd = _claim(self._partial)

    def clear(self) -> None:
        """The writer that we waited for may have been killed."""
        with os_errors(f"write {self.path}"):
            os.ftruncate(self._fd, 0)

    def append(self, data: bytes | memoryview) -> None:
        self.write_at(self.position, data)
        self.position += len(data)
        if self.position - self._written_back >= _WRITE_BACK_BYTES:
            # Starts the disk now, so that the final fsync is short, and frees the pages that it
            # has finished with, so that a large output does not fill the page cache.
            with os_errors(f"write {self.path}"):
                os.posix_fadvise(self._fd, 0, self.position, os.POSIX_FADV_DONTNEED)
            self._written_back = self.position

    def write_at(self, offset: int, data: bytes | memoryview) -> None:
        left = memoryview(data)
        with os_errors(f"write {self.path}"):
            while left:
                count = os.pwrite(self._fd, left, offset)
                left, offset = left[count:], offset + count

    def sync(self) -> None:
        with os_errors(f"write {self.path}"):
            os.fsync(self._fd)

    def publish(self) -> None:
        with os_errors(f"write {self.path}"):
            self._partial.replace(self.path)
            self._published = True
            folder = os.open(self.path.parent, os.O_RDONLY)
            try:
                os.fsync(folder)
            finally:
                os.close(folder)

    def close(self) -> None:
        if not self._published:
            with suppress(OSError):
                self._partial.unlink()
        os.close(self._fd)


def _partial_path(path: Path) -> Path:
    return path.with_name(f".qpack-{digest(os.fsencode(path.name))[:16]}.partial")


def _claim(partial: Path) -> int:
    """Open and lock the file, waiting for any other writer of the same output."""
    while True:
        with ExitStack() as unless_claimed:
            fd = os.open(partial, os.O_WRONLY | os.O_CREAT | os.O_NOFOLLOW, 0o666)
            unless_claimed.callback(os.close, fd)
            fcntl.flock(fd, fcntl.LOCK_EX)
            # The writer that we waited for may have renamed or removed this very file.
            with suppress(FileNotFoundError):
                if os.path.samestat(os.fstat(fd), partial.stat()):
                    unless_claimed.pop_all()
                    return fd


def _clear_leftovers(folder: Path, inputs: Sequence[InputFile]) -> None:
    """Remove what killed runs left. A run that is alive holds its file's lock."""
    for name in glob.glob(f".qpack-{'[0-9a-f]' * 16}.partial", root_dir=folder):
        partial = folder / name
        with suppress(OSError), ExitStack() as cleanup:
            fd = os.open(partial, os.O_WRONLY | os.O_NOFOLLOW | os.O_NONBLOCK)
            cleanup.callback(os.close, fd)
            fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
            if os.path.samestat(os.fstat(fd), partial.stat()) and not _is_input(partial, inputs):
                partial.unlink()


def _is_input(path: Path, inputs: Sequence[InputFile]) -> bool:
    return path.exists() and any(os.path.samestat(path.stat(), file.opened) for file in inputs)


def check_destination(path: Path, inputs: Sequence[InputFile], force: bool) -> None:
    with os_errors(f"write {path}"):
        if path.exists() and not path.is_file():
            raise UsageError(f"{path} is a folder or a device; name a file to write")
        for target in (path, _partial_path(path)):
            if _is_input(target, inputs):
                raise UsageError(f"{target} is the input, which is never overwritten")
        if os.path.lexists(path) and not force:
            raise UsageError(f"{path} exists; pass --force (force=True in Python) to replace it")
        if not path.parent.is_dir():
            raise UsageError(f"cannot write {path}: the folder {path.parent} does not exist")


@contextmanager
def writing(
    paths: Sequence[Path], inputs: Sequence[InputFile], force: bool
) -> Iterator[list[Output]]:
    """Write files in one folder. No path changes until every one is complete and on disk."""

    def check_destinations() -> None:
        for path in paths:
            check_destination(path, inputs, force)

    _clear_leftovers(paths[0].parent, inputs)
    check_destinations()
    with ExitStack() as cleanup:
        outputs = []
        for path in paths:
            outputs.append(Output(path))
            cleanup.callback(outputs[-1].close)
            outputs[-1].clear()
        check_destinations()
        yield outputs
        for output in outputs:
            output.sync()
        for file in inputs:
            file.check_unchanged(strictly=True)
        check_destinations()
        for output in outputs:
            output.publish()
