"""Match many globs against many tensor names, without trying every pair."""

import re
from bisect import bisect_left, bisect_right
from collections.abc import Collection, Iterable, Iterator
from fnmatch import fnmatchcase

from .errors import UsageError

_SPECIAL = re.compile(r"[*?\[\]]")


def as_globs(given: object, what: str) -> tuple[str, ...]:
    """Turn one glob, or any iterable of globs, into a tuple."""
    is_single = isinstance(given, str | bytes)
    items = given if isinstance(given, Iterable) and not is_single else [given]
    globs = []
    for glob in items:
        if not isinstance(glob, str):
            raise UsageError(f"{what} takes tensor names or globs, as strings, not {glob!r}")
        globs.append(glob)
    return tuple(globs)


def first_matches(globs: Iterable[str], names: Collection[str], what: str) -> dict[str, str]:
    """Map each matching name to its first glob. An exact name matches even if it has `*` or `[`."""
    index = _Names(names)
    found = dict[str, str]()
    for glob in dict.fromkeys(globs):
        if not (matches := list(index.matching(glob))):
            raise UsageError(f"{what} {glob!r} matches no tensor")
        for name in matches:
            found.setdefault(name, glob)
    return found


class _Names:
    """An index of names, so that a glob is tried only on those with its prefix or its suffix."""

    def __init__(self, names: Collection[str]) -> None:
        self._names = set(names)
        self._forwards = sorted(names)
        self._backwards = sorted(name[::-1] for name in names)

    def matching(self, glob: str) -> Iterator[str]:
        if glob in self._names:
            yield glob
        parts = _SPECIAL.split(glob)
        if len(parts) == 1:
            return
        starts = _led_by(self._forwards, parts[0])
        ends = _led_by(self._backwards, parts[-1][::-1])
        if len(starts) <= len(ends):
            candidates = (self._forwards[index] for index in starts)
        else:
            candidates = (self._backwards[index][::-1] for index in ends)
        yield from (name for name in candidates if fnmatchcase(name, glob))


def _led_by(ordered: list[str], prefix: str) -> range:
    stop = bisect_right(ordered, prefix, key=lambda name: name[: len(prefix)])
    return range(bisect_left(ordered, prefix), stop)
