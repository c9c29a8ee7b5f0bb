"""Builds a model's RoPE module, with the GGUF's factors that a configuration cannot express."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from qpack.loaders.models.architectures.hparams import Hparams
from qpack.loaders.models.architectures.rope import SCALE
from qpack.loaders.models.architectures.tensor_specs import ROPE_FACTORS
from qpack.loaders.models.header import Header


class LongRope(nn.Module):
    """LongRoPE without a host sync: short factors, or long ones past the original context."""

    def __init__(self, rotary: Any, rope: dict[str, Any]) -> None:
        super().__init__()
        # Otherwise transformers' module would switch between the factors itself, in place.
        rotary.rope_type = "default"
        self.short, self.long = rotary, copy.deepcopy(rotary)
        ratios = _floats(rope["short_factor"]) / _floats(rope["long_factor"])
        self.long.inv_freq = rotary.inv_freq * ratios
        self.original: int = rope["original_max_position_embeddings"]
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
    earlier, rotary.context = rotary.context, tokens
    try:
        yield
    finally:
        rotary.context = earlier


def rebuild_rotary(body: Any, header: Header, device: torch.device | str) -> None:
    """Recompute RoPE's frequencies, which no file stores and the meta device left unset."""
    rope, scale = body.config.rope_parameters, SCALE(Hparams(header))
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
            # Llama 3 rescales its low frequencies, and GGUF stores the result as divisors.
            rotary.inv_freq /= _floats(header.rope_factors.get(ROPE_FACTORS.tensor, 1.0))
    body.rotary_emb = rotary.to(device)


def _floats(values: float | list[float]) -> Tensor:
    return torch.tensor(values, dtype=torch.float32)
