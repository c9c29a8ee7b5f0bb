"""Rewrites vLLM's engine arguments: a model file becomes a config folder plus qpack's loader."""

import os
from functools import partial
from typing import Any

import torch
from vllm.engine.arg_utils import AsyncEngineArgs
from vllm.platforms import current_platform

from qpack.format_spec.base.errors import UsageError
from qpack.format_spec.base.sizes import parse_size
from qpack.loaders.hf.pretrained import read_config
from qpack.loaders.models.architectures import architecture_of
from qpack.loaders.models.header import Header
from qpack.loaders.models.read_hparams import read_hparams
from qpack.loaders.sources import locate
from . import (
    NAME,
    registration,  # noqa: F401
)
from .access import guard_routes
from .chat.stop_tokens import heed_every_stop_token
from .chat.template_limits import limit_chat_templates
from .configuration import publish_config, publish_tokenizer
from .fingerprint import FINGERPRINT, unchanged
from .logits import fail_requests_with_nan
from .memory import limit_sequences
from .options import (
    LONGEST_THAT_FITS,
    check_file,
    check_options,
    model_impl,
    model_names,
    needs_tokenizer,
)
from .requirements import require_platform

_LOAD_OPTIONS = (
    "source",
    "on_mismatch",
    "arch",
    "threads",
    "activations",
    "gpu_memory",
    "allow_nonfinite",
)


def adopt(args: Any) -> None:
    """Change vLLM's EngineArgs in place, so that qpack's plugin loads their model."""
    if args.load_format == NAME and args.model_weights:
        return
    check_options(vars(args))
    options = dict(args.model_loader_extra_config)
    if unknown := sorted(set(options) - {*_LOAD_OPTIONS, FINGERPRINT}):
        raise UsageError(
            f"model_loader_extra_config has {unknown[0]!r}; qpack takes {', '.join(_LOAD_OPTIONS)}"
        )
    if options.get("gpu_memory") is not None:
        options["gpu_memory"] = parse_size(options["gpu_memory"])
    require_platform(current_platform)
    model = os.fspath(args.model)
    path, source = locate(model, options.get("source"))
    with unchanged(path, source, options.get(FINGERPRINT)) as fingerprint:
        header = Header.read(path, source)
        check_file(header, vars(args))

    if needs_tokenizer(vars(args)):
        args.tokenizer = publish_tokenizer(header, read_config(header))
    args.model, overrides = publish_config(header, args.max_model_len in (None, LONGEST_THAT_FITS))
    if callable(args.hf_overrides):
        args.hf_overrides = partial(_override, overrides, args.hf_overrides)
    else:
        args.hf_overrides = overrides | args.hf_overrides
    args.served_model_name = args.served_model_name or model_names(model, path)
    # Symlinks stay unresolved: in the Hub's cache, a split GGUF's other files lie beside the link.
    args.model_weights = os.path.abspath(path)
    source = source and os.path.abspath(source)
    args.model_loader_extra_config = options | {"source": source, FINGERPRINT: fingerprint}
    args.quantization = NAME
    args.load_format = NAME
    args.model_impl = model_impl(header)
    if args.dtype == "auto":
        args.dtype = _default_dtype(header)
    if args.max_num_seqs is None and not current_platform.is_cpu():
        limit_sequences(args, header)
    fail_requests_with_nan(args)
    heed_every_stop_token()
    if isinstance(args, AsyncEngineArgs):
        limit_chat_templates()
        guard_routes()


def _override(ours: dict[str, Any], theirs: Any, config: Any) -> Any:
    config.update(ours)
    return theirs(config)


def _default_dtype(header: Header) -> str:
    if current_platform.is_cpu():
        # vLLM's Gated DeltaNet kernels take nothing wider.
        is_recurrent = "linear_attention" in read_hparams(header).settings.get("layer_types", ())
        return "bfloat16" if is_recurrent else "float32"
    would_be_float16 = torch.bfloat16 not in current_platform.supported_dtypes
    return "float32" if would_be_float16 and architecture_of(header).overflows_float16 else "auto"
