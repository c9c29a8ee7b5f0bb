"""Qwen3.5 and Qwen3-Next, most of whose layers have a Gated DeltaNet in place of attention."""

from dataclasses import replace

from .hparams import Getter, Hparams, Key, Size, has, lacks, layer_is
from .qwen import MOE_AND_SHARED, ROUTING, SHARED_WIDTH
from .record import ATTENTION_BLOCK, Architecture, Block, Forward, Reorder, VllmClass, mlp_block
from .rope import Rope, RopeParameters, check_sections
from .settings import DENSE, EXPERT_WIDTH
from .tensor_specs import (
    FIRST_NORM,
    HEAD_NORMS,
    MTP,
    OUTPUT,
    POST_ATTENTION_NORM,
    QKV,
    SIZES,
    TOP,
    TensorSpec,
    TensorSpecs,
    matrix,
    mlp,
    only,
    optional,
    plus_one,
)

_IS_LINEAR = layer_is("linear_attention")


def _layer_types(hparams: Hparams) -> list[str]:
    key = "attention.recurrent_layers"
    if hparams.header.arch_key_name(key) in hparams.header.metadata:
        pattern = hparams.per_layer(key, bool | int)
    else:
        period = hparams.arch_key("full_attention_interval", Size, 4)
        pattern = [(layer + 1) % period != 0 for layer in hparams.layers]
    return ["linear_attention" if is_recurrent else "full_attention" for is_recurrent in pattern]


def _value_heads(hparams: Hparams) -> int:
    key = "ssm.time_step_rank"
    heads: int = hparams.arch_key(key, Size)
    key_heads = hparams["linear_num_key_heads"]
    if heads % key_heads:
        hparams.refuse(key, f"is {heads}: so many value heads cannot share {key_heads} key heads")
    return heads


def _rope_in_sections(hparams: Hparams) -> RopeParameters:
    check_sections(hparams, is_interleaved=True)
    return Rope(is_partial=True)(hparams)


_SETTINGS = {
    **DENSE,
    "rope_parameters": _rope_in_sections,
    "layer_types": _layer_types,
    "linear_conv_kernel_dim": Key("ssm.conv_kernel", Size),
    "linear_key_head_dim": Key("ssm.state_size", Size),
    "linear_value_head_dim": Key("ssm.state_size", Size),
    "linear_num_key_heads": Key("ssm.group_count", Size),
    "linear_num_value_heads": _value_heads,
}
_SIZES: dict[str, Getter] = {
    **SIZES,
    # `q_proj` also computes an output gate for each head, which doubles its rows.
    "queries": lambda hparams: 2 * hparams["attended"],
    "state": lambda hparams: hparams["linear_key_head_dim"],
    "value_heads": lambda hparams: hparams["linear_num_value_heads"],
    "linear_qk": lambda hparams: 2 * hparams["linear_num_key_heads"] * hparams["state"],
    "linear_v": lambda hparams: hparams["value_heads"] * hparams["state"],
    "linear_qkv": lambda hparams: hparams["linear_qk"] + hparams["linear_v"],
    "linear_qkvz": lambda hparams: hparams["linear_qkv"] + hparams["linear_v"],
    "linear_ba": lambda hparams: 2 * hparams["value_heads"],
}


def _mixers(inputs: TensorSpecs) -> TensorSpecs:
    delta_net = (
        *inputs,
        TensorSpec(
            "ssm_conv1d.weight", "linear_attn.conv1d.weight", "linear_qkv linear_conv_kernel_dim"
        ),
        TensorSpec("ssm_dt.bias", "linear_attn.dt_bias", "value_heads"),
        TensorSpec("ssm_a", "linear_attn.A_log", "value_heads", change="minus_exp"),
        TensorSpec("ssm_norm.weight", "linear_attn.norm.weight", "state"),
        matrix("ssm_out", "linear_attn.out_proj", "width linear_v"),
    )
    attention = only(layer_is("full_attention"), *QKV, OUTPUT, *HEAD_NORMS)
    return (*only(_IS_LINEAR, *delta_net), *attention)


def _layer(mixers: TensorSpecs, feed_forward: TensorSpecs) -> TensorSpecs:
    return plus_one(FIRST_NORM, *mixers, POST_ATTENTION_NORM, *feed_forward)


def _input(tensor: str, module: str, rows: str) -> TensorSpec:
    return matrix(tensor, f"linear_attn.{module}", f"{rows} width")


def _is_merged(hparams: Hparams) -> bool:
    return hparams.has("attn_qkv_gate.weight") or hparams.has("ssm_beta_alpha.weight")


_QKV = _input("attn_qkv", "in_proj_qkv", "linear_qkv")
# Z is the delta net's output gate.
_Z = _input("attn_gate", "in_proj_z", "linear_v")
_BETA = _input("ssm_beta", "in_proj_b", "value_heads")
_ALPHA = _input("ssm_alpha", "in_proj_a", "value_heads")
# Newer files merge QKV with Z, and beta with alpha. All then fill the block's fused matrix.
_MERGED = (
    optional(_input("attn_qkv_gate", "in_proj", "linear_qkvz")),
    *only(lacks("attn_qkv_gate.weight"), _QKV, _Z),
    optional(_input("ssm_beta_alpha", "in_proj", "linear_ba")),
    *only(lacks("ssm_beta_alpha.weight"), _BETA, _ALPHA),
)
_INPUTS = (
    *only(lambda hparams: not _is_merged(hparams), _QKV, _Z, _BETA, _ALPHA),
    *only(_is_merged, *(replace(spec, parameter="linear_attn.in_proj.weight") for spec in _MERGED)),
)
MIXERS = _mixers(_INPUTS)


def _round_robin(size: str | None = None, after: str | None = None) -> Getter:
    """The permutation of value heads: grouped by key head in transformers, round-robin in GGUF.

    `size` names the rows per head (default 1), and `after` the leading rows that stay in place.
    """

    def order(hparams: Hparams) -> list[int] | None:
        key_heads = hparams["linear_num_key_heads"]
        value_heads = hparams["value_heads"]
        if not _IS_LINEAR(hparams) or key_heads in (1, value_heads):
            return None
        head_rows = hparams[size] if size else 1
        start = hparams[after] if after else 0
        rows = list(range(start))
        for key_head in range(key_heads):
            for value_head in range(key_head, value_heads, key_heads):
                first = start + value_head * head_rows
                rows += range(first, first + head_rows)
        return rows

    return order


_DELTA_NET_BLOCK = Block(
    "linear_attn",
    ("in_proj_qkv", "in_proj_z", "in_proj_b", "in_proj_a"),
    "in_proj",
    "out_proj",
    "heads",
)
QWEN3_5 = Architecture(
    "qwen35",
    "Qwen3_5ForCausalLM",
    "Qwen3.5",
    settings=_SETTINGS,
    layer=_layer(MIXERS, mlp()),
    top=plus_one(*TOP),
    sizes=_SIZES,
    forward=Forward(round_robin_value_heads=True),
    fixed={"ssm.inner_size": lambda hparams: hparams["linear_v"]},
    reorders=(
        Reorder("linear_attn.in_proj_qkv.weight", _round_robin("state", after="linear_qk")),
        Reorder("linear_attn.conv1d.weight", _round_robin("state", after="linear_qk")),
        Reorder("linear_attn.in_proj_z.weight", _round_robin("state")),
        Reorder("linear_attn.in_proj_b.weight", _round_robin()),
        Reorder("linear_attn.in_proj_a.weight", _round_robin()),
        Reorder("linear_attn.dt_bias", _round_robin()),
        Reorder("linear_attn.A_log", _round_robin()),
        Reorder("linear_attn.out_proj.weight", _round_robin("state"), "cols"),
    ),
    blocks=(ATTENTION_BLOCK, _DELTA_NET_BLOCK, mlp_block()),
    mtp=MTP,
    splits=False,
    # The recurrent state is float32, as in llama.cpp.
    vllm_class=VllmClass(settings={"mamba_ssm_dtype": "float32"}),
)
QWEN3_5_MOE = replace(
    QWEN3_5,
    name="qwen35moe",
    model_class="Qwen3_5MoeForCausalLM",
    models="Qwen3.5-MoE",
    settings={
        **_SETTINGS,
        "intermediate_size": Key("feed_forward_length", int, EXPERT_WIDTH),
        **ROUTING,
        **SHARED_WIDTH,
    },
    layer=_layer(MIXERS, MOE_AND_SHARED),
    blocks=(ATTENTION_BLOCK, _DELTA_NET_BLOCK, mlp_block("mlp.shared_expert")),
    expert_gate="silu",
)


def _by_key_head(hparams: Hparams) -> list[int] | None:
    """Permutes `in_proj_qkvz`: transformers groups rows by key head, GGUF by q, k, v, z."""
    if not _IS_LINEAR(hparams) or hparams.has("ssm_in.weight"):
        return None
    key_heads = hparams["linear_num_key_heads"]
    key_rows = hparams["state"]
    value_rows = hparams["linear_v"] // key_heads
    # For each of q, k, v and z: its first row, and how many of its rows belong to one key head.
    parts = [
        (0, key_rows),
        (key_heads * key_rows, key_rows),
        (hparams["linear_qk"], value_rows),
        (hparams["linear_qkv"], value_rows),
    ]
    rows: list[int] = []
    for key_head in range(key_heads):
        for start, count in parts:
            first = start + key_head * count
            rows += range(first, first + count)
    return rows


_NEXT_INPUTS = (
    *only(has("ssm_in.weight"), _input("ssm_in", "in_proj_qkvz", "linear_qkvz")),
    *only(
        lacks("ssm_in.weight"),
        _input("attn_qkv", "in_proj_qkvz", "linear_qkv"),
        _input("attn_gate", "in_proj_qkvz", "linear_v"),
    ),
    _input("ssm_ba", "in_proj_ba", "linear_ba"),
)
QWEN3_NEXT = replace(
    QWEN3_5_MOE,
    name="qwen3next",
    model_class="Qwen3NextForCausalLM",
    models="Qwen3-Next",
    settings={**QWEN3_5_MOE.settings, "rope_parameters": Rope(is_partial=True)},
    layer=_layer(_mixers(_NEXT_INPUTS), MOE_AND_SHARED),
    forward=Forward(),
    reorders=(Reorder("linear_attn.in_proj_qkvz.weight", _by_key_head),),
    blocks=(ATTENTION_BLOCK, mlp_block("mlp.shared_expert")),
)
RECORDS = (QWEN3_5, QWEN3_5_MOE, QWEN3_NEXT)
