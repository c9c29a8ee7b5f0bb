"""Prepack GGUF weights, and multiply by them on NVIDIA GPUs."""

from importlib import import_module

# Not typing's, which takes longer to import than all that runs before the command heeds Ctrl-C.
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
    from .loaders.model import Model, load
    from .loaders.parts import Shard
    from .loaders.report import Report
    from .loaders.weight import FusedWeight, Weight, fuse
else:
    # Names wait until they are used: the file tools need no loader, and only serving needs torch.
    _HOMES = {
        "convert": "facade",
        "Conversion": "converter.convert",
        "Report": "loaders.report",
        "Shard": "loaders.parts",
        **dict.fromkeys(["Model", "load"], "loaders.model"),
        **dict.fromkeys(["FusedWeight", "Weight", "fuse"], "loaders.weight"),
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
