"""The plugin's entry point, which any version of vLLM calls in every process, for any model.

So it imports almost nothing. It only wraps vLLM's argument handling to detect a model for qpack.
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
    # vLLM has no public hook before it resolves a model's name to a folder or a repository.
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
    """Let qpack's model names through. Offline, vLLM raises for a name that it has not cached."""

    def find(model: Any, *others: Any, **options: Any) -> Any:
        try:
            return original(model, *others, **options)
        except (OSError, ValueError):
            if _is_artifact(model) or ":" in str(model):
                return model
            raise

    return find
