"""Progress on stderr: a bar on a terminal, and an occasional line in a log."""

import math
import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from qpack.format_spec.base.errors import printable
from qpack.format_spec.base.sizes import format_size
from qpack.format_spec.base.workers import Progress
from qpack.system.console import is_terminal
from .display import console, counted, tell

_SECONDS_BETWEEN_LINES = 3.0
_SECONDS_BEFORE_A_BAR = 0.5
_SECONDS_BETWEEN_DRAWS = 0.1


@contextmanager
def showing_progress(
    action: str, unit: str | None = None, long_total: float = math.inf
) -> Iterator[Progress]:
    """Show progress, through a callback that takes the bytes, or `unit`s, done and their total.

    Work with a total of `long_total` or more gets its bar at once.
    """
    if not is_terminal(sys.stderr):
        yield _log_lines(action, unit)
        return
    with ExitStack() as cleanup:
        draw: Progress | None = None
        due = time.monotonic() + _SECONDS_BEFORE_A_BAR

        def report(done: int, total: int) -> None:
            nonlocal draw, due
            now = time.monotonic()
            if now >= due or (draw is None and total >= long_total):
                due = now + _SECONDS_BETWEEN_DRAWS
                draw = draw or cleanup.enter_context(_bar(action, unit))
                draw(done, total)

        yield report


@contextmanager
def _bar(action: str, unit: str | None) -> Iterator[Progress]:
    """It has no thread of its own, which the system might refuse."""
    # rich is slow to import, and short work shows no bar.
    import rich.progress

    with rich.progress.Progress(
        rich.progress.TextColumn("{task.description}", markup=False),
        rich.progress.BarColumn(),
        rich.progress.MofNCompleteColumn()
        if unit
        else rich.progress.DownloadColumn(binary_units=True),
        rich.progress.TimeRemainingColumn(),
        console=console(stderr=True),
        auto_refresh=False,
        transient=True,
        redirect_stdout=False,
    ) as bar:
        task = bar.add_task(printable(action), total=None, visible=False)
        yield lambda done, total: bar.update(
            task, completed=done, total=total, visible=True, refresh=True
        )


def _log_lines(action: str, unit: str | None) -> Progress:
    last = time.monotonic()

    def report(done: int, total: int) -> None:
        nonlocal last
        if (now := time.monotonic()) - last >= _SECONDS_BETWEEN_LINES:
            last = now
            if unit:
                tell(f"{action}: {done:,} of {counted(total, unit)}")
            else:
                tell(f"{action}: {format_size(done)} of {format_size(total)}")

    return report


@contextmanager
def showing_wait(
    action: str, unit: str | None = None, long_total: float = math.inf
) -> Iterator[Progress | None]:
    """Like `showing_progress`, but only on a terminal, and the bar goes once the work is done."""
    if not is_terminal(sys.stderr):
        yield None
        return
    with ExitStack() as until_done:
        report = until_done.enter_context(showing_progress(action, unit, long_total))

        def report_until_done(done: int, total: int) -> None:
            if done < total:
                report(done, total)
            else:
                until_done.close()

        yield report_until_done
