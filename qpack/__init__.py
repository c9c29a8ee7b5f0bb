"""Prepack GGUF weights, and multiply by them on NVIDIA GPUs."""

import importlib
from types import ModuleType

from .conversion import convert
from .format_spec.errors import FallbackWarning, QpackError, QpackWarning
from .loaders.model import Model, load
from .loaders.parts import Shard
from .loaders.weight import FusedWeight, Weight, fuse

__all__ = [
    "FallbackWarning",
    "FusedWeight",
    "Model",
    "QpackError",
    "QpackWarning",
    "Shard",
    "Weight",
    "convert",
    "fuse",
    "load",
]


def __getattr__(name: str) -> ModuleType:
    """`qpack.torch` and `qpack.hf` import torch, so they wait until they are used."""
    if name in ("hf", "torch"):
        return importlib.import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
