"""Resolves the names of models on the Hugging Face Hub to local files."""

from .download import locate

__all__ = ["locate"]
