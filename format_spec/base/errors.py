"""Every error, warning and notice that qpack gives."""

import logging
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager


def printable(text: str) -> str:
    """Escape control characters, so that text from a file cannot control the terminal."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def first_and_more(names: Sequence[str]) -> str:
    return names[0] + (f" and {len(names) - 1} more" if len(names) > 1 else "")


class Wording:
    """How messages name an option: as a flag on the command line, or else as Python's argument."""

    is_command_line = False


def option(name: str, value: object = None) -> str:
    """An option as a message names it: `--device cpu` or `device='cpu'`. The value is optional."""
    if Wording.is_command_line:
        return f"--{name.replace('_', '-')}" + ("" if value in (None, True) else f" {value}")
    return f"{name}={'' if value is None else repr(value)}"


def bad_value(name: str, value: object, allowed: str) -> "UsageError":
    return UsageError(f"{option(name).removesuffix('=')} is {value!r}; it must be {allowed}")


class QpackError(Exception):
    """Every error that qpack raises is one of these, and its message names the cause."""

    def __str__(self) -> str:
        return printable(super().__str__())


class FormatError(QpackError):
    """The file is not something that this release can read."""


class DamageError(QpackError):
    """An artifact or its source GGUF is corrupt, or does not match the manifest."""


class MissingSourceError(QpackError):
    """The GGUF that an artifact was made from is not where it should be."""


class UsageError(QpackError, ValueError):
    """An argument is wrong."""


class DeviceError(QpackError):
    """The GPU is missing, or a device is full, or cannot run what was asked."""


class QpackWarning(UserWarning):
    """Every warning that qpack gives is one of these."""


class FallbackWarning(QpackWarning):
    """Some weights take a slower or larger path than they could."""


def warn(message: str, category: type[QpackWarning] = QpackWarning) -> None:
    warnings.warn(printable(message), category, stacklevel=3)


def notify(message: str, level: int = logging.INFO) -> None:
    """Say why something is slow. Commands print it, and programs find it in the "qpack" log."""
    logging.getLogger("qpack").log(level, printable(message))


@contextmanager
def os_errors(action: str) -> Iterator[None]:
    """Report a failed system call as "cannot <action>: <cause>"."""
    try:
        yield
    except OSError as error:
        raise QpackError(f"cannot {action}: {error.strerror or error}") from error
