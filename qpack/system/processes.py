"""Forks, and child processes."""

import os
import signal
import sys
from collections.abc import Callable

# How a child ends if Ctrl-C kills it.
INTERRUPTED_STATUS = 0xC000013A if sys.platform == "win32" else -signal.SIGINT


def at_fork(**handlers: Callable[[], object]) -> None:
    """As `os.register_at_fork`. Windows never forks."""
    if sys.platform != "win32":
        os.register_at_fork(**handlers)
