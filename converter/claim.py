"""Lock the temporary file that an output is written to, and remove those of killed runs."""

import glob
import os
import time
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from pathlib import Path

from filelock import lock_descriptor

from qpack.format_spec.base.digests import digest
from qpack.format_spec.base.input_file import InputFile
from qpack.system.files import open_to_write

_SECONDS_BETWEEN_TRIES = 0.05


def partial_path(path: Path) -> Path:
    """The temporary file for `path`. Its name is fixed, so all writers share one lock."""
    return path.with_name(f".qpack-{digest(os.fsencode(path.name))[:16]}.partial")


def claim(partial: Path, mode: int) -> int:
    """Open and lock the file, waiting for any other writer of the same output.

    The lock also covers the file's companions, whose names are its own and a further suffix.
    """
    while True:
        with ExitStack() as unless_claimed:
            fd = open_to_write(partial, mode)
            unless_claimed.callback(os.close, fd)
            if _lock(fd, partial):
                unless_claimed.pop_all()
                return fd
        # It is closed while waiting, since Windows may not free the name of a file that is open.
        time.sleep(_SECONDS_BETWEEN_TRIES)


def _lock(fd: int, partial: Path) -> bool:
    """False if another writer has the lock, or has just renamed or removed this very file."""
    with suppress(FileNotFoundError):
        is_locked = lock_descriptor(fd, blocking=False)
        return is_locked and os.path.samestat(os.fstat(fd), partial.stat())
    return False


def clear_companions(partial: Path, inputs: Sequence[InputFile], age: str = "new") -> None:
    """Remove the shards that a run wrote, or with the age "old", those that it moved aside."""
    for name in glob.glob(f"{partial.name}.{age}-*", root_dir=partial.parent):
        companion = partial.with_name(name)
        if not is_input(companion, inputs):
            companion.unlink()


def clear_leftovers(folder: Path, inputs: Sequence[InputFile]) -> None:
    """Remove the temporary files of killed runs. A live run holds its lock, so it is skipped."""
    for name in glob.glob(f".qpack-{'[0-9a-f]' * 16}.partial", root_dir=folder):
        partial = folder / name
        with suppress(OSError), ExitStack() as cleanup:
            fd = open_to_write(partial)
            cleanup.callback(os.close, fd)
            if _lock(fd, partial) and not is_input(partial, inputs):
                clear_companions(partial, inputs)
                partial.unlink()


def is_input(path: Path, inputs: Sequence[InputFile]) -> bool:
    found = path.stat() if path.exists() else None
    return found is not None and any(os.path.samestat(found, file.opened) for file in inputs)
