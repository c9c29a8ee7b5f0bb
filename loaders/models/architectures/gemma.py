"""Gemma 2 and 3: norms before and after both attention and the MLP, and sliding windows."""

from dataclasses import replace

from .hparams import Getter, Hparams, Key, Length, LengthOrZero, NotNegative, Positive
from .record import ATTENTION_BLOCK, Architecture, Forward, mlp_block
from .rope import BASE, Base, Rope, RopeParameters
from .settings import DENSE, sliding_layers, width_per_head
from .tensor_specs import (
    ATTENTION,
    EMBEDDING,
    FINAL_NORM,
    HEAD_NORMS,
    OUTPUT_LAYER,
    POST_ATTENTION_NORM,
    mlp,
    norm,
    plus_one,
)

FEED_FORWARD = (
    POST_ATTENTION_NORM,
    norm("ffn_norm", "pre_feedforward_layernorm"),
    *mlp(),
    norm("post_ffw_norm", "post_feedforward_layernorm"),
)
SLIDING_BASE = Key("rope.freq_base_swa", Base, 10000.0)


def _query_scalar(layers_of_27b: int) -> Getter:
    """`query_pre_attn_scalar`, which GGUF omits: the head size, except in 27B (known by depth)."""

    def scalar(hparams: Hparams) -> int:
        if len(hparams.layers) == layers_of_27b:
            return width_per_head(hparams)
        return int(hparams["head_dim"])

    return scalar


def _two_ropes(hparams: Hparams) -> dict[str, RopeParameters]:
    sliding: RopeParameters = {"rope_type": "default", "rope_theta": SLIDING_BASE(hparams)}
    return {"full_attention": Rope(("linear",))(hparams), "sliding_attention": sliding}


GEMMA2 = Architecture(
    "gemma2",
    "Gemma2ForCausalLM",
    "Gemma 2",
    settings={
        **DENSE,
        "sliding_window": Key("attention.sliding_window", Length, 4096),
        "layer_types": sliding_layers(2),
        "query_pre_attn_scalar": _query_scalar(46),
        "attn_logit_softcapping": Key("attn_logit_softcapping", Positive, 50.0),
        "final_logit_softcapping": Key("final_logit_softcapping", Positive, 30.0),
    },
    layer=plus_one(*ATTENTION, *FEED_FORWARD),
    top=plus_one(EMBEDDING, FINAL_NORM, *OUTPUT_LAYER),
    forward=Forward(
        attention_scale=lambda hparams: hparams["query_pre_attn_scalar"] ** -0.5,
        scales_embedding=True,
        activation="gelu_tanh",
    ),
    fixed={SLIDING_BASE.name: BASE},
    blocks=(ATTENTION_BLOCK, mlp_block(gate="gelu_tanh")),
    eager_attention=True,
    overflows_float16=True,
)
GEMMA3 = replace(
    GEMMA2,
    name="gemma3",
    model_class="Gemma3ForCausalLM",
    models="Gemma 3",
    settings={
        **DENSE,
        "rope_parameters": _two_ropes,
        "sliding_window": Key("attention.sliding_window", LengthOrZero, 0),
        "layer_types": sliding_layers(6),
        "query_pre_attn_scalar": _query_scalar(62),
        "final_logit_softcapping": Key("final_logit_softcapping", NotNegative, None),
    },
    layer=(*GEMMA2.layer, *plus_one(*HEAD_NORMS)),
    fixed={},
    eager_attention=False,
)
RECORDS = (GEMMA2, GEMMA3)
