"""Phi-3: already fused projections, and LongRoPE with short and long factors."""

from dataclasses import replace
from typing import Any

from .hparams import Hparams
from .record import Architecture, Block
from .rope import ORIGINAL_CONTEXT, SCALE, Rope
from .settings import DENSE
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

_FACTORS = {f"{kind}_factor": f"rope_factors_{kind}.weight" for kind in ("short", "long")}


def _has_factors(hparams: Hparams) -> bool:
    return any(map(hparams.has, _FACTORS.values()))


def _long_rope(hparams: Hparams) -> dict[str, Any]:
    rope = Rope(("longrope",), is_partial=True)(hparams)
    if not _has_factors(hparams):
        return rope
    return rope | {
        "rope_type": "longrope",
        "factor": max(1.0, hparams["max_position_embeddings"] / ORIGINAL_CONTEXT(hparams)),
        "original_max_position_embeddings": ORIGINAL_CONTEXT(hparams),
        "attention_factor": SCALE(hparams),
        **{name: hparams.header.rope_factors.get(tensor) for name, tensor in _FACTORS.items()},
    }


PHI3 = Architecture(
    "phi3",
    "Phi3ForCausalLM",
    "Phi-3, Phi-4",
    settings={
        **DENSE,
        "rope_parameters": _long_rope,
        # Past this length, `generate` recomputes the KV cache with the long factors.
        "original_max_position_embeddings": lambda hparams: (
            ORIGINAL_CONTEXT(hparams)
            if _has_factors(hparams)
            else hparams["max_position_embeddings"]
        ),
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
        *only(_has_factors, *(replace(ROPE_FACTORS, tensor=name) for name in _FACTORS.values())),
    ),
    sizes={**SIZES, "gate_up": lambda hparams: 2 * hparams["inner"]},
    fixed={
        "attention.key_length": lambda hparams: (
            hparams["hidden_size"] // hparams["num_attention_heads"]
        )
    },
    blocks=(
        Block("self_attn", ("qkv_proj",), "qkv_proj", "o_proj", "heads"),
        Block("mlp", ("gate_up_proj",), "gate_up_proj", "down_proj", "width", "silu"),
    ),
)
RECORDS = (PHI3,)
