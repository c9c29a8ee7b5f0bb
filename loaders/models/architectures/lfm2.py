"""LFM2: a layer with zero KV heads has a short convolution in place of attention."""

from dataclasses import replace

from .hparams import Count, Hparams, Key, Size, layer_is
from .record import ATTENTION_BLOCK, Architecture, Block, VllmClass
from .settings import DENSE
from .tensor_specs import EMBEDDING, OUTPUT_LAYER, QKV, SIZES, TensorSpec, matrix, norm, only

_KV_HEADS = "attention.head_count_kv"


def _kv_heads_per_layer(hparams: Hparams) -> list[int]:
    return hparams.per_layer(_KV_HEADS, Count, hparams["num_attention_heads"])


def _kv_heads(hparams: Hparams) -> int:
    of_attention = [heads for heads in _kv_heads_per_layer(hparams) if heads]
    return hparams.common_value(_KV_HEADS, of_attention or [1])


def _layer_types(hparams: Hparams) -> list[str]:
    return ["full_attention" if heads else "conv" for heads in _kv_heads_per_layer(hparams)]


LFM2 = Architecture(
    "lfm2",
    "Lfm2ForCausalLM",
    "LFM2",
    settings={
        **DENSE,
        "num_key_value_heads": _kv_heads,
        "layer_types": _layer_types,
        "norm_eps": lambda hparams: hparams["rms_norm_eps"],
        "conv_L_cache": Key("shortconv.l_cache", Size),
        "block_auto_adjust_ff_dim": False,
    },
    layer=(
        norm("attn_norm", "operator_norm"),
        *only(
            layer_is("conv"),
            matrix("shortconv.in_proj", "conv.in_proj", "three_widths width"),
            TensorSpec("shortconv.conv.weight", "conv.conv.weight", "width conv_L_cache"),
            matrix("shortconv.out_proj", "conv.out_proj", "width width"),
        ),
        *only(
            layer_is("full_attention"),
            *QKV,
            norm("attn_q_norm", "self_attn.q_layernorm", "head"),
            norm("attn_k_norm", "self_attn.k_layernorm", "head"),
            matrix("attn_output", "self_attn.out_proj", "width attended"),
        ),
        norm("ffn_norm", "ffn_norm"),
        matrix("ffn_gate", "feed_forward.w1", "inner width"),
        matrix("ffn_up", "feed_forward.w3", "inner width"),
        matrix("ffn_down", "feed_forward.w2", "width inner"),
    ),
    top=(EMBEDDING, norm("token_embd_norm", "model.embedding_norm"), *OUTPUT_LAYER),
    sizes={**SIZES, "three_widths": lambda hparams: 3 * hparams["width"]},
    fixed={"attention.sliding_window": 0},
    blocks=(
        replace(ATTENTION_BLOCK, output="out_proj"),
        Block("feed_forward", ("w1", "w3"), "w13", "w2", "width", "silu"),
    ),
    splits=False,
    vllm_class=VllmClass(
        renames={".conv.": ".short_conv."},
        settings=dict.fromkeys(("block_dim", "conv_dim"), lambda hparams: hparams["hidden_size"]),
    ),
)
RECORDS = (LFM2,)
