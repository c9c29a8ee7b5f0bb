"""Gemma 4: two head sizes, layers that share a KV cache, per-layer embeddings, and MoE."""

from dataclasses import replace
from typing import Any

from .gemma import FEED_FORWARD, GEMMA2, SLIDING_BASE
from .hparams import Count, Getter, Hparams, Key, Length, NotNegative, Size
from .record import Architecture
from .rope import Rope, fraction
from .settings import DENSE, routing, sliding_layers
from .tensor_specs import (
    EMBEDDING,
    FINAL_NORM,
    FIRST_NORM,
    HEAD_NORMS,
    OUTPUT,
    OUTPUT_LAYER,
    QKV,
    ROPE_FACTORS,
    SIZES,
    TensorSpec,
    experts,
    matrix,
    norm,
    only,
    optional,
)

_FULL, _SLIDING = "full_attention", "sliding_attention"
_FULL_HEAD = DENSE["head_dim"]
# The converter marks a pair that RoPE does not rotate with a frequency divisor at least this big.
_STILL = 1e29


def _layer_types(hparams: Hparams) -> list[str]:
    kinds: list[str] = sliding_layers()(hparams)
    if kinds[-1] != _FULL:
        hparams.refuse("attention.sliding_window_pattern", "has a last layer that slides")
    return kinds


def _shared_layers(hparams: Hparams) -> int:
    """The number of final layers that reuse an earlier layer's KV cache.

    llama.cpp reuses the last two layers that have one, and transformers the last of each layer
    type. A file for which these differ is refused.
    """
    count: int = hparams.arch_key(key := "attention.shared_kv_layers", Count, 0)
    kinds = hparams["layer_types"]
    sources = dict(zip((_FULL, _SLIDING), kinds[:-count][::-1], strict=False))
    if count and any(sources.get(kind) != kind for kind in {_FULL, *kinds[-count:]}):
        hparams.refuse(key, f"is {count}, but those layers follow no sliding and full one to reuse")
    return count


def _reuses_keys(hparams: Hparams) -> bool:
    return hparams.layer in hparams.layers[len(hparams.layers) - hparams["num_kv_shared_layers"] :]


def _kv_heads(kind: str) -> Getter:
    def heads(hparams: Hparams) -> int:
        key = "attention.head_count_kv"
        each = hparams.each_layer(key, Size, hparams["num_attention_heads"])
        own = [n for n, its in zip(each, hparams["layer_types"], strict=True) if its == kind]
        return int(hparams.the_same(key, own or each))

    return heads


def _double_wide(hparams: Hparams) -> bool:
    key, inner = "feed_forward_length", hparams["intermediate_size"]
    widths = hparams.each_layer(key, Size)
    doubled = [inner * (1 + _reuses_keys(hparams.at(layer))) for layer in hparams.layers]
    if widths != doubled:
        hparams.the_same(key, widths)
    return bool(widths[-1] != inner)


def _keys_are_values(hparams: Hparams) -> bool:
    full = (hparams.at(i) for i in hparams.layers if hparams["layer_types"][i] == _FULL)
    return any(layer.has("attn_k.weight") and not layer.has("attn_v.weight") for layer in full)


def _per_layer(hparams: Hparams) -> dict[int, Any]:
    own = {"head_dim": _FULL_HEAD(hparams), "num_key_value_heads": _kv_heads(_FULL)(hparams)}
    return {i: dict(own) for i in hparams.layers if hparams["layer_types"][i] == _FULL}


def _two_ropes(hparams: Hparams) -> dict[str, Any]:
    head = _FULL_HEAD(hparams)
    full = Rope(("linear",))(replace(hparams, settings=hparams.settings | {"head_dim": head}))
    divisors = hparams.header.rope_factors.get(ROPE_FACTORS.tensor, [])
    turned = divisors.count(1.0)
    if min(divisors[turned:], default=_STILL) < _STILL:
        hparams.header.refuse(
            f"its {ROPE_FACTORS.tensor!r} does more than keep the last pairs still"
        )
    part = fraction(2 * turned, head)
    return {
        _FULL: full | {"rope_type": "proportional", "partial_rotary_factor": part},
        _SLIDING: {"rope_type": "default", "rope_theta": SLIDING_BASE(hparams)},
    }


def _own(name: str) -> Getter:
    return lambda hparams: hparams["per_layer_config"].get(hparams.layer, hparams.settings)[name]


def _is_used(spec: TensorSpec) -> Getter:
    """Whether a layer uses this tensor. GGUFs keep K and V even in layers that share a KV cache."""
    is_key, is_value = spec.tensor.startswith("attn_k"), spec.tensor.startswith("attn_v")
    return lambda hparams: (
        not (
            ((is_key or is_value) and _reuses_keys(hparams))
            or (is_value and hparams["attention_k_eq_v"] and hparams.layer_type == _FULL)
        )
    )


_ATTENTION = [only(_is_used(spec), spec)[0] for spec in (*QKV, OUTPUT, *HEAD_NORMS)]
_SPARE = [optional(TensorSpec(f"attn_{x}.weight", "", "", "unused")) for x in ("k", "v", "k_norm")]
_EACH = "hidden_size_per_layer_input"

GEMMA4 = Architecture(
    "gemma4",
    "Gemma4ForCausalLM",
    "Gemma 4",
    settings={
        "sliding_window": Key("attention.sliding_window", Length),
        "layer_types": _layer_types,
        **{name: getter for name, getter in DENSE.items() if name != "rope_parameters"},
        "head_dim": Key("attention.key_length_swa", Size),
        "num_key_value_heads": _kv_heads(_SLIDING),
        "intermediate_size": lambda hparams: hparams.each_layer("feed_forward_length", Size)[0],
        "per_layer_config": _per_layer,
        "rope_parameters": _two_ropes,
        "num_kv_shared_layers": _shared_layers,
        "use_double_wide_mlp": _double_wide,
        "attention_k_eq_v": _keys_are_values,
        "vocab_size_per_layer_input": lambda hparams: hparams["vocab_size"],
        _EACH: Key("embedding_length_per_layer_input", Count, 0),
        # llama.cpp ignores this key if the file has no router tensors.
        "num_experts": Key("expert_count", Count, None),
        "final_logit_softcapping": lambda hparams: (
            hparams.arch_key("final_logit_softcapping", NotNegative, 30.0) or None
        ),
    },
    layer=(
        FIRST_NORM,
        *_ATTENTION,
        *only(_reuses_keys, *_SPARE),
        *FEED_FORWARD,
        TensorSpec("layer_output_scale.weight", "layer_scalar", "", default=1.0),
        *only(
            lambda hparams: hparams[_EACH],
            matrix("inp_gate", "per_layer_input_gate", f"{_EACH} width"),
            matrix("proj", "per_layer_projection", f"width {_EACH}"),
            norm("post_norm", "post_per_layer_input_norm"),
        ),
    ),
    top=(
        EMBEDDING,
        FINAL_NORM,
        *OUTPUT_LAYER,
        ROPE_FACTORS,
        *only(
            lambda hparams: hparams[_EACH],
            matrix(
                "per_layer_token_embd", "model.embed_tokens_per_layer", "vocab_size all", "table"
            ),
            matrix("per_layer_model_proj", "model.per_layer_model_projection", "all width"),
            norm("per_layer_proj_norm", "model.per_layer_projection_norm", _EACH),
        ),
    ),
    sizes={
        **SIZES,
        "head": _own("head_dim"),
        "kv_heads": _own("num_key_value_heads"),
        "inner": lambda hparams: (
            hparams["intermediate_size"]
            * (1 + hparams["use_double_wide_mlp"] * _reuses_keys(hparams))
        ),
        "pairs": lambda hparams: _FULL_HEAD(hparams) // 2,
        "all": lambda hparams: len(hparams.layers) * hparams[_EACH],
        "cached": lambda hparams: 0 if _reuses_keys(hparams) else 2 * hparams["keys"],
    },
    forward=replace(GEMMA2.forward, attention_scale=lambda _: 1.0, normalizes_values=True),
    fixed={"attention.value_length": _FULL_HEAD},
    blocks=GEMMA2.blocks,
)
MOE = replace(
    GEMMA4,
    models="Gemma 4 with experts",
    chosen_by="blk.0.ffn_gate_inp.weight",
    settings={
        **GEMMA4.settings,
        **routing("num_experts", "top_k_experts"),
        "moe_intermediate_size": Key("expert_feed_forward_length", Size),
        "enable_moe_block": True,
    },
    layer=(
        *GEMMA4.layer,
        matrix("ffn_gate_inp", "router.proj", "experts width"),
        TensorSpec("ffn_gate_inp.scale", "router.scale", "width"),
        TensorSpec("ffn_down_exps.scale", "router.per_expert_scale", "experts", default=1.0),
        *experts("experts"),
        norm("pre_ffw_norm_2", "pre_feedforward_layernorm_2"),
        norm("post_ffw_norm_1", "post_feedforward_layernorm_1"),
        norm("post_ffw_norm_2", "post_feedforward_layernorm_2"),
    ),
    expert_gate="gelu_tanh",
)
RECORDS = (GEMMA4, MOE)
