"""The entry point of `qpack`. It sets up its Ctrl-C handler before importing anything slow."""

import os
import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress


def _leave_at_once(*_: object) -> None:
    """Exit at once: outside a command nothing needs cleanup, and imports can mangle exceptions."""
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


def run() -> None:
    # A shell starts background jobs with Ctrl-C ignored. Leave it that way.
    heeds_interrupts = signal.getsignal(signal.SIGINT) is not signal.SIG_IGN
    if heeds_interrupts:
        signal.signal(signal.SIGINT, _leave_at_once)
    # Importing NumPy would start a spinning thread for each core, and fail if one is refused.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    try:
        from .cli import main

        main(prog_name="qpack", obj=_unwinding_on_interrupt() if heeds_interrupts else None)
    except Exception:
        # Python exits with 1 on a crash, but qpack uses 1 for a negative result.
        sys.excepthook(*sys.exc_info())
        sys.exit(2)


if __name__ == "__main__":
    run()
