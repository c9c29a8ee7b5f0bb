"""Inkling 2: relative positions, short convolutions, and residuals through attention."""

from dataclasses import replace
from typing import Annotated

from msgspec import Meta

from qpack.loaders.models.model_config import AttentionResiduals
from .hparams import Count, Getter, Hparams, Key, Length, NotNegative, Positive, Size, layer_is
from .record import Architecture
from .settings import routing, sliding_layers
from .tensor_specs import (
    SIZES,
    TensorSpecs,
    engine_matrix,
    engine_values,
    moe,
    only,
    optional,
)

_SLIDES = layer_is("sliding_attention")
# llama.cpp's limit on the layers that a token goes through.
_MOST_LAYER_RUNS = 512
_BLOCK_LAYERS = Key("attn_res.block_size", Size)


def _vocabulary(hparams: Hparams) -> int:
    """The embedding and the output layer have more rows than that."""
    key = "vocab_size_unpadded"
    tokens: int = hparams.arch_key(key, Size)
    if tokens > hparams["padded_vocabulary"]:
        hparams.refuse(key, f"is {tokens}, more than the rows of its embedding")
    return tokens


def _looped_residuals(hparams: Hparams) -> AttentionResiduals:
    block = _BLOCK_LAYERS(hparams)
    looped = range(hparams.arch_key("loop.start", Size), hparams.arch_key("loop.end", Size))
    layers = len(hparams.layers)
    if not looped or looped.stop > layers or looped.start % block or looped.stop % block:
        hparams.header.refuse(
            f"its loop from layer {looped.start} to {looped.stop} is no run of whole blocks, "
            f"in {layers} layers with {block} to a block"
        )
    passes = hparams.arch_key("loop.count", Size)
    if layers + (passes - 1) * len(looped) > _MOST_LAYER_RUNS:
        hparams.refuse("loop.count", f"is {passes}, which makes over {_MOST_LAYER_RUNS} layers")
    return AttentionResiduals(block, looped, passes)


def _of_layer(setting: str) -> Getter:
    return lambda hparams: hparams[setting][hparams.layer]


_SIZES: dict[str, Getter] = {
    **SIZES,
    "padded_vocabulary": lambda hparams: hparams.header.tensors["token_embd.weight"].rows,
    "num_attention_heads": _of_layer("heads_by_layer"),
    "kv_heads": _of_layer("kv_heads_by_layer"),
    "head": lambda hparams: hparams["swa_head_dim" if _SLIDES(hparams) else "head_dim"],
    "relative_queries": lambda hparams: hparams["num_attention_heads"] * hparams["d_rel"],
    "distances": lambda hparams: hparams["sliding_window" if _SLIDES(hparams) else "rel_extent"],
    "dynamic_taps": lambda hparams: hparams["kv_heads"] * hparams["taps"],
    "attention_inputs": lambda hparams: 1 if _SLIDES(hparams) else 3,
    "messages": lambda hparams: 4,
}
_LAYER = (
    *only(
        lambda hparams: hparams.layer != 0,
        engine_values("attn_res_query", "attention_inputs width"),
    ),
    *only(_SLIDES, engine_values("attn_norm", "width")),
    *only(
        layer_is("full_attention"),
        *(engine_values(f"attn_{part}_inp_norm", "width") for part in "qkv"),
        *(engine_matrix(f"attn_{part}_conv_proj", "dynamic_taps width") for part in "kv"),
    ),
    engine_matrix("attn_q", "queries width"),
    engine_values("attn_q_clip", "num_attention_heads head"),
    *(engine_matrix(f"attn_{part}", "keys width") for part in "kv"),
    *(engine_values(f"attn_{part}_conv", "keys taps") for part in "kv"),
    engine_matrix("attn_rel", "relative_queries width"),
    engine_values("attn_rel_clip", "num_attention_heads d_rel"),
    engine_values("attn_rel_bias", "distances d_rel"),
    engine_matrix("attn_sink_proj", "num_attention_heads width"),
    engine_matrix("attn_gate", "attended width"),
    engine_matrix("attn_output", "width attended"),
    engine_values("attn_post_conv", "width taps"),
    engine_values("ffn_res_query", "width"),
    engine_values("ffn_norm", "width"),
    *moe(),
    optional(engine_values("exp_probs_b", "experts", suffix="bias")),
    engine_values("ffn_post_conv", "width taps"),
)


def _message_gate(name: str) -> TensorSpecs:
    return (
        engine_matrix(f"loop_{name}_ctrl_down", "gate_rank two_widths"),
        engine_matrix(f"loop_{name}_ctrl_gain", "width gate_rank"),
        engine_matrix(f"loop_{name}_ctrl_forget", "width gate_rank"),
    )


INKLING2 = Architecture(
    "inkling2",
    None,
    "Inkling-2-Small",
    settings={
        "vocab_size": _vocabulary,
        "hidden_size": Key("embedding_length", Size),
        "max_position_embeddings": Key("context_length", Length),
        "rms_norm_eps": Key("attention.layer_norm_rms_epsilon", Positive),
        "heads_by_layer": lambda hparams: hparams.per_layer("attention.head_count", Size),
        "kv_heads_by_layer": lambda hparams: hparams.per_layer("attention.head_count_kv", Size),
        "head_dim": Key("attention.key_length", Size),
        "swa_head_dim": Key("attention.key_length_swa", Count, lambda hparams: hparams["head_dim"]),
        "sliding_window": Key("attention.sliding_window", Size),
        "layer_types": sliding_layers(),
        "taps": Key("shortconv.l_cache", Annotated[int, Meta(ge=2, le=64)]),
        "d_rel": Key("attention.relative_length", Size),
        "rel_extent": Key("attention.relative_extent", Size),
        "qk_clip": Key("attention.qk_clip", Positive),
        "relative_clip": Key("attention.relative_clip", Positive),
        "log_scale_floor": Key("attention.log_scale_floor", Length),
        "log_scale_alpha": Key("attention.log_scale_alpha", NotNegative),
        **routing("num_experts"),
        "moe_intermediate_size": Key("expert_feed_forward_length", Size),
        "scoring_func": "sigmoid",
        "routed_scaling_factor": Key("expert_weights_scale", NotNegative, 1.0),
        "least_routing_sum": 1e-20,
        "mlp_gate_softcap": Key("activation.situ_beta", Positive),
        "mlp_up_softcap": Key("activation.situ_linear_beta", Positive),
        "final_logit_softcapping": Key("final_logit_softcapping", NotNegative, None),
        "residuals": lambda hparams: AttentionResiduals(_BLOCK_LAYERS(hparams)),
    },
    layer=_LAYER,
    top=(
        replace(engine_values("token_embd", "padded_vocabulary width"), kind="table"),
        engine_values("token_embd_norm", "width"),
        engine_values("output_res_query", "width"),
        engine_values("output_norm", "width"),
        engine_matrix("output", "padded_vocabulary width"),
    ),
    sizes=_SIZES,
    fixed={
        "attention.key_length_swa": lambda hparams: hparams["swa_head_dim"],
        "attention.value_length_swa": lambda hparams: hparams["swa_head_dim"],
    },
    expert_gate="silu",
    splits=False,
    on_vllm=False,
)
INKLING2_LOOP = replace(
    INKLING2,
    name="inkling2_loop",
    models="Inkling-2-Mini",
    settings={
        **INKLING2.settings,
        "residuals": _looped_residuals,
        "gate_rank": Key("loop.gate_rank", Size),
    },
    layer=(
        *_LAYER,
        *only(
            lambda hparams: hparams.layer in hparams["residuals"].looped_layers,
            engine_values("loop_msg_query", "messages width"),
            *(spec for name in ("q", "k", "v", "ffn") for spec in _message_gate(name)),
        ),
    ),
)
RECORDS = (INKLING2, INKLING2_LOOP)
