"""Paths, as callers give them."""

import os
from pathlib import Path
from typing import TypeAlias

from .errors import UsageError

StrPath: TypeAlias = str | os.PathLike[str]


def as_path(given: object, what: str) -> Path:
    try:
        encoded = os.fsencode(given)  # type: ignore[arg-type]
    except (TypeError, UnicodeEncodeError):
        raise UsageError(f"{what} must be a path, not {given!r}") from None
    if b"\0" in encoded:
        raise UsageError(f"{what} is {given!r}, but no path can hold a NUL")
    return Path(os.fsdecode(encoded))
