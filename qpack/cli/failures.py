"""Turn errors and warnings into one line on stderr, and into an exit status."""

import os
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

from ..format_spec.errors import QpackError, QpackWarning
from .display import OutputError, tell

EXIT_NO = 1
EXIT_ERROR = 2
EXIT_INTERRUPTED = 130


@contextmanager
def reporting_failures() -> Iterator[None]:
    with warnings.catch_warnings(action="default", category=QpackWarning):
        warnings.showwarning = lambda message, *_, **__: tell(f"warning: {message}")
        try:
            yield
        except KeyboardInterrupt:
            tell("interrupted")
            sys.exit(EXIT_INTERRUPTED)
        except (QpackError, OSError) as error:
            if isinstance(error, OutputError | BrokenPipeError):
                # Python would try the unwritten text again as it exits, and complain.
                os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
            if not isinstance(error, BrokenPipeError):
                tell(f"error: {error}")
            sys.exit(EXIT_ERROR)
