"""A transformers configuration's settings, from GGUF metadata. What they cannot say is refused."""

from typing import Annotated, Any

from msgspec import Meta

from .architectures.record import Length, NotNegative, Positive, Size
from .header import Header
from .tokenizer.vocabulary import special_id, stop_ids


def read_settings(header: Header) -> dict[str, Any]:
    architecture = header.architecture
    if experts := header.own("expert_count", int, 0):
        header.refuse(f"it is a mixture-of-experts {architecture.name!r}, with {experts} experts")
    if not header.own("attention.causal", bool, True):
        header.refuse("its attention is not causal")
    for name, value in architecture.fixed.items():
        if header.own(name, type(value), value) != value:
            header.refuse(f"its '{architecture.name}.{name}' is not {value}")
    embedding = header.tensors.get("token_embd.weight")
    if embedding is None or not embedding.nbytes:
        header.refuse("it lacks the tensor 'token_embd.weight'")
    stops = stop_ids(header, embedding.rows)
    settings: dict[str, Any] = {
        "architectures": [architecture.model_class],
        "vocab_size": embedding.rows,
        "tie_word_embeddings": "output.weight" not in header.tensors,
        "bos_token_id": special_id(header, "bos", embedding.rows),
        "eos_token_id": stops if stops[1:] else next(iter(stops), None),
        "pad_token_id": special_id(header, "padding", embedding.rows),
        **{flag: tensor in header.tensors for flag, tensor in architecture.flags.items()},
    }
    for name, key in architecture.settings.items():
        value = header.own(key.name, key.kind, 0 if key.default else ...)
        settings[name] = key.default(settings) if key.default and not value else value
    if (layers := settings["num_hidden_layers"]) > len(header.tensors):
        header.refuse(f"it has {layers} layers, but only {len(header.tensors)} tensors")
    _check_heads(header, settings)
    if architecture.rotary:
        settings["rope_parameters"] = _rope(header, settings)
    return settings


def _check_heads(header: Header, settings: dict[str, Any]) -> None:
    width, heads = settings["hidden_size"], settings["num_attention_heads"]
    if heads % (kv_heads := settings.get("num_key_value_heads", heads)):
        header.refuse(f"its {heads} heads cannot share {kv_heads} key and value heads equally")
    has_size = header.own("attention.key_length", Size, None)
    if width % heads and (header.architecture.whole_heads or not has_size):
        header.refuse(f"its width of {width} is no multiple of its {heads} heads")


def _rope(header: Header, settings: dict[str, Any]) -> dict[str, Any]:
    """Absent keys mean what they do to llama.cpp: a factor alone is linear, and 0 is no factor."""
    name, head_size = header.architecture.name, settings["head_dim"]
    if head_size % 2:
        header.refuse(f"its heads have an odd size, {head_size}")
    for key in ("attention.value_length", "rope.dimension_count"):
        if (size := header.own(key, Size, head_size)) != head_size:
            header.refuse(f"its '{name}.{key}' is {size}, not the size of a head, {head_size}")
    kind = header.own("rope.scaling.type", str, "linear")
    if kind not in ("none", "linear", "yarn"):
        header.refuse(f"its rope scaling is {kind!r}, not linear or yarn")
    factor = header.own("rope.scale_linear", NotNegative, 0.0)
    factor = header.own("rope.scaling.factor", NotNegative, factor)
    base = header.own("rope.freq_base", Annotated[float, Meta(gt=1, le=1e30)], 10000.0)
    if kind == "none" or factor in (0, 1):
        return {"rope_type": "default", "rope_theta": base}
    rope = {"rope_type": kind, "rope_theta": base, "factor": factor}
    if kind == "yarn":
        if header.own(key := "rope.scaling.yarn_log_multiplier", float, 0.0):
            header.refuse(f"it sets '{name}.{key}'")
        context = settings["max_position_embeddings"]
        original = header.own("rope.scaling.original_context_length", Length, context)
        rope["original_max_position_embeddings"] = original
        rope["beta_fast"] = header.own("rope.scaling.yarn_beta_fast", Positive, 32.0)
        rope["beta_slow"] = header.own("rope.scaling.yarn_beta_slow", Positive, 1.0)
    return rope
