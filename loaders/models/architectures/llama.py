"""Llama and its close variants: Mixtral, Ministral 3 and SmolLM3."""

from dataclasses import replace

from .hparams import Hparams, any_layer_has
from .record import ATTENTION_BLOCK, Architecture, Forward, mlp_block
from .rope import LOG_MULTIPLIER, ORIGINAL_CONTEXT, Rope, RopeParameters
from .settings import DENSE, routing
from .tensor_specs import ATTENTION, SECOND_NORM, mlp, moe

LLAMA = Architecture(
    "llama",
    "LlamaForCausalLM",
    "Llama, Mistral, SmolLM2",
    settings={**DENSE, "mlp_bias": any_layer_has("ffn_gate.bias", "ffn_up.bias", "ffn_down.bias")},
    layer=(*ATTENTION, SECOND_NORM, *mlp()),
    forward=Forward(interleaves_rope=True),
    interleaved=("q_proj", "k_proj"),
    blocks=(ATTENTION_BLOCK, mlp_block()),
)
MIXTRAL = replace(
    LLAMA,
    model_class="MixtralForCausalLM",
    models="Mixtral",
    chosen_by="blk.0.ffn_gate_inp.weight",
    settings={**DENSE, **routing("num_local_experts")},
    layer=(*ATTENTION, SECOND_NORM, *moe()),
    expert_gate="silu",
)


def _rope_with_temperature(hparams: Hparams) -> RopeParameters:
    """RoPE parameters with Llama 4's scaling of queries, which grows past the original context."""
    rope = Rope()(hparams)
    if (multiplier := LOG_MULTIPLIER(hparams)) and rope["rope_type"] == "yarn":
        rope |= {"mscale": 1.0, "mscale_all_dim": multiplier}
    return {
        **rope,
        "original_max_position_embeddings": ORIGINAL_CONTEXT(hparams),
        "llama_4_scaling_beta": hparams.arch_key("attention.temperature_scale", float, 0.0),
    }


MINISTRAL = replace(
    LLAMA,
    name="mistral3",
    model_class="Ministral3ForCausalLM",
    models="Ministral 3",
    settings={**DENSE, "rope_parameters": _rope_with_temperature},
)


def _layers_with_rope(hparams: Hparams) -> list[int]:
    key = "attention.rope_pattern"
    if hparams.is_list(key):
        pattern = hparams.per_layer(key, bool | int)
    else:
        pattern = [layer % 4 != 3 for layer in hparams.layers]
    return [1 if uses_rope else 0 for uses_rope in pattern]


SMOLLM3 = replace(
    MINISTRAL,
    name="smollm3",
    model_class="SmolLM3ForCausalLM",
    models="SmolLM3",
    # Despite its name, `no_rope_layers` holds 1 for a layer that uses RoPE.
    settings={**LLAMA.settings, "no_rope_layers": _layers_with_rope},
)
RECORDS = (LLAMA, MIXTRAL, MINISTRAL, SMOLLM3)
