"""Which tensor of a GGUF fills each parameter of a transformers model."""

import re
from collections.abc import Sequence
from typing import Any

from ..torch.swap import expected_shape
from .header import Header

ROPE_FACTORS = "rope_freqs.weight"

_LAYER = re.compile(r"(?:model\.layers|transformer\.h)\.(\d+)\.(.+)")
_IN_A_LAYER = {
    "input_layernorm": "attn_norm",
    "self_attn.q_proj": "attn_q",
    "self_attn.k_proj": "attn_k",
    "self_attn.v_proj": "attn_v",
    "self_attn.q_norm": "attn_q_norm",
    "self_attn.k_norm": "attn_k_norm",
    "self_attn.o_proj": "attn_output",
    "post_attention_layernorm": "ffn_norm",
    "mlp.gate_proj": "ffn_gate",
    "mlp.up_proj": "ffn_up",
    "mlp.down_proj": "ffn_down",
    "ln_1": "attn_norm",
    "attn.c_attn": "attn_qkv",
    "attn.c_proj": "attn_output",
    "ln_2": "ffn_norm",
    "mlp.c_fc": "ffn_up",
    "mlp.c_proj": "ffn_down",
}
_OUTSIDE_LAYERS = {
    "model.embed_tokens": "token_embd",
    "model.norm": "output_norm",
    "transformer.wte": "token_embd",
    "transformer.wpe": "position_embd",
    "transformer.ln_f": "output_norm",
    "lm_head": "output",
}


def match_tensors(header: Header, model: Any) -> dict[str, str]:
    """Parameter names to tensor names. The file must hold just these, in the right shapes."""
    names = {name: _tensor_name(name) for name, _ in model.named_parameters(remove_duplicate=False)}
    if model.config.tie_word_embeddings:
        names["lm_head.weight"] = "token_embd.weight"
    shapes = {tensor: expected_shape(model, name) for name, tensor in names.items()}
    if ROPE_FACTORS in header.tensors and model.config.model_type != "gpt2":
        shapes[ROPE_FACTORS] = (model.config.head_dim // 2,)
    if missing := [name for name in shapes if name not in header.tensors]:
        header.refuse(f"it lacks {_listed(missing)}")
    if unused := [name for name in header.tensors if name not in shapes]:
        header.refuse(f"{model.config.model_type!r} has no use for {_listed(unused)}")
    for name, shape in shapes.items():
        tensor = header.tensors[name]
        if tensor.shape != shape:
            header.refuse(f"{name!r} has shape {tensor.shape}, but its metadata implies {shape}")
        if not tensor.type.decodable:
            header.refuse(f"{name!r} is {tensor.type.name}, which qpack cannot decode")
    return names


def _tensor_name(parameter: str) -> str:
    module, _, kind = parameter.rpartition(".")
    if layer := _LAYER.fullmatch(module):
        return f"blk.{layer[1]}.{_IN_A_LAYER[layer[2]]}.{kind}"
    return f"{_OUTSIDE_LAYERS[module]}.{kind}"


def _listed(names: Sequence[str], most: int = 4) -> str:
    more = f" and {len(names) - most} more" if names[most:] else ""
    return f"the tensor{'s' * (len(names) > 1)} {', '.join(map(repr, names[:most]))}{more}"
