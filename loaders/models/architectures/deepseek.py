"""DeepSeek-V3, with latent attention (MLA), and GLM-4-MoE, which has the same MoE router."""

from collections.abc import Callable

from .hparams import Count, Getter, Hparams, Key, NotNegative, Size, any_layer_has, has, lacks
from .record import ATTENTION_BLOCK, Architecture, Forward, mlp_block
from .rope import LOG_MULTIPLIER, SCALE, Rope, RopeParameters, check_sections
from .settings import DENSE, EXPERT_WIDTH, routing
from .tensor_specs import (
    ATTENTION,
    FIRST_NORM,
    HEAD_NORMS,
    MTP,
    OUTPUT,
    POST_ATTENTION_NORM,
    SECOND_NORM,
    SIZES,
    TensorSpec,
    matrix,
    mlp,
    moe,
    norm,
    only,
)

# GLM-4.7-Flash's vocabulary and layers, without and with its MTP layer.
_GLM_FLASH = ((154880, 47), (154880, 48))
# The router's scoring functions, by the value of `expert_gating_func`. 0 leaves it unstated.
_SCORINGS = {1: "softmax", 2: "sigmoid"}


def _deepseek_scoring(hparams: Hparams) -> str:
    """Early GLM-4.7-Flash files state none, and llama.cpp recognizes them by their sizes."""
    is_glm_flash = (hparams["vocab_size"], len(hparams.layers)) in _GLM_FLASH
    return "sigmoid" if is_glm_flash else "softmax"


def _scoring(default: Callable[[Hparams], str]) -> Getter:
    def scoring(hparams: Hparams) -> str:
        key = "expert_gating_func"
        number = hparams.arch_key(key, Count, 0)
        if number == 0:
            return default(hparams)
        if number not in _SCORINGS:
            hparams.refuse(key, f"is {number}, which is neither softmax nor sigmoid")
        return _SCORINGS[number]

    return scoring


def _groups_used(hparams: Hparams) -> int:
    """transformers' `topk_group`. Each group needs two experts, as its score sums its top two."""
    groups = hparams["n_group"]
    if groups == 1:
        return 1
    group_size, left_over = divmod(hparams["n_routed_experts"], groups)
    if left_over or group_size < 2:
        hparams.refuse("expert_group_count", f"is {groups}, which makes no equal groups of experts")
    key = "expert_group_used_count"
    used: int = hparams.arch_key(key, Size)
    if used > groups or used * group_size < hparams["num_experts_per_tok"]:
        hparams.refuse(key, f"is {used}, of {groups} groups of {group_size} experts")
    return used


_ROUTING = {
    **routing("n_routed_experts"),
    "moe_intermediate_size": EXPERT_WIDTH,
    "n_shared_experts": Key("expert_shared_count", Size),
    "first_k_dense_replace": Key("leading_dense_block_count", Count, 0),
    "norm_topk_prob": Key("expert_weights_norm", bool, False),
    "routed_scaling_factor": Key("expert_weights_scale", NotNegative, 1.0),
    "n_group": Key("expert_group_count", Count, 1),
    "topk_group": _groups_used,
}
_FEED_FORWARD = (
    *only(lambda hparams: hparams.layer < hparams["first_k_dense_replace"], *mlp()),
    *only(
        lambda hparams: hparams.layer >= hparams["first_k_dense_replace"],
        *moe(),
        TensorSpec("exp_probs_b.bias", "mlp.gate.e_score_correction_bias", "experts", default=0.0),
        *mlp("mlp.shared_experts", "_shexp", "shared"),
    ),
)
_SIZES: dict[str, Getter] = {
    **SIZES,
    "shared": lambda hparams: hparams["n_shared_experts"] * hparams["expert_inner"],
}
_BLOCKS = (mlp_block(), mlp_block("mlp.shared_experts"))


def _head_size(kind: str) -> Key:
    """The key or value head size: the `_mla` key, or in older files the usual one.

    Where the `_mla` keys exist, the usual ones give the latent's widths.
    """
    return Key(f"attention.{kind}_length_mla", Count, Key(f"attention.{kind}_length", Size))


def _size_without_rope(hparams: Hparams) -> int:
    size: int = _head_size("key")(hparams) - hparams["qk_rope_head_dim"]
    if size < 1:
        hparams.refuse("rope.dimension_count", "leaves nothing of a head for the latent")
    return size


def _rope_and_score_scale(hparams: Hparams) -> RopeParameters:
    """RoPE parameters. YaRN scales all scores, and without a log multiplier also RoPE's output."""
    rope = Rope(("yarn",))(hparams)
    multiplier = round(10 * LOG_MULTIPLIER(hparams), 6)
    if rope["rope_type"] != "yarn":
        return rope
    if not multiplier:
        return {**rope, "mscale_all_dim": 1.0}
    return {**rope, "mscale": multiplier, "mscale_all_dim": multiplier}


DEEPSEEK = Architecture(
    "deepseek2",
    "DeepseekV3ForCausalLM",
    "DeepSeek-V3, DeepSeek-R1",
    settings={
        **DENSE,
        "head_dim": Key("rope.dimension_count", Size),
        "num_key_value_heads": lambda hparams: hparams["num_attention_heads"],
        "rope_parameters": _rope_and_score_scale,
        "qk_rope_head_dim": lambda hparams: hparams["head_dim"],
        "qk_nope_head_dim": _size_without_rope,
        "v_head_dim": _head_size("value"),
        "q_lora_rank": Key("attention.q_lora_rank", Count, None),
        "kv_lora_rank": Key("attention.kv_lora_rank", Size),
        **_ROUTING,
        "scoring_func": _scoring(_deepseek_scoring),
    },
    layer=(
        FIRST_NORM,
        *only(
            lambda hparams: not hparams["q_lora_rank"],
            matrix("attn_q", "self_attn.q_proj", "queries width"),
        ),
        *only(
            lambda hparams: hparams["q_lora_rank"],
            matrix("attn_q_a", "self_attn.q_a_proj", "q_lora_rank width"),
            norm("attn_q_a_norm", "self_attn.q_a_layernorm", "q_lora_rank"),
            matrix("attn_q_b", "self_attn.q_b_proj", "queries q_lora_rank"),
        ),
        matrix("attn_kv_a_mqa", "self_attn.kv_a_proj_with_mqa", "compressed width"),
        norm("attn_kv_a_norm", "self_attn.kv_a_layernorm", "latent"),
        *only(
            has("attn_kv_b.weight"), matrix("attn_kv_b", "self_attn.kv_b_proj", "expanded latent")
        ),
        *only(
            lacks("attn_kv_b.weight"),
            matrix("attn_k_b", "self_attn.k_b_proj", "heads latent qk_nope_head_dim", "heads"),
            matrix("attn_v_b", "self_attn.v_b_proj", "heads v_head_dim latent", "heads"),
        ),
        OUTPUT,
        SECOND_NORM,
        *_FEED_FORWARD,
    ),
    sizes={
        **_SIZES,
        "heads": lambda hparams: hparams["num_attention_heads"],
        "latent": lambda hparams: hparams["kv_lora_rank"],
        "compressed": lambda hparams: hparams["latent"] + hparams["qk_rope_head_dim"],
        "key_size": lambda hparams: hparams["qk_nope_head_dim"] + hparams["qk_rope_head_dim"],
        "queries": lambda hparams: hparams["heads"] * hparams["key_size"],
        "expanded_head": lambda hparams: hparams["qk_nope_head_dim"] + hparams["v_head_dim"],
        "expanded": lambda hparams: hparams["heads"] * hparams["expanded_head"],
        "attended": lambda hparams: hparams["heads"] * hparams["v_head_dim"],
    },
    forward=Forward(interleaves_rope=True),
    fixed={
        # Any value is accepted: it is the latent's width, or in older files a head's.
        "attention.value_length": lambda hparams: hparams.arch_key("attention.value_length", Size),
        "attention.temperature_scale": 0.0,
        SCALE.name: 1.0,
    },
    blocks=_BLOCKS,
    mtp=MTP,
    expert_gate="silu",
)


def _rope_in_sections(hparams: Hparams) -> RopeParameters:
    check_sections(hparams, is_interleaved=False)
    return Rope(is_partial=True)(hparams)


GLM = Architecture(
    "glm4moe",
    "Glm4MoeForCausalLM",
    "GLM-4.5, GLM-4.6",
    settings={
        **DENSE,
        "rope_parameters": _rope_in_sections,
        "use_qk_norm": any_layer_has("attn_q_norm.weight", "attn_k_norm.weight"),
        **_ROUTING,
        "scoring_func": _scoring(lambda _: "sigmoid"),
    },
    layer=(
        *ATTENTION,
        *only(lambda hparams: hparams["use_qk_norm"], *HEAD_NORMS),
        POST_ATTENTION_NORM,
        *_FEED_FORWARD,
    ),
    sizes=_SIZES,
    blocks=(ATTENTION_BLOCK, *_BLOCKS),
    expert_gate="silu",
    overflows_float16=True,
    mtp=MTP,
)
RECORDS = (DEEPSEEK, GLM)
