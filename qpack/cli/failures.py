"""Turn errors and warnings into one line on stderr, and into an exit status."""

import io
import logging
import os
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

import click

from qpack.format_spec.base.errors import QpackError, QpackWarning, Wording
from .output.display import abandon, tell

EXIT_NO = 1
EXIT_ERROR = 2
EXIT_INTERRUPTED = 130


@contextmanager
def reporting_failures() -> Iterator[None]:
    with warnings.catch_warnings(action="default", category=QpackWarning), _telling_notices():
        warnings.showwarning = lambda message, *_, **__: tell(f"warning: {message}")
        earlier = Wording.is_command_line
        Wording.is_command_line = True
        try:
            yield
        except KeyboardInterrupt:
            tell("interrupted")
            sys.exit(EXIT_INTERRUPTED)
        except click.ClickException as error:
            # If click printed this itself and the write failed, the exit status would be 1.
            shown = io.StringIO()
            error.show(shown)
            for line in shown.getvalue().splitlines():
                tell(line)
            sys.exit(EXIT_ERROR)
        except BrokenPipeError:
            # The reader closed the pipe, as `head` does.
            abandon(sys.stdout)
            sys.exit(EXIT_ERROR)
        except (QpackError, OSError, MemoryError) as error:
            tell(f"error: {str(error) or 'out of memory'}")
            _settle_stdout()
            sys.exit(EXIT_ERROR)
        finally:
            Wording.is_command_line = earlier


class _Teller(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        tell(record.getMessage())


@contextmanager
def _telling_notices() -> Iterator[None]:
    logger = logging.getLogger("qpack")
    handler = _Teller()
    earlier_level = logger.level
    logger.setLevel(logging.INFO)
    logger.addHandler(handler)
    try:
        yield
    finally:
        logger.removeHandler(handler)
        logger.setLevel(earlier_level)


def _settle_stdout() -> None:
    """Flush stdout, or abandon it: help that click failed to write stays in the buffer."""
    try:
        sys.stdout.flush()
    except OSError:
        abandon(sys.stdout)


def stand_in_for_closed_streams() -> None:
    """Open /dev/null for each closed standard stream, so that no other file gets its descriptor.

    stdout is opened read-only, so that printing a result still fails.
    """
    for name, access in (("stdin", os.O_RDONLY), ("stdout", os.O_RDONLY), ("stderr", os.O_WRONLY)):
        if getattr(sys, name) is None:
            mode = "r" if name == "stdin" else "w"
            setattr(sys, name, os.fdopen(os.open(os.devnull, access), mode, encoding="utf-8"))
