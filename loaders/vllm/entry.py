"""The entry point, which any version of vLLM calls in each of its processes, for any model.

So it registers nothing and imports next to nothing. It only watches for a model that is qpack's.
"""

import importlib
import os
from collections.abc import Callable
from functools import wraps
from typing import Any

from . import NAME


def register() -> None:
    try:
        arg_utils: Any = importlib.import_module("vllm.engine.arg_utils")
    except ImportError:
        return
    # No public hook comes before vLLM takes a model's name for a folder or a repository.
    engine_args = getattr(arg_utils, "EngineArgs", None)
    for method in ("create_engine_config", "create_model_config"):
        _wrap(engine_args, method, _adopting)
    _wrap(arg_utils, "get_model_path", _sparing_our_names)


def _wrap(owner: object, name: str, wrapper: Callable[[Any], Any]) -> None:
    original = getattr(owner, name, None)
    if callable(original) and not hasattr(original, "watched_by_qpack"):
        wrapped: Any = wraps(original)(wrapper(original))
        wrapped.watched_by_qpack = True
        setattr(owner, name, wrapped)


def _is_artifact(model: object) -> bool:
    return str(model).endswith(".qpack")


def _adopting(original: Any) -> Any:
    def create(args: Any, *others: Any, **options: Any) -> Any:
        model, quantization = (getattr(args, name, None) for name in ("model", "quantization"))
        if quantization == NAME or (_is_artifact(model) and not os.path.isdir(str(model))):
            from .requirements import require_vllm

            require_vllm("qpack's plugin")
            from .arguments import adopt

            adopt(args)
        return original(args, *others, **options)

    return create


def _sparing_our_names(original: Any) -> Any:
    """Offline, vLLM looks for whatever is no path among its cached repositories, and raises."""

    def find(model: Any, *others: Any, **options: Any) -> Any:
        try:
            return original(model, *others, **options)
        except (OSError, ValueError):
            if _is_artifact(model) or ":" in str(model):
                return model
            raise

    return find
