"""The process of the `qpack` command. It imports nothing slow before it can take a Ctrl-C."""

import os
import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress


def _leave_at_once(*_: object) -> None:
    """Outside a command there is nothing to undo, and an import may mangle an exception."""
    with suppress(OSError):
        os.write(2, b"interrupted\n")
    os._exit(128 + signal.SIGINT)


@contextmanager
def _unwinding_on_interrupt() -> Iterator[None]:
    signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, _leave_at_once)


def _run() -> None:
    # A shell's background job is told to ignore Ctrl-C.
    if heeds_interrupts := signal.getsignal(signal.SIGINT) is not signal.SIG_IGN:
        signal.signal(signal.SIGINT, _leave_at_once)
    try:
        from .cli import main

        main(prog_name="qpack", obj=_unwinding_on_interrupt() if heeds_interrupts else None)
    except Exception:
        # Python's own status for a crash is 1, which here is an answer.
        sys.excepthook(*sys.exc_info())
        sys.exit(2)


class _Script:
    """The console script. To code that loads its entry point, it is also the click command."""

    __call__ = staticmethod(_run)

    def __getattr__(self, name: str) -> object:
        from .cli import main

        return getattr(main, name)


run = _Script()

if __name__ == "__main__":
    run()
