"""Progress on stderr: a bar on a terminal, and an occasional line in a log."""

import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager

import rich.progress

from qpack.format_spec.base.sizes import format_size
from qpack.format_spec.base.workers import Progress
from .display import console, tell

_SECONDS_BETWEEN_LINES = 3.0


@contextmanager
def showing_progress(action: str) -> Iterator[Progress]:
    """Show progress, through a callback that takes the bytes done and the total bytes."""
    if not sys.stderr.isatty():
        yield _log_lines(action)
        return
    with rich.progress.Progress(
        action,
        rich.progress.BarColumn(),
        rich.progress.DownloadColumn(binary_units=True),
        rich.progress.TimeRemainingColumn(),
        console=console(stderr=True),
        transient=True,
        redirect_stdout=False,
    ) as bar:
        task = bar.add_task(action, total=None, visible=False)
        yield lambda done, total: bar.update(task, completed=done, total=total, visible=True)


def _log_lines(action: str) -> Progress:
    last = time.monotonic()

    def report(done: int, total: int) -> None:
        nonlocal last
        if (now := time.monotonic()) - last >= _SECONDS_BETWEEN_LINES:
            last = now
            tell(f"{action}: {format_size(done)} of {format_size(total)}")

    return report
