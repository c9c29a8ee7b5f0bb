"""The folders from which vLLM reads a file's configuration, sampling defaults and tokenizer."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from transformers import LlamaConfig
from vllm import envs

from qpack.format_spec.base.sizes import round_up
from qpack.loaders.hf.pretrained import read_config
from qpack.loaders.hf.tokenizer import read_tokenizer
from qpack.loaders.models.architectures import architecture_of
from qpack.loaders.models.architectures.hparams import apply
from qpack.loaders.models.generation_keys import sampling_defaults
from qpack.loaders.models.header import Header
from qpack.loaders.models.read_hparams import read_hparams
from . import NAME
from .folder import publish

# vLLM fails a request whose sampling parameters lie outside these ranges.
_RANGES = {"temperature": (0.0, 2.0), "top_p": (1e-6, 1.0), "top_k": (0, (1 << 31) - 1)}


@dataclass(frozen=True)
class _Generation:
    """A `generation_config.json`. transformers' class would refuse to save a temperature of 0."""

    settings: dict[str, Any]

    def save_pretrained(self, folder: str) -> None:
        Path(folder, "generation_config.json").write_text(json.dumps(self.settings))


def publish_tokenizer(header: Header, config: Any) -> str:
    # vLLM needs a config beside a tokenizer. With a Qwen config, transformers would replace the
    # file's tokenization rules by its own; with a Llama config, it keeps them.
    return publish(Path(envs.VLLM_CACHE_ROOT, NAME), read_tokenizer(header, config), LlamaConfig())


def publish_config(header: Header, derives_context: bool) -> tuple[str, dict[str, Any]]:
    """The folder, and the `hf_overrides` that it needs.

    `derives_context` says that vLLM is to take the longest context from the configuration.
    """
    config = read_config(header)
    overrides = {}
    config.quantization_config = {"quant_method": NAME}
    if own_class := architecture_of(header).vllm_class:
        hparams = read_hparams(header)
        config.update({name: apply(getter, hparams) for name, getter in own_class.settings.items()})
    if (width := config.hidden_size) % config.num_attention_heads:
        # Some classes require a hidden size divisible by the head count, even with `head_dim`.
        config.hidden_size = round_up(width, config.num_attention_heads)
        overrides["hidden_size"] = width
    if derives_context:
        config.max_position_embeddings = int(config.max_position_embeddings / _stretch(config))
    generation = _Generation({"eos_token_id": config.eos_token_id} | _sampling(header))
    return publish(Path(envs.VLLM_CACHE_ROOT, NAME), config, generation), overrides


def _stretch(config: Any) -> float:
    """The factor of a linear RoPE by which vLLM multiplies a context. A GGUF's includes it."""
    rope = config.rope_parameters
    kind = "linear"
    if "rope_type" not in rope:
        # Of the models with two RoPEs, vLLM leaves Gemma 3's context alone, but not Gemma 4's.
        rope = rope["full_attention"]
        kind = "proportional"
    return float(rope.get("factor", 1)) if rope["rope_type"] == kind else 1


def _sampling(header: Header) -> dict[str, Any]:
    settings = sampling_defaults(header)
    stated = header.metadata.get("general.sampling.temp")
    if isinstance(stated, int | float) and stated <= 0:
        settings["temperature"] = 0.0
    for name, (least, most) in _RANGES.items():
        if name in settings:
            settings[name] = min(max(settings[name], least), most)
    return settings
