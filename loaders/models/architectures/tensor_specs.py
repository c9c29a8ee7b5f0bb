"""How GGUF tensors map to transformers' parameters, and the mappings that models share."""

from dataclasses import dataclass, replace
from typing import Literal, TypeAlias

from .hparams import Getter, Hparams, has, lacks

# The first five kinds stay quantized: a Linear's matrix, an embedding table, a router's matrix,
# expert weights, and a 3D tensor with a matrix per attention head. "norm" and "values" are
# dequantized, "rope" is read with the header, and "unused" is never read.
Kind: TypeAlias = Literal[
    "matrix", "table", "router", "experts", "heads", "norm", "values", "rope", "unused"
]
# How llama.cpp's converter transformed transformers' values: w + 1, or -exp(w).
Change: TypeAlias = Literal["plus_one", "minus_exp"]


@dataclass(frozen=True)
class TensorSpec:
    """Says that the GGUF `tensor`, of `shape`, fills `parameter` if all the getters in `when` hold.

    Tensors for the same parameter are concatenated by rows. A matrix, a router or expert weights
    may also have a bias.
    """

    tensor: str
    parameter: str
    shape: str
    kind: Kind = "values"
    change: Change | None = None
    when: tuple[Getter, ...] = ()
    needs_bias: bool = False
    # If set, the file may omit the tensor, and the parameter is then filled with this value.
    default: float | None = None


TensorSpecs: TypeAlias = tuple[TensorSpec, ...]


def _rope_pairs(hparams: Hparams) -> int:
    dimensions: int = hparams.arch_key("rope.dimension_count", int, hparams["head_dim"])
    return dimensions // 2


def _expert_width(hparams: Hparams) -> int:
    return int(hparams.settings.get("moe_intermediate_size") or hparams["inner"])


# The sizes that a spec's shape can name, beside the settings. "inner" is an MLP's width, and
# "attended" that of attention's output.
SIZES: dict[str, Getter] = {
    "width": lambda hparams: hparams["hidden_size"],
    "two_widths": lambda hparams: 2 * hparams["width"],
    "inner": lambda hparams: hparams["intermediate_size"],
    "head": lambda hparams: hparams["head_dim"],
    "kv_heads": lambda hparams: hparams["num_key_value_heads"],
    "attended": lambda hparams: hparams["num_attention_heads"] * hparams["head"],
    "queries": lambda hparams: hparams["attended"],
    "keys": lambda hparams: hparams["kv_heads"] * hparams["head"],
    "qkv": lambda hparams: hparams["queries"] + 2 * hparams["keys"],
    "pairs": _rope_pairs,
    "experts": lambda hparams: hparams.arch_key("expert_count", int),
    "expert_inner": _expert_width,
    "expert_gate_up": lambda hparams: 2 * hparams["expert_inner"],
}


def matrix(tensor: str, module: str, shape: str, kind: Kind = "matrix") -> TensorSpec:
    return TensorSpec(f"{tensor}.weight", f"{module}.weight", shape, kind)


def norm(tensor: str, module: str, size: str = "width") -> TensorSpec:
    return TensorSpec(f"{tensor}.weight", f"{module}.weight", size, "norm")


def engine_matrix(tensor: str, shape: str) -> TensorSpec:
    """For a model that only the engine runs, so that no parameter has another name."""
    return matrix(tensor, tensor, shape)


def engine_values(tensor: str, shape: str, suffix: str = "weight") -> TensorSpec:
    return TensorSpec(f"{tensor}.{suffix}", f"{tensor}.{suffix}", shape)


def only(when: Getter, *specs: TensorSpec) -> TensorSpecs:
    return tuple(replace(spec, when=(when, *spec.when)) for spec in specs)


def optional(spec: TensorSpec) -> TensorSpec:
    return only(has(spec.tensor), spec)[0]


def biased(*specs: TensorSpec) -> TensorSpecs:
    return tuple(replace(spec, needs_bias=True) for spec in specs)


def plus_one(*specs: TensorSpec) -> TensorSpecs:
    """Mark norms that multiply by 1 + w: the GGUF stores 1 + w where transformers stores w."""
    return tuple(
        replace(spec, change="plus_one") if spec.kind == "norm" else spec for spec in specs
    )


def qkv(*modules: str) -> TensorSpecs:
    """Q, K and V: three matrices for `modules`, or one `qkv_proj`, whose bias may be in three."""
    separate = []
    biases = []
    for letter, module, rows in zip("qkv", modules, ("queries", "keys", "keys"), strict=True):
        separate.append(matrix(f"attn_{letter}", f"self_attn.{module}", f"{rows} width"))
        biases.append(TensorSpec(f"attn_{letter}.bias", "self_attn.qkv_proj.bias", rows))
    return (
        *only(lacks("attn_qkv.weight"), *separate),
        *only(
            has("attn_qkv.weight"),
            matrix("attn_qkv", "self_attn.qkv_proj", "qkv width"),
            *only(lacks("attn_qkv.bias"), *only(has("attn_q.bias"), *biases)),
        ),
    )


def mlp(module: str = "mlp", suffix: str = "", inner: str = "inner") -> TensorSpecs:
    return (
        matrix(f"ffn_gate{suffix}", f"{module}.gate_proj", f"{inner} width"),
        matrix(f"ffn_up{suffix}", f"{module}.up_proj", f"{inner} width"),
        matrix(f"ffn_down{suffix}", f"{module}.down_proj", f"width {inner}"),
    )


def experts(module: str) -> TensorSpecs:
    def stack(part: str, parameter: str, shape: str) -> TensorSpec:
        return TensorSpec(f"ffn_{part}_exps.weight", f"{module}.{parameter}", shape, "experts")

    separate = [
        stack(part, "gate_up_proj", "experts expert_inner width") for part in ("gate", "up")
    ]
    return (
        optional(stack("gate_up", "gate_up_proj", "experts expert_gate_up width")),
        *only(lacks("ffn_gate_up_exps.weight"), *separate),
        stack("down", "down_proj", "experts width expert_inner"),
    )


def moe(module: str = "mlp", router: str = "gate") -> TensorSpecs:
    """`router` is the router's module, which most of transformers' models call "gate"."""
    router_spec = matrix("ffn_gate_inp", f"{module}.{router}", "experts width", "router")
    return router_spec, *experts(f"{module}.experts")


EMBEDDING = matrix("token_embd", "model.embed_tokens", "vocab_size width", "table")
OUTPUT_LAYER = (
    optional(matrix("output", "lm_head", "vocab_size width")),
    *only(
        lacks("output.weight"),
        TensorSpec("token_embd.weight", "lm_head.weight", "vocab_size width", "matrix"),
        optional(TensorSpec("output.bias", "lm_head.bias", "vocab_size")),
    ),
)
FINAL_NORM = norm("output_norm", "model.norm")
ROPE_FACTORS = TensorSpec("rope_freqs.weight", "", "pairs", "rope")
TOP = (EMBEDDING, FINAL_NORM, *OUTPUT_LAYER, optional(ROPE_FACTORS))

FIRST_NORM = norm("attn_norm", "input_layernorm")
SECOND_NORM = norm("ffn_norm", "post_attention_layernorm")
POST_ATTENTION_NORM = norm("post_attention_norm", "post_attention_layernorm")
QKV = qkv("q_proj", "k_proj", "v_proj")
OUTPUT = matrix("attn_output", "self_attn.o_proj", "width attended")
ATTENTION = (FIRST_NORM, *QKV, OUTPUT)
HEAD_NORMS = (
    norm("attn_q_norm", "self_attn.q_norm", "head"),
    norm("attn_k_norm", "self_attn.k_norm", "head"),
)
# An MTP layer of DeepSeek-V3's kind has these beside an ordinary layer's. Only the engine runs it.
MTP = (
    norm("nextn.enorm", "enorm"),
    norm("nextn.hnorm", "hnorm"),
    matrix("nextn.eh_proj", "eh_proj", "width two_widths"),
    optional(matrix("nextn.embed_tokens", "embed_tokens", "vocab_size width", "table")),
    optional(norm("nextn.shared_head_norm", "shared_head.norm")),
    optional(matrix("nextn.shared_head_head", "shared_head.head", "vocab_size width")),
)
