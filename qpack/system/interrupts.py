"""What Ctrl-C does to the `qpack` program, before, during and after its command."""

import os
import signal
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from types import FrameType


def leave_at_once(*_: object) -> None:
    """Outside a command nothing needs cleanup, and imports can mangle a KeyboardInterrupt."""
    with suppress(OSError):
        os.write(2, b"interrupted\n")
    os._exit(128 + signal.SIGINT)


def on_interrupt(handler: Callable[[int, FrameType | None], object]) -> None:
    # A shell starts background jobs with Ctrl-C ignored. Leave it that way.
    if signal.getsignal(signal.SIGINT) is not signal.SIG_IGN:
        signal.signal(signal.SIGINT, handler)


@contextmanager
def handling_interrupts(handler: Callable[[int, FrameType | None], object]) -> Iterator[None]:
    earlier = signal.getsignal(signal.SIGINT)
    on_interrupt(handler)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, earlier)
