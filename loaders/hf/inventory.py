"""The tensors that a model's settings call for, worked out without building the model."""

from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

import gguf

from .header import Header

Shapes: TypeAlias = dict[str, tuple[int, ...]]

ROPE_FACTORS = "rope_freqs.weight"
ARCHITECTURE_IDS = {name: number for number, name in gguf.MODEL_ARCH_NAMES.items()}

# The matrices that have a bias if, and only if, a flag of transformers' is set.
_BIASED_BY = {
    "attention_bias": ("attn_q", "attn_k", "attn_v", "attn_output"),
    "mlp_bias": ("ffn_gate", "ffn_up", "ffn_down"),
}


def require_tensors(header: Header, shapes: Shapes) -> None:
    """The file must hold just these, in these shapes, and of types that can be decoded."""
    if missing := sorted(shapes.keys() - header.tensors.keys()):
        header.refuse(f"it lacks {_listed(missing)}")
    if unused := [name for name in header.tensors if name not in shapes]:
        header.refuse(f"{header.architecture.name!r} has no use for {_listed(unused)}")
    for name, shape in shapes.items():
        tensor = header.tensors[name]
        if tensor.shape != shape:
            header.refuse(f"{name!r} has shape {tensor.shape}, but its metadata implies {shape}")
        if not tensor.type.decodable:
            header.refuse(f"{name!r} is {tensor.type.name}, which qpack cannot decode")


def implied_shapes(header: Header, settings: Mapping[str, Any]) -> Shapes:
    """Of the roles that the gguf package lists for the architecture."""
    architecture, layers = header.architecture, range(settings["num_hidden_layers"])
    roles = gguf.MODEL_TENSORS[ARCHITECTURE_IDS[architecture.name]]
    templates = {gguf.TENSOR_NAMES[role] for role in roles}
    shapes: Shapes = {}
    for role, shape in _shapes_by_role(settings).items():
        in_layers = [f"blk.{layer}.{role}" for layer in layers] * (
            f"blk.{{bid}}.{role}" in templates
        )
        modules = [role] if role in templates else in_layers
        shapes |= {f"{module}.weight": shape for module in modules}
        if _has_bias(header, settings, role):
            shapes |= {f"{module}.bias": shape[:1] for module in modules}
    if ROPE_FACTORS in header.tensors and architecture.rotary:
        shapes[ROPE_FACTORS] = (settings["head_dim"] // 2,)
    return shapes


def _shapes_by_role(settings: Mapping[str, Any]) -> Shapes:
    width, heads = settings["hidden_size"], settings["num_attention_heads"]
    head_size = settings.get("head_dim", width // heads)
    queries, keys = heads * head_size, settings.get("num_key_value_heads", heads) * head_size
    inner = settings.get("intermediate_size") or settings["n_inner"]
    return {
        "token_embd": (settings["vocab_size"], width),
        "position_embd": (settings["max_position_embeddings"], width),
        "attn_qkv": (queries + 2 * keys, width),
        "attn_q": (queries, width),
        **dict.fromkeys(["attn_k", "attn_v"], (keys, width)),
        "attn_output": (width, queries),
        **dict.fromkeys(["attn_q_norm", "attn_k_norm"], (head_size,)),
        **dict.fromkeys(["ffn_gate", "ffn_up"], (inner, width)),
        "ffn_down": (width, inner),
        **dict.fromkeys(["attn_norm", "ffn_norm", "output_norm"], (width,)),
        **({} if settings["tie_word_embeddings"] else {"output": (settings["vocab_size"], width)}),
    }


def _has_bias(header: Header, settings: Mapping[str, Any], role: str) -> bool:
    if role.endswith("_norm"):
        return "layer_norm_epsilon" in settings
    for flag, roles in _BIASED_BY.items():
        if flag in settings and role in roles:
            return bool(settings[flag])
    return role in header.architecture.biased


def _listed(names: Sequence[str], most: int = 4) -> str:
    more = f" and {len(names) - most} more" if names[most:] else ""
    return f"the tensor{'s' * (len(names) > 1)} {', '.join(map(repr, names[:most]))}{more}"
