"""Refuses a metadata key that qpack cannot follow, and warns of one that llama.cpp ignores too."""

from qpack.format_spec.base.errors import warn
from .architectures import architecture_of
from .architectures.hparams import Hparams, apply
from .architectures.rope import LOG_MULTIPLIER, SCALE
from .mtp_layers import warn_of_missing_mtp_layer

# llama.cpp reads these keys for every architecture. qpack supports only the value given here,
# unless the architecture's record says otherwise.
_FIXED: dict[str, object] = {
    "attention.value_length": lambda hparams: hparams["head_dim"],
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
# RoPE keys that llama.cpp applies in only some models, or only under YaRN. Wherever it applies one,
# the architecture's record reads it.
_ROPE_KEYS_OF_OTHER_MODELS = (
    "rope.dimension_count_swa",
    "rope.dimension_sections",
    "rope.freq_base_spatial",
    "rope.freq_base_swa",
    "rope.scaling.alpha",
    "rope.scaling.yarn_attn_factor",
    "rope.scaling.yarn_beta_fast",
    "rope.scaling.yarn_beta_slow",
    "rope.scaling.yarn_ext_factor",
    "rope.scaling.yarn_log_multiplier",
    "rope.scaling.yarn_truncate",
)


def refuse_unsupported_keys(hparams: Hparams) -> None:
    architecture = architecture_of(hparams.header)
    keys_read = set(hparams.keys_read)
    if "expert_count" not in keys_read and (experts := hparams.arch_key("expert_count", int, 0)):
        kind = f"a mixture-of-experts {architecture.name!r}, with {experts} experts"
        hparams.refuse(
            "expert_count", f"makes it {kind}, whose tensors it lacks or qpack cannot use"
        )
    if "expert_group_count" not in keys_read and hparams.arch_key("expert_group_count", int, 0) > 1:
        hparams.refuse("expert_group_count", "puts the experts in groups, which this model cannot")
    rope = hparams.settings.get("rope_parameters", {})
    is_yarn = rope.get("rope_type") == "yarn"
    if is_yarn and LOG_MULTIPLIER.name not in keys_read and LOG_MULTIPLIER(hparams):
        hparams.refuse(LOG_MULTIPLIER.name, "is set, and this model has no use for it")
    # Reading it checks its value, and makes it a known RoPE key.
    SCALE(hparams)
    fixed = dict(_FIXED)
    if "sliding_attention" in hparams.settings.get("layer_types", ()):
        fixed |= dict.fromkeys(_FIXED_IN_WINDOWS, hparams["head_dim"])
    for key, getter in (fixed | dict(architecture.fixed)).items():
        value = apply(getter, hparams)
        if (found := hparams.arch_key(key, type(value), value)) != value:
            hparams.refuse(key, f"is not {value}, but {found}")


def warn_of_ignored_keys(hparams: Hparams) -> None:
    header = hparams.header
    warn_of_missing_mtp_layer(hparams)
    for key, neutral in _IGNORED.items():
        name = header.arch_key_name(key)
        if key not in hparams.keys_read and header.metadata.get(name, neutral) not in (0, neutral):
            warn(
                f"{header.path}: {name!r} is ignored, as it is by llama.cpp, so the answers may "
                "differ from the original model's"
            )


def refuse_unread_rope_keys(hparams: Hparams) -> None:
    """Refuse a RoPE key that no setting has read, unless llama.cpp is known to ignore it too."""
    if "rope_parameters" not in hparams.settings:
        return
    prefix = hparams.header.arch_key_name("")
    for name in hparams.header.metadata:
        key = name.removeprefix(prefix)
        is_known = key in hparams.keys_read or key in _ROPE_KEYS_OF_OTHER_MODELS
        if name.startswith(f"{prefix}rope.") and not is_known:
            hparams.refuse(key, "is a RoPE setting that qpack does not know, and so cannot follow")
