"""Reads PEFT's adapter_config.json, and refuses all but a plain LoRA."""

import math
import re
from collections.abc import Mapping, Sequence
from pathlib import Path

import msgspec

from qpack.format_spec.base.text_file import read_text
from .adapter import AdapterError

CONFIG_NAME = "adapter_config.json"
_UNSUPPORTED = {
    "use_dora": "it is a DoRA, which rescales the model's weights",
    "modules_to_save": "it replaces whole modules",
    "lora_bias": "it has trained biases",
    "alora_invocation_tokens": "it is an aLoRA, which applies only after certain tokens",
    "trainable_token_indices": "it replaces rows of the embedding",
    "layer_replication": "it repeats layers of the model",
}
# PEFT switches each variant of LoRA on by a key named use_* or *_config. These are no variants.
_HARMLESS = (
    *("use_rslora", "astra_config", "corda_config", "eva_config", "loftq_config"),
    *("lora_ga_config", "megatron_config", "runtime_config"),
)
# The others, such as PiSSA, take the adapter's first values out of the model's weights.
_HARMLESS_INITS = (True, False, None, "gaussian", "eva", "mica", "orthogonal")


class PeftConfig(msgspec.Struct, frozen=True):
    """With PEFT's defaults."""

    r: int = 8
    lora_alpha: float = 8
    use_rslora: bool = False
    rank_pattern: dict[str, int] | None = None
    alpha_pattern: dict[str, float] | None = None
    ensure_weight_tying: bool = False

    def rank_of(self, names: Sequence[str]) -> int:
        """`names` are those under which PEFT may have targeted a matrix."""
        return int(_first_match(self.rank_pattern, names, self.r))

    def scale_of(self, names: Sequence[str]) -> float:
        rank = self.rank_of(names)
        alpha = _first_match(self.alpha_pattern, names, self.lora_alpha)
        return alpha / (math.sqrt(rank) if self.use_rslora else rank)


def read_config(path: str, file: Path) -> PeftConfig:
    try:
        keys = msgspec.json.decode("".join(read_text(file)), type=dict[str, object])
        _refuse_variants(path, keys)
        config = msgspec.convert(keys, PeftConfig)
        for pattern in (*(config.rank_pattern or ()), *(config.alpha_pattern or ())):
            _compiled(pattern)
    except (msgspec.DecodeError, RecursionError, re.error) as error:
        raise AdapterError(path, f"its {CONFIG_NAME} is wrong: {error}") from None
    return config


def _refuse_variants(path: str, keys: Mapping[str, object]) -> None:
    if (method := keys.get("peft_type")) != "LORA":
        raise AdapterError(path, f"its 'peft_type' is {method!r}, and only 'LORA' runs here")
    for key, value in keys.items():
        is_variant = (key.startswith("use_") or key.endswith("_config")) and key not in _HARMLESS
        if value and (key in _UNSUPPORTED or is_variant):
            reason = _UNSUPPORTED.get(key, "it is no plain LoRA")
            raise AdapterError(path, f"{reason} ({key!r} is {value!r})")
    if (init := keys.get("init_lora_weights")) not in _HARMLESS_INITS:
        raise AdapterError(
            path,
            f"it was trained beside changed weights ('init_lora_weights' is {init!r}); save it as "
            "a plain LoRA, with PEFT's path_initial_model_for_weight_conversion",
        )


def _first_match(
    patterns: Mapping[str, float] | None, names: Sequence[str], default: float
) -> float:
    for pattern, value in (patterns or {}).items():
        if any(map(_compiled(pattern).fullmatch, names)):
            return value
    return default


def _compiled(pattern: str) -> re.Pattern[str]:
    """A pattern matches the end of a name, from a dot on."""
    return re.compile(rf"(?:.*\.)?(?:{pattern})")
