"""A transformers configuration from GGUF metadata. What it cannot express is refused."""

import sys
from typing import Annotated, Any

from msgspec import Meta
from transformers import GPT2LMHeadModel, LlamaForCausalLM, Qwen2ForCausalLM, Qwen3ForCausalLM

from .header import Header
from .tokenizer.vocabulary import special_id, stop_ids

_ARCHITECTURES: dict[str, Any] = {
    "llama": LlamaForCausalLM,
    "qwen2": Qwen2ForCausalLM,
    "qwen3": Qwen3ForCausalLM,
    "gpt2": GPT2LMHeadModel,
}

# Small enough that no product of sizes overflows, before the tensors' shapes confirm them.
_Size = Annotated[int, Meta(ge=1, le=1 << 19)]
_Length = Annotated[int, Meta(ge=1, lt=1 << 32)]
_Positive = Annotated[float, Meta(gt=0, le=sys.float_info.max)]
_NotNegative = Annotated[float, Meta(ge=0, le=sys.float_info.max)]


def read_config(header: Header) -> Any:
    name = header.get("general.architecture", str)
    if name not in _ARCHITECTURES:
        header.refuse(f"its architecture is {name!r}, not one of {', '.join(_ARCHITECTURES)}")
    if experts := header.get(f"{name}.expert_count", int, 0):
        header.refuse(f"it is a mixture-of-experts {name!r}, with {experts} experts")
    if not header.get(f"{name}.attention.causal", bool, True):
        header.refuse("its attention is not causal")
    layers = header.get(f"{name}.block_count", _Size)
    if layers > len(header.tensors):
        header.refuse(f"it has {layers} layers, but only {len(header.tensors)} tensors")
    embedding = header.tensors.get("token_embd.weight")
    if embedding is None or not embedding.nbytes:
        header.refuse("it lacks the tensor 'token_embd.weight'")
    width = header.get(f"{name}.embedding_length", _Size)
    heads = header.get(f"{name}.attention.head_count", _Size)
    stops = stop_ids(header, embedding.rows)
    model_class = _ARCHITECTURES[name]
    return model_class.config_class(
        architectures=[model_class.__name__],
        vocab_size=embedding.rows,
        tie_word_embeddings="output.weight" not in header.tensors,
        bos_token_id=special_id(header, "bos", embedding.rows),
        eos_token_id=stops if stops[1:] else next(iter(stops), None),
        pad_token_id=special_id(header, "padding", embedding.rows),
        **(_gpt2 if name == "gpt2" else _llama)(header, name, layers, width, heads),
    )


def rope_attention_factor(header: Header, name: str) -> float:
    return float(header.get(f"{name}.rope.scaling.attn_factor", _Positive, 1.0))


def _gpt2(header: Header, name: str, layers: int, width: int, heads: int) -> dict[str, Any]:
    _check_divides(header, heads, width)
    return {
        "n_layer": layers,
        "n_embd": width,
        "n_head": heads,
        "n_inner": header.get("gpt2.feed_forward_length", _Size),
        "n_positions": header.get("gpt2.context_length", _Length),
        "layer_norm_epsilon": header.get("gpt2.attention.layer_norm_epsilon", _NotNegative),
    }


def _llama(header: Header, name: str, layers: int, width: int, heads: int) -> dict[str, Any]:
    """Qwen's files have the same keys."""
    kv_heads = header.get(f"{name}.attention.head_count_kv", _Size, heads)
    if heads % kv_heads:
        header.refuse(f"its {heads} heads cannot share {kv_heads} key and value heads equally")
    if name == "llama" or f"{name}.attention.key_length" not in header.metadata:
        _check_divides(header, heads, width)
    head_size = header.get(f"{name}.attention.key_length", _Size, width // heads)
    if head_size % 2:
        header.refuse(f"its heads have an odd size, {head_size}")
    for key in (f"{name}.attention.value_length", f"{name}.rope.dimension_count"):
        if (size := header.get(key, _Size, head_size)) != head_size:
            header.refuse(f"its {key!r} is {size}, not the size of a head, {head_size}")
    context = header.get(f"{name}.context_length", _Length)
    settings = {
        "num_hidden_layers": layers,
        "hidden_size": width,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "head_dim": head_size,
        "intermediate_size": header.get(f"{name}.feed_forward_length", _Size),
        "max_position_embeddings": context,
        "rms_norm_eps": header.get(f"{name}.attention.layer_norm_rms_epsilon", _NotNegative),
        "rope_parameters": _rope(header, name, context),
    }
    if name != "qwen2":
        settings["attention_bias"] = "blk.0.attn_q.bias" in header.tensors
    if name == "llama":
        settings["mlp_bias"] = "blk.0.ffn_up.bias" in header.tensors
    return settings


def _rope(header: Header, name: str, context: int) -> dict[str, Any]:
    """Absent keys mean what they do to llama.cpp: a factor alone is linear, and 0 is no factor."""
    scaling = f"{name}.rope.scaling"
    kind = header.get(f"{scaling}.type", str, "linear")
    if kind not in ("none", "linear", "yarn"):
        header.refuse(f"its rope scaling is {kind!r}, not linear or yarn")
    factor = header.get(f"{name}.rope.scale_linear", _NotNegative, 0.0)
    factor = header.get(f"{scaling}.factor", _NotNegative, factor)
    base = header.get(f"{name}.rope.freq_base", Annotated[float, Meta(gt=1, le=1e30)], 10000.0)
    if kind == "none" or factor in (0, 1):
        return {"rope_type": "default", "rope_theta": base}
    rope = {"rope_type": kind, "rope_theta": base, "factor": factor}
    if kind == "yarn":
        if header.get(key := f"{scaling}.yarn_log_multiplier", float, 0.0):
            header.refuse(f"it sets {key!r}")
        original = header.get(f"{scaling}.original_context_length", _Length, context)
        rope["original_max_position_embeddings"] = original
        rope["beta_fast"] = header.get(f"{scaling}.yarn_beta_fast", _Positive, 32.0)
        rope["beta_slow"] = header.get(f"{scaling}.yarn_beta_slow", _Positive, 1.0)
    return rope


def _check_divides(header: Header, heads: int, width: int) -> None:
    if width % heads:
        header.refuse(f"its width of {width} is no multiple of its {heads} heads")
