"""Turn errors and warnings into one line on stderr, and into an exit status."""

import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

from ..format_spec.base.errors import QpackError, QpackWarning
from .display import abandon, tell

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
        except BrokenPipeError:
            # The reader has seen enough, as `head` does.
            abandon(sys.stdout)
            sys.exit(EXIT_ERROR)
        except (QpackError, OSError) as error:
            tell(f"error: {error}")
            sys.exit(EXIT_ERROR)
