"""Roles, which map GGUF tensors to transformers' parameters, and the ones that models share."""

from dataclasses import dataclass, replace
from typing import Literal, TypeAlias

from .facts import Rule, has, lacks

# The first five kinds stay quantized: a Linear's matrix, an embedding table, a router's matrix,
# expert weights, and a 3D tensor with a matrix per attention head. "norm" and "values" are
# dequantized, "rope" is read with the header, and "unused" is never read.
Kind: TypeAlias = Literal[
    "matrix", "table", "router", "experts", "heads", "norm", "values", "rope", "unused"
]
# How llama.cpp's converter transformed transformers' values: w + 1, or -exp(w).
Change: TypeAlias = Literal["plus_one", "minus_exp"]


@dataclass(frozen=True)
class Role:
    """Says that the GGUF `tensor`, of `shape`, fills `parameter` if all the rules in `when` hold.

    Tensors for the same parameter are concatenated by rows. A matrix, a router or expert weights
    may also have a bias.
    """

    tensor: str
    parameter: str
    shape: str
    kind: Kind = "values"
    change: Change | None = None
    when: tuple[Rule, ...] = ()
    needs_bias: bool = False
    # If set, the file may omit the tensor, and the parameter is then filled with this value.
    default: float | None = None


Roles: TypeAlias = tuple[Role, ...]

SIZES: dict[str, Rule] = {
    "width": lambda f: f["hidden_size"],
    "inner": lambda f: f["intermediate_size"],
    "head": lambda f: f["head_dim"],
    "kv_heads": lambda f: f["num_key_value_heads"],
    "attended": lambda f: f["num_attention_heads"] * f["head"],
    "queries": lambda f: f["attended"],
    "keys": lambda f: f["kv_heads"] * f["head"],
    "qkv": lambda f: f["queries"] + 2 * f["keys"],
    # KV cache elements per token in this layer.
    "cached": lambda f: 2 * f["keys"],
    "pairs": lambda f: f.own("rope.dimension_count", int, f["head_dim"]) // 2,
    "experts": lambda f: f.own("expert_count", int),
    "expert_inner": lambda f: f.settings.get("moe_intermediate_size") or f["inner"],
    "expert_gate_up": lambda f: 2 * f["expert_inner"],
}


def matrix(tensor: str, module: str, shape: str, kind: Kind = "matrix") -> Role:
    return Role(f"{tensor}.weight", f"{module}.weight", shape, kind)


def norm(tensor: str, module: str, size: str = "width") -> Role:
    return Role(f"{tensor}.weight", f"{module}.weight", size, "norm")


def only(when: Rule, *roles: Role) -> Roles:
    return tuple(replace(role, when=(when, *role.when)) for role in roles)


def optional(role: Role) -> Role:
    return only(has(role.tensor), role)[0]


def biased(*roles: Role) -> Roles:
    return tuple(replace(role, needs_bias=True) for role in roles)


def plus_one(*roles: Role) -> Roles:
    """Mark norms that multiply by 1 + w: the GGUF stores 1 + w where transformers stores w."""
    return tuple(replace(r, change="plus_one") if r.kind == "norm" else r for r in roles)


def qkv(*modules: str) -> Roles:
    """Q, K and V: three matrices for `modules`, or one `qkv_proj`, whose bias may be in three."""
    parts = list(zip("qkv", modules, ("queries", "keys", "keys"), strict=True))
    apart = [matrix(f"attn_{x}", f"self_attn.{name}", f"{rows} width") for x, name, rows in parts]
    biases = [Role(f"attn_{x}.bias", "self_attn.qkv_proj.bias", rows) for x, _, rows in parts]
    return (
        *only(lacks("attn_qkv.weight"), *apart),
        *only(
            has("attn_qkv.weight"),
            matrix("attn_qkv", "self_attn.qkv_proj", "qkv width"),
            *only(lacks("attn_qkv.bias"), *only(has("attn_q.bias"), *biases)),
        ),
    )


def mlp(module: str = "mlp", suffix: str = "", inner: str = "inner") -> Roles:
    return (
        matrix(f"ffn_gate{suffix}", f"{module}.gate_proj", f"{inner} width"),
        matrix(f"ffn_up{suffix}", f"{module}.up_proj", f"{inner} width"),
        matrix(f"ffn_down{suffix}", f"{module}.down_proj", f"width {inner}"),
    )


def experts(module: str) -> Roles:
    def stack(part: str, parameter: str, shape: str) -> Role:
        return Role(f"ffn_{part}_exps.weight", f"{module}.{parameter}", shape, "experts")

    apart = [stack(part, "gate_up_proj", "experts expert_inner width") for part in ("gate", "up")]
    return (
        optional(stack("gate_up", "gate_up_proj", "experts expert_gate_up width")),
        *only(lacks("ffn_gate_up_exps.weight"), *apart),
        stack("down", "down_proj", "experts width expert_inner"),
    )


def moe(module: str = "mlp", router: str = "gate") -> Roles:
    choice = matrix("ffn_gate_inp", f"{module}.{router}", "experts width", "router")
    return choice, *experts(f"{module}.experts")


EMBEDDING = matrix("token_embd", "model.embed_tokens", "vocab_size width", "table")
OUTPUT_LAYER = (
    optional(matrix("output", "lm_head", "vocab_size width")),
    *only(
        lacks("output.weight"),
        Role("token_embd.weight", "lm_head.weight", "vocab_size width", "matrix"),
        optional(Role("output.bias", "lm_head.bias", "vocab_size")),
    ),
)
FINAL_NORM = norm("output_norm", "model.norm")
ROPE_FACTORS = Role("rope_freqs.weight", "", "pairs", "rope")
TOP = (EMBEDDING, FINAL_NORM, *OUTPUT_LAYER, optional(ROPE_FACTORS))

FIRST_NORM = norm("attn_norm", "input_layernorm")
SECOND_NORM = norm("ffn_norm", "post_attention_layernorm")
POST_ATTENTION_NORM = norm("post_attention_norm", "post_attention_layernorm")
QKV = qkv("q_proj", "k_proj", "v_proj")
OUTPUT = matrix("attn_output", "self_attn.o_proj", "width attended")
ATTENTION = (FIRST_NORM, *QKV, OUTPUT)
HEAD_NORMS = tuple(norm(f"attn_{x}_norm", f"self_attn.{x}_norm", "head") for x in "qk")
