"""A model's rotary embedding, with what a file says of it beyond the configuration."""

import copy
import inspect
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from qpack.loaders.models.architectures.facts import Facts
from qpack.loaders.models.architectures.roles import ROPE_FACTORS
from qpack.loaders.models.architectures.rope import SCALE
from qpack.loaders.models.header import Header
from qpack.loaders.torch.overrides import Override


class LongRope(nn.Module):
    """The short factors, or past the original context the long ones. The host reads nothing."""

    def __init__(self, rotary: Any, rope: dict[str, Any]) -> None:
        super().__init__()
        # Otherwise it would switch by itself, in place.
        rotary.rope_type = "default"
        self.short, self.long = rotary, copy.deepcopy(rotary)
        ratios = torch.tensor(rope["short_factor"]) / torch.tensor(rope["long_factor"])
        self.long.inv_freq = rotary.inv_freq * ratios
        self.original: int = rope["original_max_position_embeddings"]
        self.context: int | None = None

    def forward(self, x: Tensor, position_ids: Tensor) -> Any:
        if self.context is not None:
            return (self.long if self.context > self.original else self.short)(x, position_ids)
        is_long = position_ids.max() >= self.original
        tables = zip(self.long(x, position_ids), self.short(x, position_ids), strict=True)
        return tuple(torch.where(is_long, long, short) for long, short in tables)


@contextmanager
def fixed_context(model: Any, tokens: int) -> Iterator[None]:
    """As llama.cpp does, picks a long rope's factors by a whole context, so that a cache holds."""
    rotary = getattr(model.base_model, "rotary_emb", None)
    if not isinstance(rotary, LongRope):
        yield
        return
    earlier, rotary.context = rotary.context, tokens
    try:
        yield
    finally:
        rotary.context = earlier


def restart_with_whole_text(model: Any) -> None:
    """`generate` drops its cache at the long factors, and in transformers 5.17 the text too."""
    if isinstance(getattr(model.base_model, "rotary_emb", None), LongRope):
        override: Any = Override(model, _prepare_inputs)
        # `generate` reads the signature.
        override.__signature__ = inspect.signature(model.prepare_inputs_for_generation)
        model.prepare_inputs_for_generation = override


def _prepare_inputs(model: Any, input_ids: Tensor, **options: Any) -> Any:
    cache, original = options.get("past_key_values"), model.base_model.rotary_emb.original
    if cache is not None and cache.get_seq_length() <= original < input_ids.shape[1]:
        options["next_sequence_length"] = None
    return type(model).prepare_inputs_for_generation(model, input_ids, **options)


def rebuild_rotary(body: Any, header: Header, device: torch.device | str) -> None:
    """No file holds the frequencies, and those made on the meta device have no values."""
    rope, scale = body.config.rope_parameters, SCALE(Facts(header))
    with torch.device("cpu"):
        rotary = type(body.rotary_emb)(body.config)
        if rope.get("rope_type") == "longrope":
            rotary = LongRope(rotary, rope)
        elif "rope_type" not in rope:
            for layer_type in rotary.layer_types:
                name = f"{layer_type}_attention_scaling"
                setattr(rotary, name, getattr(rotary, name) * scale)
        else:
            rotary.attention_scaling *= scale
            # Llama 3 stretches its slow frequencies, and GGUF stores the outcome as divisors.
            rotary.inv_freq /= torch.tensor(header.rope_factors.get(ROPE_FACTORS.tensor, 1.0))
    body.rotary_emb = rotary.to(device)
