"""The entry point of `qpack`. Ctrl-C gives no traceback even while the command line is imported."""

from .system.interrupts import handling_interrupts, leave_at_once

with handling_interrupts(leave_at_once):
    from .cli import main as run

if __name__ == "__main__":
    run()
