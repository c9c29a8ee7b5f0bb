"""LFM2 and LFM3: a layer with zero KV heads has a short convolution in place of attention."""

from dataclasses import replace

from .hparams import Count, Hparams, Key, Length, Size, any_layer_has, layer_is
from .record import ATTENTION_BLOCK, Architecture, Block, VllmClass
from .rope import Base, RopeParameters, proportional_rope
from .settings import DENSE, EXPERT_WIDTH, routing, sliding_layers
from .tensor_specs import (
    EMBEDDING,
    HEAD_NORMS,
    OUTPUT,
    OUTPUT_LAYER,
    QKV,
    ROPE_FACTORS,
    SIZES,
    TensorSpec,
    matrix,
    moe,
    norm,
    only,
)

_KV_HEADS = "attention.head_count_kv"


def _kv_heads_per_layer(hparams: Hparams) -> list[int]:
    return hparams.per_layer(_KV_HEADS, Count, hparams["num_attention_heads"])


def _kv_heads(hparams: Hparams) -> int:
    of_attention = [heads for heads in _kv_heads_per_layer(hparams) if heads]
    return hparams.common_value(_KV_HEADS, of_attention or [1])


def _layer_types(hparams: Hparams) -> list[str]:
    return ["full_attention" if heads else "conv" for heads in _kv_heads_per_layer(hparams)]


def _layer_types_with_windows(hparams: Hparams) -> list[str]:
    kinds = zip(_layer_types(hparams), sliding_layers()(hparams), strict=True)
    return [kind if kind == "conv" else of_attention for kind, of_attention in kinds]


def _two_ropes(hparams: Hparams) -> dict[str, RopeParameters]:
    base = hparams.arch_key("rope.freq_base_swa", Base)
    sliding: RopeParameters = {"rope_type": "default", "rope_theta": base}
    return {"full_attention": proportional_rope(hparams), "sliding_attention": sliding}


def _is_dense(hparams: Hparams) -> bool:
    return bool(hparams.layer < hparams["num_dense_layers"])


_SETTINGS = {
    **DENSE,
    "num_key_value_heads": _kv_heads,
    "layer_types": _layer_types,
    "norm_eps": lambda hparams: hparams["rms_norm_eps"],
    "conv_L_cache": Key("shortconv.l_cache", Size),
}
_NORMS_AND_CONV = (
    norm("attn_norm", "operator_norm"),
    *only(
        layer_is("conv"),
        matrix("shortconv.in_proj", "conv.in_proj", "three_widths width"),
        TensorSpec("shortconv.conv.weight", "conv.conv.weight", "width conv_L_cache"),
        matrix("shortconv.out_proj", "conv.out_proj", "width width"),
    ),
    norm("ffn_norm", "ffn_norm"),
)
_ATTENTION = only(
    layer_is("full_attention"),
    *QKV,
    norm("attn_q_norm", "self_attn.q_layernorm", "head"),
    norm("attn_k_norm", "self_attn.k_layernorm", "head"),
    matrix("attn_output", "self_attn.out_proj", "width attended"),
)
_MLP = (
    matrix("ffn_gate", "feed_forward.w1", "inner width"),
    matrix("ffn_up", "feed_forward.w3", "inner width"),
    matrix("ffn_down", "feed_forward.w2", "width inner"),
)
_MLP_BLOCK = Block("feed_forward", ("w1", "w3"), "w13", "w2", "width", "silu")
_VLLM_CLASS = VllmClass(
    renames={".conv.": ".short_conv.", ".expert_bias": ".gate.e_score_correction_bias"},
    settings=dict.fromkeys(("block_dim", "conv_dim"), lambda hparams: hparams["hidden_size"]),
)

LFM2 = Architecture(
    "lfm2",
    "Lfm2ForCausalLM",
    "LFM2",
    settings={**_SETTINGS, "block_auto_adjust_ff_dim": False},
    layer=(*_NORMS_AND_CONV, *_ATTENTION, *_MLP),
    top=(EMBEDDING, norm("token_embd_norm", "model.embedding_norm"), *OUTPUT_LAYER),
    sizes={**SIZES, "three_widths": lambda hparams: 3 * hparams["width"]},
    fixed={"attention.sliding_window": 0},
    blocks=(replace(ATTENTION_BLOCK, output="out_proj"), _MLP_BLOCK),
    splits=False,
    vllm_class=_VLLM_CLASS,
)
LFM2_MOE = replace(
    LFM2,
    name="lfm2moe",
    model_class="Lfm2MoeForCausalLM",
    models="LFM2-MoE",
    settings={
        **_SETTINGS,
        **routing("num_experts"),
        "moe_intermediate_size": EXPERT_WIDTH,
        "num_dense_layers": Key("leading_dense_block_count", Count, 0),
        "scoring_func": "sigmoid",
    },
    layer=(
        *_NORMS_AND_CONV,
        *_ATTENTION,
        *only(_is_dense, *_MLP),
        *only(
            lambda hparams: not _is_dense(hparams),
            *moe("feed_forward"),
            TensorSpec("exp_probs_b.bias", "feed_forward.expert_bias", "experts"),
        ),
    ),
    # 2 is the sigmoid.
    fixed={**LFM2.fixed, "expert_gating_func": 2},
    expert_gate="silu",
)
LFM3 = replace(
    LFM2,
    name="lfm3",
    model_class="Lfm3ForCausalLM",
    models="LFM3",
    settings={
        "sliding_window": Key("attention.sliding_window", Length),
        **_SETTINGS,
        "layer_types": _layer_types_with_windows,
        "rope_parameters": _two_ropes,
        "use_sandwich_norm": any_layer_has("post_attention_norm.weight", "post_ffw_norm.weight"),
    },
    layer=(
        *_NORMS_AND_CONV,
        *only(
            lambda hparams: hparams.layer_type != "conv",
            *QKV,
            *HEAD_NORMS,
            matrix("attn_gate", "self_attn.g_proj", "num_attention_heads width"),
            OUTPUT,
        ),
        *_MLP,
        *only(
            lambda hparams: hparams["use_sandwich_norm"],
            norm("post_attention_norm", "post_operator_norm"),
            norm("post_ffw_norm", "post_ffn_norm"),
        ),
    ),
    top=(EMBEDDING, norm("output_norm", "model.embedding_norm"), *OUTPUT_LAYER, ROPE_FACTORS),
    fixed={},
    blocks=(ATTENTION_BLOCK, _MLP_BLOCK),
    vllm_class=VllmClass(renames={".conv.": ".short_conv.", ".g_proj.": ".gate_proj."}),
)
RECORDS = (LFM2, LFM2_MOE, LFM3)
