"""Parsing and formatting of byte counts, and small integer helpers."""

import operator
import re
from collections.abc import Iterator

from .errors import UsageError

_PREFIXES = "KMGT"


def format_size(nbytes: float) -> str:
    for power in range(len(_PREFIXES), 0, -1):
        if abs(nbytes) >= 1024**power:
            return f"{nbytes / 1024**power:.1f} {_PREFIXES[power - 1]}iB"
    return f"{nbytes:.0f} B"


def parse_size(size: int | str) -> int:
    """Parse a size. 64MB is decimal; 64MiB and 64M are binary; a bare number is bytes."""
    match = re.fullmatch(
        r"(\d{1,18}(?:\.\d+)?) ?(?:([KMGT])(I?B|I)?|B)?", str(size).strip().upper()
    )
    if match is None:
        raise UsageError(f"{size!r} is not a size; write it like 500000, 64MB or 1.5GiB")
    power = _PREFIXES.index(match[2]) + 1 if match[2] else 0
    return int(float(match[1]) * (1000 if match[3] == "B" else 1024) ** power)


def whole_number(what: str, value: object) -> int:
    try:
        return operator.index(value)  # type: ignore[arg-type]
    except TypeError:
        raise UsageError(f"{what} must be an integer, not {value!r}") from None


def ceil_div(count: int, each: int) -> int:
    return -(-count // each)


def round_up(count: int, multiple: int) -> int:
    return count + -count % multiple


def pieces_of(count: int, step: int) -> Iterator[range]:
    return (range(count)[first : first + step] for first in range(0, count, step))
