"""Turn vLLM's arguments for a file into those for a folder, whose weights qpack's loader reads."""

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
# The values of vLLM's options that the plugin follows. Others would be ignored, or fail later.
_FOLLOWED = {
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
    """`args` are vLLM's EngineArgs, which this changes."""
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
        # Some classes check for whole heads as they are saved or read, though given a head's size.
        config.hidden_size = round_up(width, config.num_attention_heads)
        args.hf_overrides = {"hidden_size": width} | args.hf_overrides

    cache = Path(envs.VLLM_CACHE_ROOT, NAME)
    if with_tokenizer:
        # vLLM wants a configuration beside a tokenizer. Given a Qwen's, transformers would put its
        # own rules in place of the file's; given a Llama's, it leaves them.
        args.tokenizer = publish(cache, read_tokenizer(header, config), LlamaConfig())
    args.served_model_name = args.served_model_name or [os.fspath(args.model)]
    # A link in the Hub's cache is not followed: only the link has its shards beside it.
    args.model, args.model_weights = publish(cache, config), os.path.abspath(path)
    args.model_loader_extra_config = options | {"source": source and os.path.abspath(source)}
    args.quantization = args.load_format = NAME
    # The same model code as in qpack.hf, and so the names and the changes that the records give.
    args.model_impl = "transformers"
    is_linear = config.rope_parameters.get("rope_type") == "linear"
    if is_linear and args.max_model_len in (None, LONGEST_THAT_FITS):
        # vLLM would multiply it by the rope's factor, which a file's context includes.
        args.max_model_len = config.max_position_embeddings
    if current_platform.is_cpu() and args.dtype == "auto":
        args.dtype = "float32"


def _check_options(args: Any) -> None:
    for name, followed in _FOLLOWED.items():
        if (value := getattr(args, name)) not in followed:
            raise UsageError(f"qpack cannot serve {args.model} with {name}={value!r}")
    if unknown := sorted(set(args.model_loader_extra_config) - set(_LOAD_OPTIONS)):
        raise UsageError(
            f"model_loader_extra_config has {unknown[0]!r}; qpack takes {', '.join(_LOAD_OPTIONS)}"
        )
    if args.spec_model or (args.speculative_config or {}).get("model"):
        raise UsageError(f"qpack cannot serve {args.model} with a draft model")
