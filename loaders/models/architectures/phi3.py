"""Phi-3: already fused projections, and LongRoPE with short and long factors."""

from dataclasses import replace

from .hparams import Hparams
from .record import Architecture, Block
from .rope import ORIGINAL_CONTEXT, SCALE, Rope, RopeParameters
from .settings import DENSE, width_per_head
from .tensor_specs import (
    EMBEDDING,
    FINAL_NORM,
    FIRST_NORM,
    OUTPUT,
    OUTPUT_LAYER,
    ROPE_FACTORS,
    SECOND_NORM,
    SIZES,
    matrix,
    only,
    qkv,
)

_SHORT_FACTORS = replace(ROPE_FACTORS, tensor="rope_factors_short.weight")
_LONG_FACTORS = replace(ROPE_FACTORS, tensor="rope_factors_long.weight")


def _has_factors(hparams: Hparams) -> bool:
    return hparams.has(_SHORT_FACTORS.tensor) or hparams.has(_LONG_FACTORS.tensor)


def _short_context(hparams: Hparams) -> int:
    """Past this length, transformers' `generate` recomputes the KV cache with the long factors."""
    if _has_factors(hparams):
        return int(ORIGINAL_CONTEXT(hparams))
    return int(hparams["max_position_embeddings"])


def _long_rope(hparams: Hparams) -> RopeParameters:
    rope = Rope(("longrope",), is_partial=True)(hparams)
    if not _has_factors(hparams):
        return rope
    factors = hparams.header.rope_factors
    return {
        **rope,
        "rope_type": "longrope",
        "factor": max(1.0, hparams["max_position_embeddings"] / ORIGINAL_CONTEXT(hparams)),
        "original_max_position_embeddings": ORIGINAL_CONTEXT(hparams),
        "attention_factor": SCALE(hparams),
        "short_factor": factors.get(_SHORT_FACTORS.tensor, []),
        "long_factor": factors.get(_LONG_FACTORS.tensor, []),
    }


PHI3 = Architecture(
    "phi3",
    "Phi3ForCausalLM",
    "Phi-3, Phi-4",
    settings={
        **DENSE,
        "rope_parameters": _long_rope,
        "original_max_position_embeddings": _short_context,
    },
    layer=(
        FIRST_NORM,
        *qkv("qkv_proj", "qkv_proj", "qkv_proj"),
        OUTPUT,
        SECOND_NORM,
        matrix("ffn_up", "mlp.gate_up_proj", "gate_up width"),
        matrix("ffn_down", "mlp.down_proj", "width inner"),
    ),
    top=(
        EMBEDDING,
        FINAL_NORM,
        *OUTPUT_LAYER,
        *only(_has_factors, _SHORT_FACTORS, _LONG_FACTORS),
    ),
    sizes={**SIZES, "gate_up": lambda hparams: 2 * hparams["inner"]},
    fixed={"attention.key_length": width_per_head},
    blocks=(
        Block("self_attn", ("qkv_proj",), "qkv_proj", "o_proj", "heads"),
        Block("mlp", ("gate_up_proj",), "gate_up_proj", "down_proj", "width", "silu"),
    ),
)
RECORDS = (PHI3,)
