"""Keeps keys that were rotated with LongRoPE's short factors and with its long ones apart."""

import inspect
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from qpack.format_spec.base.errors import QpackError
from qpack.loaders.torch.overrides import Override, override
from .rotary import LongRope, fixed_context
from .tracing import is_being_recorded

# transformers is renaming this argument.
_CACHE_ARGUMENTS = ("cache", "past_key_values")


def guard_long_rope_cache(model: Any) -> None:
    """Where the factors change, `generate` prefills again, and a call with the old cache raises."""
    rotary = getattr(model.base_model, "rotary_emb", None)
    if not isinstance(rotary, LongRope):
        return
    prepare_inputs: Any = Override(model, _prepare_inputs)
    # `generate` reads the signature.
    prepare_inputs.__signature__ = inspect.signature(model.prepare_inputs_for_generation)
    model.prepare_inputs_for_generation = prepare_inputs
    override(model, "continuous_batching_context_manager", _continuous_batching)
    first_layer = model.base_model.layers[0]
    first_layer.register_forward_pre_hook(partial(_check_cache, rotary), with_kwargs=True)


def _prepare_inputs(model: Any, /, input_ids: Tensor, **options: Any) -> object:
    rotary = model.base_model.rotary_emb
    cache = _cache_in(options)
    if cache is not None:
        cached = cache.get_seq_length()
        length = input_ids.shape[1]
        positions = options.get("position_ids")
        is_long = length > rotary.original if positions is None else bool(rotary.is_long(positions))
        has_whole_text = options.get("next_sequence_length") is not None and length > cached
        has_other_keys = getattr(cache, "qpack_has_long_keys", is_long) != is_long
        if has_whole_text and has_other_keys and rotary.context is None:
            options |= {name: None for name in _CACHE_ARGUMENTS if name in options}
            options["next_sequence_length"] = None
        elif cached <= rotary.original < length:
            # transformers drops the cache here, and 5.17 would then pass only the newest token.
            options["next_sequence_length"] = None
    return type(model).prepare_inputs_for_generation(model, input_ids, **options)


@contextmanager
def _continuous_batching(model: Any, /, *args: object, **options: Any) -> Iterator[object]:
    """Requests share a cache, so all take the long factors if one of them may need those."""
    hints = options.get("workload_hints")
    longest = hints.max_prompt_length + hints.max_generated_length if hints else 0
    needs_long = longest > model.base_model.rotary_emb.original
    with (
        fixed_context(model, longest) if needs_long else nullcontext(),
        type(model).continuous_batching_context_manager(model, *args, **options) as manager,
    ):
        yield manager


def _check_cache(rotary: LongRope, _: nn.Module, __: object, arguments: dict[str, Any]) -> None:
    cache = _cache_in(arguments)
    positions = arguments["position_ids"]
    if cache is None or rotary.context is not None:
        return
    message = (
        f"this model's RoPE factors change once a text passes {rotary.original} tokens, and the KV "
        "cache has keys of the other kind; pass the whole text again, without the cache"
    )
    is_long = rotary.is_long(positions)
    if hasattr(cache, "get_seq_length"):
        is_empty = cache.get_seq_length() == 0
        was_long = rotary.is_long(positions[:, 0] - 1)
    else:
        # A paged cache holds several texts, and does not say how long they are.
        is_empty = False
        was_long = is_long
    if is_being_recorded(positions):
        torch._assert_async((is_long == was_long) | is_empty, message)
        return
    # The positions do not show the kind of a cache that was cropped, so the cache remembers it.
    if not is_empty and getattr(cache, "qpack_has_long_keys", was_long) != is_long:
        raise QpackError(message)
    cache.qpack_has_long_keys = bool(is_long)


def _cache_in(arguments: dict[str, Any]) -> Any:
    caches = (arguments.get(name) for name in _CACHE_ARGUMENTS)
    return next((cache for cache in caches if cache is not None), None)
