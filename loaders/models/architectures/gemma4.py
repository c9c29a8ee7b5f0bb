"""Gemma 4: two head sizes, layers that share a KV cache, per-layer embeddings, and MoE."""

from dataclasses import replace

from .gemma import FEED_FORWARD, GEMMA2, SLIDING_BASE
from .hparams import Count, Getter, Hparams, Key, Length, NotNegative, Size
from .record import Architecture
from .rope import RopeParameters, proportional_rope
from .settings import DENSE, HEAD_SIZE, routing, sliding_layers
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

_FULL = "full_attention"
_SLIDING = "sliding_attention"
# The usual key gives the head size of the layers with full attention.
_FULL_HEAD = HEAD_SIZE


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
    key = "attention.shared_kv_layers"
    count: int = hparams.arch_key(key, Count, 0)
    kinds = hparams["layer_types"]
    # llama.cpp's full layers read the last cache, and its sliding ones the cache before that.
    sources = dict(zip((_FULL, _SLIDING), reversed(kinds[:-count]), strict=False))
    if count and any(sources.get(kind) != kind for kind in {_FULL, *kinds[-count:]}):
        hparams.refuse(key, f"is {count}, but those layers follow no sliding and full one to reuse")
    return count


def _shares_cache(layer: Hparams) -> bool:
    first_sharing = len(layer.layers) - layer["num_kv_shared_layers"]
    return layer.layer in layer.layers[first_sharing:]


def _layers_of_type(hparams: Hparams, kind: str) -> list[int]:
    return [index for index in hparams.layers if hparams["layer_types"][index] == kind]


def _kv_heads(hparams: Hparams, kind: str) -> int:
    key = "attention.head_count_kv"
    of_all = hparams.per_layer(key, Size, hparams["num_attention_heads"])
    of_kind = [of_all[index] for index in _layers_of_type(hparams, kind)]
    return hparams.common_value(key, of_kind or of_all)


def _has_double_wide_mlp(hparams: Hparams) -> bool:
    """Whether the layers that share a KV cache have an MLP of twice the others' width."""
    key = "feed_forward_length"
    usual = hparams["intermediate_size"]
    widths = hparams.per_layer(key, Size)
    doubled = [2 * usual if _shares_cache(layer) else usual for layer in hparams.all_layers()]
    if widths != doubled:
        hparams.common_value(key, widths)
    return bool(widths[-1] != usual)


def _mlp_width(layer: Hparams) -> int:
    usual: int = layer["intermediate_size"]
    return 2 * usual if layer["use_double_wide_mlp"] and _shares_cache(layer) else usual


def _keys_are_values(hparams: Hparams) -> bool:
    full = [hparams.at(index) for index in _layers_of_type(hparams, _FULL)]
    return any(layer.has("attn_k.weight") and not layer.has("attn_v.weight") for layer in full)


def _full_layer_settings(hparams: Hparams) -> dict[int, dict[str, int]]:
    settings = {"head_dim": _FULL_HEAD(hparams), "num_key_value_heads": _kv_heads(hparams, _FULL)}
    return {index: dict(settings) for index in _layers_of_type(hparams, _FULL)}


def _two_ropes(hparams: Hparams) -> dict[str, RopeParameters]:
    head = _FULL_HEAD(hparams)
    return {
        _FULL: proportional_rope(replace(hparams, settings=hparams.settings | {"head_dim": head})),
        _SLIDING: {"rope_type": "default", "rope_theta": SLIDING_BASE(hparams)},
    }


def _layer_setting(name: str) -> Getter:
    """A setting of which a layer with full attention has its own value."""
    return lambda layer: layer["per_layer_config"].get(layer.layer, layer.settings)[name]


def _logit_cap(hparams: Hparams) -> float | None:
    return hparams.arch_key("final_logit_softcapping", NotNegative, 30.0) or None


def _is_used(spec: TensorSpec) -> Getter:
    """Whether a layer uses this tensor. GGUFs keep K and V even in layers that share a KV cache."""
    is_key = spec.tensor.startswith("attn_k")
    is_value = spec.tensor.startswith("attn_v")

    def is_used(layer: Hparams) -> bool:
        if (is_key or is_value) and _shares_cache(layer):
            return False
        return not (is_value and layer["attention_k_eq_v"] and layer.layer_type == _FULL)

    return is_used


_ATTENTION = [only(_is_used(spec), spec)[0] for spec in (*QKV, OUTPUT, *HEAD_NORMS)]
_UNUSED = [
    optional(TensorSpec(tensor, "", "", "unused"))
    for tensor in ("attn_k.weight", "attn_v.weight", "attn_k_norm.weight")
]
# The size of the embedding that each layer has for itself.
_LAYER_EMBEDDING = "hidden_size_per_layer_input"

GEMMA4 = Architecture(
    "gemma4",
    "Gemma4ForCausalLM",
    "Gemma 4",
    settings={
        "sliding_window": Key("attention.sliding_window", Length),
        "layer_types": _layer_types,
        **{name: getter for name, getter in DENSE.items() if name != "rope_parameters"},
        "head_dim": Key("attention.key_length_swa", Size),
        "num_key_value_heads": lambda hparams: _kv_heads(hparams, _SLIDING),
        "intermediate_size": lambda hparams: hparams.per_layer("feed_forward_length", Size)[0],
        "per_layer_config": _full_layer_settings,
        "rope_parameters": _two_ropes,
        "num_kv_shared_layers": _shared_layers,
        "use_double_wide_mlp": _has_double_wide_mlp,
        "attention_k_eq_v": _keys_are_values,
        "vocab_size_per_layer_input": lambda hparams: hparams["vocab_size"],
        _LAYER_EMBEDDING: Key("embedding_length_per_layer_input", Count, 0),
        # llama.cpp ignores this key if the file has no router tensors.
        "num_experts": Key("expert_count", Count, None),
        "final_logit_softcapping": _logit_cap,
    },
    layer=(
        FIRST_NORM,
        *_ATTENTION,
        *only(_shares_cache, *_UNUSED),
        *FEED_FORWARD,
        TensorSpec("layer_output_scale.weight", "layer_scalar", "", default=1.0),
        *only(
            lambda hparams: hparams[_LAYER_EMBEDDING],
            matrix("inp_gate", "per_layer_input_gate", f"{_LAYER_EMBEDDING} width"),
            matrix("proj", "per_layer_projection", f"width {_LAYER_EMBEDDING}"),
            norm("post_norm", "post_per_layer_input_norm"),
        ),
    ),
    top=(
        EMBEDDING,
        FINAL_NORM,
        *OUTPUT_LAYER,
        ROPE_FACTORS,
        *only(
            lambda hparams: hparams[_LAYER_EMBEDDING],
            matrix(
                "per_layer_token_embd",
                "model.embed_tokens_per_layer",
                "vocab_size layer_embeddings",
                "table",
            ),
            matrix(
                "per_layer_model_proj", "model.per_layer_model_projection", "layer_embeddings width"
            ),
            norm("per_layer_proj_norm", "model.per_layer_projection_norm", _LAYER_EMBEDDING),
        ),
    ),
    sizes={
        **SIZES,
        "head": _layer_setting("head_dim"),
        "kv_heads": _layer_setting("num_key_value_heads"),
        "inner": _mlp_width,
        "pairs": lambda hparams: _FULL_HEAD(hparams) // 2,
        "layer_embeddings": lambda hparams: len(hparams.layers) * hparams[_LAYER_EMBEDDING],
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
