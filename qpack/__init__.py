"""Prepack GGUF weights, and multiply by them on NVIDIA GPUs."""

from .conversion import convert
from .format_spec.errors import FallbackWarning, QpackError

__all__ = ["FallbackWarning", "QpackError", "convert"]
