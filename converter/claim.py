"""Lock the temporary file that an output is written to, and remove those of killed runs."""

import fcntl
import glob
import os
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from pathlib import Path

from qpack.format_spec.base.digests import digest
from qpack.format_spec.base.input_file import InputFile


def partial_path(path: Path) -> Path:
    """The temporary file for `path`. Its name is fixed, so all writers share one lock."""
    return path.with_name(f".qpack-{digest(os.fsencode(path.name))[:16]}.partial")


def claim(partial: Path, mode: int) -> int:
    """Open and lock the file, waiting for any other writer of the same output.

    The lock also covers the file's companions, whose names are its own and a further suffix.
    """
    while True:
        with ExitStack() as unless_claimed:
            fd = os.open(partial, os.O_WRONLY | os.O_CREAT | os.O_NOFOLLOW, mode)
            unless_claimed.callback(os.close, fd)
            fcntl.flock(fd, fcntl.LOCK_EX)
            # The writer that we waited for may have renamed or removed this very file.
            with suppress(FileNotFoundError):
                if os.path.samestat(os.fstat(fd), partial.stat()):
                    unless_claimed.pop_all()
                    return fd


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
            fd = os.open(partial, os.O_WRONLY | os.O_NOFOLLOW | os.O_NONBLOCK)
            cleanup.callback(os.close, fd)
            fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
            if os.path.samestat(os.fstat(fd), partial.stat()) and not is_input(partial, inputs):
                clear_companions(partial, inputs)
                partial.unlink()


def is_input(path: Path, inputs: Sequence[InputFile]) -> bool:
    found = path.stat() if path.exists() else None
    return found is not None and any(os.path.samestat(found, file.opened) for file in inputs)
