"""Gives a transformers model the engine's RoPE, which follows more of a file than a config can."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from qpack.format_spec.base.errors import UsageError
from qpack.loaders.engine.rope import Rope
from qpack.loaders.models.describe import describe_ropes
from qpack.loaders.models.header import Header
from qpack.loaders.models.model_config import RopeConfig
from qpack.loaders.models.read_hparams import read_hparams

_ROPE_TYPES = ("default", "linear", "yarn", "longrope", "proportional")


class LongRope(nn.Module):
    """LongRoPE without a host sync: short factors, or long ones past the original context."""

    def __init__(self, short: nn.Module, long: nn.Module, original: int) -> None:
        super().__init__()
        self.short = short
        self.long = long
        self.original = original
        self.context: int | None = None

    def is_long(self, position_ids: Tensor) -> Tensor:
        return position_ids.max() >= self.original

    def forward(self, x: Tensor, position_ids: Tensor) -> Any:
        if self.context is not None:
            return (self.long if self.context > self.original else self.short)(x, position_ids)
        is_long = self.is_long(position_ids)
        tables = zip(self.long(x, position_ids), self.short(x, position_ids), strict=True)
        return tuple(torch.where(is_long, long, short) for long, short in tables)


@contextmanager
def fixed_context(model: Any, tokens: int) -> Iterator[None]:
    """Pick LongRoPE's factors by context size, as llama.cpp does, so the KV cache stays valid."""
    rotary = getattr(model.base_model, "rotary_emb", None)
    if not isinstance(rotary, LongRope):
        yield
        return
    earlier = rotary.context
    rotary.context = tokens
    try:
        yield
    finally:
        rotary.context = earlier


def read_ropes(header: Header, config: Any) -> dict[str, RopeConfig]:
    """Each layer type's RoPE, with any changes that vLLM's `hf_overrides` made to the `config`."""
    stated = config.rope_parameters
    for parameters in [stated] if "rope_type" in stated else stated.values():
        if (kind := parameters["rope_type"]) not in _ROPE_TYPES:
            raise UsageError(f"rope_type is {kind!r}; it must be one of {', '.join(_ROPE_TYPES)}")
    hparams = read_hparams(header)
    hparams.settings["rope_parameters"] = stated
    return describe_ropes(hparams)


def rebuild_rotary(body: Any, header: Header, device: torch.device | str) -> None:
    """Set RoPE's frequencies, which no file stores and the meta device left unset."""
    ropes = read_ropes(header, body.config)
    rotary = _rotary_module(body, ropes, context=0)
    for rope in ropes.values():
        if rope.long_divisors:
            long = _rotary_module(body, ropes, context=rope.original_context + 1)
            rotary = LongRope(rotary, long, rope.original_context)
            break
    setattr(body, _rotary_name(body), rotary.to(device))


def _rotary_name(body: nn.Module) -> str:
    """LFM2-MoE has another name for it in some releases of transformers."""
    return "rotary_emb" if hasattr(body, "rotary_emb") else "pos_emb"


def _rotary_module(body: Any, ropes: dict[str, RopeConfig], context: int) -> nn.Module:
    with torch.device("cpu"):
        rotary = type(getattr(body, _rotary_name(body)))(body.config)
    has_one_rope = "rope_type" in body.config.rope_parameters
    if has_one_rope:
        # Otherwise transformers' module would switch between LongRoPE's factors itself, in place.
        rotary.rope_type = "default"
    for layer_type, rope in ropes.items():
        prefix = "" if has_one_rope else f"{layer_type}_"
        frequencies = torch.from_numpy(Rope(rope, context).frequencies).float()
        setattr(rotary, f"{prefix}inv_freq", frequencies)
        setattr(rotary, f"{prefix}attention_scaling", rope.magnitude)
    module: nn.Module = rotary
    return module
