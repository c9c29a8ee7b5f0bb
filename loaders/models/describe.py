"""Gives the engine's `ModelConfig`, from the settings that an architecture's record has read."""

import math

from qpack.loaders.core.backend import RoutingRule
from qpack.loaders.operators.moe import LEAST_SUM
from .architectures import architecture_of
from .architectures.hparams import Hparams, Settings
from .architectures.rope import BETA_FAST, BETA_SLOW, SCALE, RopeParameters
from .architectures.tensor_specs import ROPE_FACTORS
from .model_config import (
    AttentionConfig,
    DeltaNetConfig,
    GateCaps,
    LatentAttentionConfig,
    LogScaling,
    MixerConfig,
    ModelConfig,
    RelativeAttentionConfig,
    RopeConfig,
    ShortConvConfig,
    Yarn,
)
from .tensor_map import match_tensors, tensor_names


def describe_model(hparams: Hparams) -> ModelConfig:
    """Refuses a file whose tensors do not fit its settings."""
    record = architecture_of(hparams.header)
    settings = hparams.settings
    tensors = [*tensor_names(match_tensors(hparams)), *hparams.header.rope_factors]
    width = settings["hidden_size"]
    embedding_scale = settings.get("embedding_multiplier", 1.0)
    if record.forward.scales_embedding:
        embedding_scale = math.sqrt(width)
    epsilon_name = "rms_norm_eps" if "rms_norm_eps" in settings else "layer_norm_epsilon"
    activation = record.forward.activation
    return ModelConfig(
        architecture=record.name,
        tensors=tuple(dict.fromkeys(tensors)),
        vocabulary=settings["vocab_size"],
        width=width,
        context=settings["max_position_embeddings"],
        mixers=tuple(describe_mixer(layer) for layer in hparams.all_layers()),
        norm_epsilon=settings[epsilon_name],
        activation=activation,
        is_gated=record.forward.has_gated_mlp,
        routing=_routing(settings) if record.expert_gate else None,
        expert_gate=record.expert_gate or activation,
        embedding_scale=embedding_scale,
        residual_scale=settings.get("residual_multiplier", 1.0),
        logit_scale=1 / settings.get("logits_scaling", 1.0),
        logit_cap=settings.get("final_logit_softcapping"),
        layer_embedding_size=settings.get("hidden_size_per_layer_input", 0),
        residuals=settings.get("residuals"),
        expert_caps=_expert_caps(settings),
        least_routing_sum=settings.get("least_routing_sum", LEAST_SUM),
    )


def _expert_caps(settings: Settings) -> GateCaps | None:
    if "mlp_gate_softcap" not in settings:
        return None
    return GateCaps(settings["mlp_gate_softcap"], settings["mlp_up_softcap"])


def _routing(settings: Settings) -> RoutingRule:
    return RoutingRule(
        chosen=settings.get("num_experts_per_tok") or settings["top_k_experts"],
        is_sigmoid=settings.get("scoring_func") == "sigmoid",
        normalizes=settings.get("norm_topk_prob", True),
        scale=settings.get("routed_scaling_factor", 1.0),
        groups=settings.get("n_group", 1),
        groups_used=settings.get("topk_group", 1),
    )


def describe_mixer(layer: Hparams) -> MixerConfig:
    kind = layer.layer_type
    if kind == "conv":
        return ShortConvConfig(taps=layer["conv_L_cache"])
    if kind == "linear_attention":
        forward = architecture_of(layer.header).forward
        return DeltaNetConfig(
            key_heads=layer["linear_num_key_heads"],
            value_heads=layer["linear_num_value_heads"],
            head_size=layer["linear_key_head_dim"],
            taps=layer["linear_conv_kernel_dim"],
            is_round_robin=forward.round_robin_value_heads,
            output_gate=forward.delta_net_gate,
        )
    if "kv_lora_rank" in layer.settings:
        return _latent_attention(layer)
    if "d_rel" in layer.settings:
        return _relative_attention(layer, kind)
    return _attention(layer, kind)


def describe_ropes(hparams: Hparams) -> dict[str, RopeConfig]:
    """The RoPE of each type of layer that has one."""
    ropes = {}
    for layer in hparams.all_layers():
        mixer = describe_mixer(layer)
        if isinstance(mixer, AttentionConfig | LatentAttentionConfig) and mixer.rope:
            ropes[layer.layer_type] = mixer.rope
    return ropes


def _attention(layer: Hparams, kind: str) -> AttentionConfig:
    forward = architecture_of(layer.header).forward
    settings = layer.settings
    parameters = settings.get("rope_parameters", {})
    parameters = parameters.get(kind, parameters)
    # Despite its name, `no_rope_layers` holds 1 for a layer that uses RoPE.
    uses_rope = settings["no_rope_layers"][layer.layer] if "no_rope_layers" in settings else True
    return AttentionConfig(
        heads=layer["num_attention_heads"],
        kv_heads=layer["kv_heads"],
        head_size=layer["head"],
        scale=forward.attention_scale(layer),
        rope=_rope(layer, parameters, kind) if parameters and uses_rope else None,
        window=settings["sliding_window"] if kind == "sliding_attention" else None,
        score_cap=settings.get("attn_logit_softcapping"),
        temperature=parameters.get("llama_4_scaling_beta", 0.0),
        is_gated=layer["queries"] > layer["attended"],
        normalizes_values=forward.normalizes_values,
        shares_cache_of=_source_of_cache(layer, kind),
        indexer=settings["indexers"][layer.layer] if "indexers" in settings else None,
    )


def _relative_attention(layer: Hparams, kind: str) -> RelativeAttentionConfig:
    slides = kind == "sliding_attention"
    scaling = LogScaling(layer["log_scale_floor"], layer["log_scale_alpha"])
    return RelativeAttentionConfig(
        heads=layer["num_attention_heads"],
        kv_heads=layer["kv_heads"],
        head_size=layer["head"],
        window=layer["sliding_window"] if slides else None,
        relative_size=layer["d_rel"],
        clip=layer["qk_clip"],
        relative_clip=layer["relative_clip"],
        log_scaling=None if slides else scaling,
    )


def _source_of_cache(layer: Hparams, kind: str) -> int | None:
    """The last layers may read the cache of the last layer of their kind that has one."""
    sharing_layers = layer.settings.get("num_kv_shared_layers", 0)
    with_caches = range(len(layer.layers) - sharing_layers)
    if not sharing_layers or layer.layer in with_caches:
        return None
    return max(index for index in with_caches if layer["layer_types"][index] == kind)


def _latent_attention(layer: Hparams) -> LatentAttentionConfig:
    parameters = layer["rope_parameters"]
    key_size = layer["qk_nope_head_dim"] + layer["qk_rope_head_dim"]
    magnitude = _yarn_magnitude(parameters, parameters.get("mscale_all_dim", 0.0))
    return LatentAttentionConfig(
        heads=layer["num_attention_heads"],
        latent_size=layer["kv_lora_rank"],
        nope_size=layer["qk_nope_head_dim"],
        value_size=layer["v_head_dim"],
        scale=magnitude**2 / math.sqrt(key_size),
        rope=_rope(layer, parameters, "full_attention"),
    )


def _rope(layer: Hparams, parameters: RopeParameters, kind: str) -> RopeConfig:
    scaling = parameters["rope_type"]
    # Gemma 4 exempts its last pairs from RoPE by huge divisors, so the whole head counts.
    part = 1.0 if scaling == "proportional" else parameters.get("partial_rotary_factor", 1.0)
    has_two_ropes = kind in layer["rope_parameters"]
    divisors = layer.header.rope_factors.get(ROPE_FACTORS.tensor, ())
    if has_two_ropes and kind == "sliding_attention":
        divisors = ()
    magnitude = SCALE(layer)
    yarn = None
    if scaling == "yarn":
        yarn = Yarn(
            beta_fast=parameters.get("beta_fast", BETA_FAST),
            beta_slow=parameters.get("beta_slow", BETA_SLOW),
            truncates=parameters.get("truncate", True),
        )
        magnitude *= _yarn_attention_factor(parameters)
    return RopeConfig(
        dimensions=int(layer["head"] * part),
        is_interleaved=architecture_of(layer.header).forward.interleaves_rope,
        base=parameters["rope_theta"],
        magnitude=magnitude,
        original_context=parameters.get(
            "original_max_position_embeddings", layer["max_position_embeddings"]
        ),
        factor=1.0 if scaling == "longrope" else parameters.get("factor", 1.0),
        yarn=yarn,
        divisors=tuple(parameters.get("short_factor", divisors)),
        long_divisors=tuple(parameters.get("long_factor", ())),
    )


def _yarn_attention_factor(parameters: RopeParameters) -> float:
    if stated := parameters.get("attention_factor"):
        return stated
    if parameters.get("mscale") and parameters.get("mscale_all_dim"):
        of_rope = _yarn_magnitude(parameters, parameters["mscale"])
        return of_rope / _yarn_magnitude(parameters, parameters["mscale_all_dim"])
    return _yarn_magnitude(parameters, 1.0)


def _yarn_magnitude(parameters: RopeParameters, multiplier: float) -> float:
    return 1 + 0.1 * multiplier * math.log(max(parameters.get("factor", 1.0), 1.0))
