"""Pack GGUF weights losslessly into one file that runs on NVIDIA GPUs and on CPUs."""

import os
from importlib import import_module

# In a clone, this folder links to three others. Windows' git makes plain files of the links.
if os.path.isfile(os.path.join(__path__[0], "loaders")):
    __path__.append(os.path.dirname(__path__[0]))

# Not imported from typing, which is slow to import and would delay the handling of Ctrl-C.
TYPE_CHECKING = False

if TYPE_CHECKING:
    from . import hf as hf
    from . import torch as torch
    from .converter.convert import Conversion
    from .facade import convert
    from .format_spec.base.errors import (
        DamageError,
        DeviceError,
        FallbackWarning,
        QpackError,
        QpackWarning,
    )
    from .loaders.core.model import Model
    from .loaders.core.parts import Shard
    from .loaders.core.report import Report
    from .loaders.core.weight import FusedWeight, Weight, fuse
    from .loaders.decoding.llm import LLM
    from .loaders.load import load
else:
    # Names are imported on first use: the file tools need no loader, and few names need torch.
    _HOMES = {
        "convert": "facade",
        "Conversion": "converter.convert",
        "Report": "loaders.core.report",
        "Shard": "loaders.core.parts",
        "Model": "loaders.core.model",
        "load": "loaders.load",
        "LLM": "loaders.decoding.llm",
        **dict.fromkeys(["FusedWeight", "Weight", "fuse"], "loaders.core.weight"),
        **dict.fromkeys(["DamageError", "DeviceError", "QpackError"], "format_spec.base.errors"),
        **dict.fromkeys(["FallbackWarning", "QpackWarning"], "format_spec.base.errors"),
    }

    def __getattr__(name: str) -> object:
        if name in ("hf", "torch"):
            return import_module(f".{name}", __name__)
        if name not in _HOMES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        globals()[name] = getattr(import_module(f".{_HOMES[name]}", __name__), name)
        return globals()[name]

    def __dir__() -> list[str]:
        return sorted({*globals(), *_HOMES})


__all__ = [
    "LLM",
    "Conversion",
    "DamageError",
    "DeviceError",
    "FallbackWarning",
    "FusedWeight",
    "Model",
    "QpackError",
    "QpackWarning",
    "Report",
    "Shard",
    "Weight",
    "convert",
    "fuse",
    "load",
]
