"""Translates GGUF metadata into a transformers configuration, refusing what it cannot express."""

from typing import Annotated, Any

import msgspec

from qpack.format_spec.base.errors import warn
from .architectures import architecture_of
from .architectures.facts import Facts, apply
from .architectures.rope import LOG_MULTIPLIER, SCALE
from .header import Header
from .purpose import require_language_model
from .tokenizer.vocabulary import special_id, stop_ids
from .unread import doubts, layer_count, refuse_unread_rope_keys

# llama.cpp reads these keys for every architecture. qpack supports only the value given here,
# unless the architecture's record says otherwise.
_FIXED: dict[str, Any] = {
    "attention.value_length": lambda f: f["head_dim"],
    "rope.section_order": "tyxz",
}
_FIXED_IN_WINDOWS = (
    "attention.key_length_swa",
    "attention.value_length_swa",
    "rope.dimension_count_swa",
)
# Keys that would change the logits, but that llama.cpp reads for only a few architectures. Each
# maps to the value that, like 0, has no effect.
_IGNORED = {
    "rope.scaling.yarn_attn_factor": 0.0,
    "rope.scaling.yarn_ext_factor": 1.0,
    "rope.scaling.alpha": 1.0,
    "attention.scale": 0.0,
    "attention.clamp_kqv": 0.0,
    "attention.max_alibi_bias": 0.0,
    "attention.temperature_scale": 0.0,
    "attn_logit_softcapping": 0.0,
    "final_logit_softcapping": 0.0,
    "embedding_scale": 1.0,
    "residual_scale": 1.0,
    "logit_scale": 1.0,
    "expert_weights_scale": 1.0,
}
_Number = Annotated[float, msgspec.Meta(ge=-1e30, le=1e30)]
# For each `general.sampling.*` key: transformers' name, its type, and the range in which it has an
# effect in llama.cpp.
_SAMPLING: dict[str, tuple[str, Any, float, float]] = {
    "temp": ("temperature", _Number, 0.0, 1e30),
    "top_k": ("top_k", int, 0, 1 << 31),
    "top_p": ("top_p", _Number, 0.0, 1.0),
    "min_p": ("min_p", _Number, 0.0, 1.0),
    "penalty_repeat": ("repetition_penalty", Annotated[float, msgspec.Meta(gt=0)], 1e-30, 1e30),
}
_OTHER_SAMPLERS = ("mirostat", "xtc_probability")


def read_facts(header: Header) -> Facts:
    require_language_model(header)
    architecture = architecture_of(header)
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
        "num_hidden_layers": layer_count(header),
    }
    facts = Facts(header, settings, sizes=architecture.sizes)
    for name, rule in architecture.settings.items():
        settings[name] = apply(rule, facts)
    for layer in map(facts.at, facts.layers):
        if (heads := settings["num_attention_heads"]) % (kv_heads := layer["kv_heads"]):
            header.refuse(f"its {heads} heads cannot share {kv_heads} key and value heads equally")
    _refuse_what_is_not_followed(facts)
    refuse_unread_rope_keys(facts)
    return facts


def suppressed_ids(header: Header, tokens: int, rows: int) -> list[int]:
    """Ids never to generate: those the file suppresses, and the output layer's padding rows."""
    barred = header.get("tokenizer.ggml.suppress_tokens", list[int], [])
    return sorted({*(index for index in barred if 0 <= index < rows), *range(tokens, rows)})


def sampling_defaults(header: Header) -> dict[str, Any]:
    """The file's `general.sampling.*`, as arguments of transformers' `GenerationConfig`."""
    found: dict[str, Any] = {}
    for key, (name, kind, least, most) in _SAMPLING.items():
        if (stated := header.metadata.get(key := f"general.sampling.{key}")) is None:
            continue
        try:
            value = min(max(msgspec.convert(stated, kind, strict=False), least), most)
        except msgspec.ValidationError as error:
            warn(f"{header.path}: {key!r} is ignored: {error}")
        else:
            # The file has float32, in which 0.6 is 0.6000000238.
            found[name] = value if kind is int else float(f"{value:.7g}")
    for key in _OTHER_SAMPLERS:
        if header.metadata.get(key := f"general.sampling.{key}"):
            warn(f"{header.path}: {key!r} is ignored, since qpack lacks that sampler")
    if header.metadata.get("general.sampling.penalty_last_n") == 0:
        found.pop("repetition_penalty", None)
    penalty = {name: found[name] for name in found.keys() & {"repetition_penalty"}}
    is_greedy = found == penalty or found.get("temperature") == 0
    return penalty if is_greedy else found | {"do_sample": True}


def _refuse_what_is_not_followed(facts: Facts) -> None:
    architecture, asked = architecture_of(facts.header), set(facts.asked)
    if "expert_count" not in asked and (experts := facts.own("expert_count", int, 0)):
        kind = f"a mixture-of-experts {architecture.name!r}, with {experts} experts"
        facts.refuse("expert_count", f"makes it {kind}, whose tensors it lacks or qpack cannot use")
    if "expert_group_count" not in asked and facts.own("expert_group_count", int, 0) > 1:
        facts.refuse("expert_group_count", "puts the experts in groups, which this model cannot")
    rope = facts.settings.get("rope_parameters", {})
    is_yarn = rope.get("rope_type") == "yarn"
    if is_yarn and LOG_MULTIPLIER.name not in asked and LOG_MULTIPLIER(facts):
        facts.refuse(LOG_MULTIPLIER.name, "is set, and this model has no use for it")
    SCALE(facts)
    fixed = dict(_FIXED)
    if "sliding_attention" in facts.settings.get("layer_types", ()):
        fixed |= dict.fromkeys(_FIXED_IN_WINDOWS, facts["head_dim"])
    for key, rule in (fixed | dict(architecture.fixed)).items():
        value = apply(rule, facts)
        if (found := facts.own(key, type(value), value)) != value:
            facts.refuse(key, f"is not {value}, but {found}")


def warn_of_ignored_keys(facts: Facts) -> None:
    header = facts.header
    for doubt in doubts(facts):
        warn(f"{header.path}: {doubt}")
    for key, idle in _IGNORED.items():
        value = header.metadata.get(name := header.own_name(key), idle)
        if key not in facts.asked and value not in (0, idle):
            warn(
                f"{header.path}: {name!r} is ignored, as it is by llama.cpp, so the answers may "
                "differ from the original model's"
            )
