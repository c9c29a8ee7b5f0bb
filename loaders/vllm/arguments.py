"""Rewrites vLLM's engine arguments: a model file becomes a config folder plus qpack's loader."""

import os
from pathlib import Path
from typing import Any

from transformers import LlamaConfig
from vllm import envs
from vllm.platforms import current_platform

from qpack.format_spec.base.errors import UsageError
from qpack.format_spec.base.sizes import round_up
from qpack.loaders.hf.pretrained import read_config
from qpack.loaders.models.tokenizer.build import read_tokenizer
from qpack.loaders.sources import locate
from . import (
    NAME,
    registration,  # noqa: F401
)
from .folder import publish
from .requirements import LONGEST_THAT_FITS, require_platform, servable_header

_LOAD_OPTIONS = ("source", "on_mismatch", "arch", "threads", "activations")
# The values of vLLM's options that the plugin supports. Others would be ignored, or fail later.
_SUPPORTED = {
    "quantization": (None, NAME),
    "load_format": ("auto", NAME),
    "model_impl": ("auto", "transformers"),
    "revision": (None,),
    "runner": ("auto", "generate"),
    "convert": ("auto", "none"),
    "cpu_offload_gb": (0,),
    "offload_group_size": (0,),
}


def adopt(args: Any) -> None:
    """Change vLLM's EngineArgs in place, so that qpack's plugin loads their model."""
    if args.load_format == NAME and args.model_weights:
        return
    _check_options(args)
    require_platform(current_platform)
    options = dict(args.model_loader_extra_config)
    path, source = locate(os.fspath(args.model), options.get("source"))
    with_tokenizer = args.tokenizer is None and not args.skip_tokenizer_init
    header = servable_header(path, source, with_tokenizer, args.tensor_parallel_size)
    config = read_config(header)
    config.quantization_config = {"quant_method": NAME}
    if (width := config.hidden_size) % config.num_attention_heads:
        # Some classes require a hidden size divisible by the head count, even when given
        # `head_dim`.
        config.hidden_size = round_up(width, config.num_attention_heads)
        args.hf_overrides = {"hidden_size": width} | args.hf_overrides

    cache = Path(envs.VLLM_CACHE_ROOT, NAME)
    if with_tokenizer:
        # vLLM needs a config beside a tokenizer. With a Qwen config, transformers would replace the
        # file's tokenization rules by its own; with a Llama config, it keeps them.
        args.tokenizer = publish(cache, read_tokenizer(header, config), LlamaConfig())
    args.served_model_name = args.served_model_name or [os.fspath(args.model)]
    # Symlinks stay unresolved: in the Hub's cache, a split GGUF's other files lie beside the link.
    args.model, args.model_weights = publish(cache, config), os.path.abspath(path)
    args.model_loader_extra_config = options | {"source": source and os.path.abspath(source)}
    args.quantization = args.load_format = NAME
    # Use transformers' model code, since the architecture records map tensors to its parameters.
    args.model_impl = "transformers"
    is_linear = config.rope_parameters.get("rope_type") == "linear"
    if is_linear and args.max_model_len in (None, LONGEST_THAT_FITS):
        # vLLM would multiply the context by RoPE's factor, which a GGUF's length already includes.
        args.max_model_len = config.max_position_embeddings
    if current_platform.is_cpu() and args.dtype == "auto":
        args.dtype = "float32"


def _check_options(args: Any) -> None:
    for name, followed in _SUPPORTED.items():
        if (value := getattr(args, name)) not in followed:
            raise UsageError(f"qpack cannot serve {args.model} with {name}={value!r}")
    if unknown := sorted(set(args.model_loader_extra_config) - set(_LOAD_OPTIONS)):
        raise UsageError(
            f"model_loader_extra_config has {unknown[0]!r}; qpack takes {', '.join(_LOAD_OPTIONS)}"
        )
    if args.spec_model or (args.speculative_config or {}).get("model"):
        raise UsageError(f"qpack cannot serve {args.model} with a draft model")
