"""Write a split model's shards, so that a folder never holds a mix of old and new ones."""

import os
import signal
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from pathlib import Path

from qpack.format_spec.base.errors import QpackError, os_errors
from qpack.format_spec.base.input_file import InputFile
from qpack.system import files
from .claim import clear_companions
from .output import Output, check_destination, claiming, require_replaceable


def write_shards(
    paths: Sequence[Path],
    inputs: Sequence[InputFile],
    force: bool,
    fill: Callable[[int, Output], None],
) -> None:
    """Write each shard with `fill(index, output)`, one at a time, under the first shard's lock."""

    def check_destinations() -> None:
        for path in paths:
            check_destination(path, inputs, force)
            require_replaceable(path)

    with claiming(paths[0], inputs, force) as lock, os_errors(f"write {paths[0].parent}"):
        new, old = (
            [Path(f"{lock.partial}.{age}-{index + 1}") for index in range(len(paths))]
            for age in ("new", "old")
        )
        clear_companions(lock.partial, inputs)
        check_destinations()
        try:
            for index, path in enumerate(paths):
                with closing(Output(path, new[index])) as output:
                    output.start()
                    fill(index, output)
                    output.keep_mode()
                    output.sync()
            for file in inputs:
                file.check_unchanged()
            check_destinations()
            with _interrupts_deferred():
                away = [move for move in zip(paths, old, strict=True) if os.path.lexists(move[0])]
                _rename_all_or_none([away, list(zip(new, paths, strict=True))], paths[0].parent)
                clear_companions(lock.partial, inputs, "old")
        except BaseException:
            with _interrupts_deferred(), suppress(OSError):
                clear_companions(lock.partial, inputs)
            raise


def _rename_all_or_none(stages: Sequence[Sequence[tuple[Path, Path]]], folder: Path) -> None:
    """Do the renames stage by stage, and roll them all back on failure.

    All old shards move away before a new one arrives, so a kill leaves gaps but never a mix.
    """
    begun = []
    try:
        for moves in stages:
            for source, target in moves:
                begun.append((source, target))
                files.replace(source, target)
            files.sync_folder(folder)
    except BaseException:
        try:
            for source, target in reversed(begun):
                if os.path.lexists(target):
                    files.replace(target, source)
        except OSError as error:
            raise QpackError(
                f"cannot write {folder}, nor put its old shards back: {error.strerror}; "
                "they are its files .qpack-*.old-NUMBER"
            ) from error
        raise


@contextmanager
def _interrupts_deferred() -> Iterator[None]:
    """Delay Ctrl-C until the block ends. Only the main thread receives it or can set a handler."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    pending: list[int] = []
    previous = signal.signal(signal.SIGINT, lambda number, _: pending.append(number))
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, previous)
        if pending:
            signal.raise_signal(signal.SIGINT)
