"""`qpack serve`."""

from .command import serve

__all__ = ["serve"]
