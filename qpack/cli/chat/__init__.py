"""`qpack chat`."""

from .command import chat

__all__ = ["chat"]
