"""Write an output file atomically: it appears complete or not at all."""

import os
import stat
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from pathlib import Path

from qpack.format_spec.base.errors import UsageError, option, os_errors
from qpack.format_spec.base.input_file import InputFile
from qpack.format_spec.base.limits import MIB
from qpack.format_spec.base.paths import StrPath, as_path
from qpack.system import files
from .claim import claim, clear_leftovers, is_input, partial_path

_WRITE_BACK_BYTES = 32 * MIB


class Output:
    """A locked temporary file, `partial`, that will be renamed to `path`.

    It gets the permissions of the file that it replaces before anything is written to it.
    """

    def __init__(self, path: Path, partial: Path) -> None:
        self.path = path
        self.partial = partial
        self.position = self._written_back = 0
        with os_errors(f"write {path}"):
            self._old = path.stat() if path.exists() else None
            self._fd = claim(partial, 0o600 if self._old else 0o666)

    def start(self) -> None:
        """Empty the file, in case a killed writer left data, and set its owner and mode."""
        with os_errors(f"write {self.path}"):
            os.ftruncate(self._fd, 0)
            if self._old:
                files.copy_owner(self._fd, self._old)
            # Taking the lock needs the right to write.
            self.keep_mode(adding=stat.S_IWUSR)

    def keep_mode(self, adding: int = 0) -> None:
        if self._old:
            files.copy_mode(self._fd, self._old, adding)

    def append(self, data: bytes | memoryview) -> None:
        self.write_at(self.position, data)
        self.position += len(data)
        if self.position - self._written_back >= _WRITE_BACK_BYTES:
            with os_errors(f"write {self.path}"):
                files.start_write_back(self._fd, self.position)
            self._written_back = self.position

    def write_at(self, offset: int, data: bytes | memoryview) -> None:
        left = memoryview(data)
        with os_errors(f"write {self.path}"):
            while left:
                count = files.write_at(self._fd, left, offset)
                left = left[count:]
                offset = offset + count

    def sync(self) -> None:
        with os_errors(f"write {self.path}"):
            files.sync(self._fd)

    def discard(self) -> None:
        """Remove the temporary file, unless it was renamed: the name may now be another's."""
        with suppress(OSError):
            if os.path.samestat(os.fstat(self._fd), self.partial.stat()):
                self.partial.unlink()

    def close(self) -> None:
        os.close(self._fd)


def file_to_write(output: StrPath) -> Path:
    """The output's path. Refuses a folder's name, whose final slash `Path` would drop."""
    path = as_path(output, "the output")
    name = os.fsdecode(output)
    if os.path.basename(name) in ("", ".", ".."):
        raise UsageError(f"{name!r} is a folder; name a file to write")
    return path


def check_destination(path: Path, inputs: Sequence[InputFile], force: bool) -> None:
    with os_errors(f"write {path}"):
        if path.exists() and not path.is_file():
            raise UsageError(f"{path} is a folder or a device; name a file to write")
        for target in (path, partial_path(path)):
            if is_input(target, inputs):
                raise UsageError(f"{target} is the input, which is never overwritten")
        if os.path.lexists(path) and not force:
            raise UsageError(f"{path} exists; pass {option('force', True)} to replace it")
        if not path.parent.is_dir():
            raise UsageError(f"cannot write {path}: the folder {path.parent} does not exist")


def require_replaceable(path: Path) -> None:
    """So that a file that is open elsewhere is reported before the work, and not after it."""
    with os_errors(f"write {path}"):
        if path.exists():
            files.require_replaceable(path)


@contextmanager
def claiming(path: Path, inputs: Sequence[InputFile], force: bool) -> Iterator[Output]:
    """Wait for any other writer of `path`, and leave no partial file behind."""
    clear_leftovers(path.parent, inputs)
    check_destination(path, inputs, force)
    with closing(Output(path, partial_path(path))) as output:
        try:
            output.start()
            check_destination(path, inputs, force)
            require_replaceable(path)
            yield output
        finally:
            output.discard()


@contextmanager
def writing(path: Path, inputs: Sequence[InputFile], force: bool) -> Iterator[Output]:
    """Give an output that replaces `path` only once it is complete and synced to disk."""
    with claiming(path, inputs, force) as output:
        yield output
        output.sync()
        for file in inputs:
            file.check_unchanged()
        check_destination(path, inputs, force)
        with os_errors(f"write {path}"):
            files.replace(output.partial, path)
            output.keep_mode()
            files.sync_folder(path.parent)
