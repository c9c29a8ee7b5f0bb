"""Models that are named on the Hugging Face Hub."""

from .download import locate

__all__ = ["locate"]
