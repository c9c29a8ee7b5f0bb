"""Reads a user's text file: UTF-8, with or without a BOM, and with any line endings."""

from collections.abc import Iterator

from .errors import UsageError, os_errors
from .paths import StrPath


def read_text(path: StrPath, characters: int = 1 << 16) -> Iterator[str]:
    """Yield the text in pieces of so many characters. `path` may be a pipe."""
    not_utf8 = UsageError(f"{path} is not UTF-8 text; save it as UTF-8")
    with os_errors(f"read {path}"), open(path, encoding="utf-8-sig") as file:
        try:
            while piece := file.read(characters):
                # UTF-16 without a BOM can pass for UTF-8, but for its NULs.
                if "\0" in piece:
                    raise not_utf8
                yield piece
        except UnicodeDecodeError:
            raise not_utf8 from None
