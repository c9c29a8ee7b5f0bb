"""Refuses the options of vLLM that qpack cannot follow. Imports neither vLLM nor torch."""

import json
import os
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

from qpack.format_spec.base.errors import UsageError, Wording, option
from qpack.loaders.models.architectures import architecture_of
from qpack.loaders.models.compatibility import require_servable
from qpack.loaders.models.header import Header
from . import NAME

# The `max_model_len` that asks vLLM for the longest context that fits in memory.
LONGEST_THAT_FITS = -1

_OFFLOADING = (
    "qpack decides itself which weights stay in host memory; "
    "limit those on the GPU with `qpack serve --gpu-memory SIZE`"
)
_OWN_LOADER = "qpack loads the weights itself, as the file has them; leave this option out"
_GENERATES = "qpack serves only text generation, not embeddings or classification"
# For each option, the values that qpack follows, and the reason for refusing any other.
_FOLLOWED: dict[str, tuple[tuple[object, ...], str]] = {
    "quantization": ((NAME,), _OWN_LOADER),
    "load_format": (("auto", NAME), _OWN_LOADER),
    "revision": ((), "name the revision with the model, as in org/repo@REVISION:Q4_K_M"),
    "runner": (("auto", "generate"), _GENERATES),
    "convert": (("auto", "none"), _GENERATES),
    "cpu_offload_gb": ((0, 0.0), _OFFLOADING),
    "offload_group_size": ((0,), _OFFLOADING),
    "enable_eplb": ((False,), "qpack's experts stay on their ranks; leave this option out"),
    "enable_batch_sharded_sampling": (
        (False,),
        "it would generate the tokens that a file suppresses; leave this option out",
    ),
}
_LLAMA_CPP_FLAGS = {
    "-ngl --gpu-layers --n-gpu-layers -cmoe --cpu-moe -ncmoe --n-cpu-moe -ot --override-tensor": (
        _OFFLOADING
    ),
    "-c --ctx-size": "use --context",
    "-np": "use --parallel",
    "--alias": "use --served-model-name",
    "--jinja": "the chat template is always used, so leave it out",
    "--chat-template-file": "use --chat-template",
}
_SHORT_FLAGS = {"-q": "quantization", "-pp": "pipeline_parallel_size", "-sc": "speculative_config"}
# These kinds of speculation look their drafts up in the text, and need no weights.
_LOOKUPS = ("ngram", "[ngram]", "ngram_gpu", "suffix")
_NGRAM = {"method": "ngram", "num_speculative_tokens": 4}


def read_flags(words: Sequence[str]) -> dict[str, Any]:
    """vLLM's command line as text by option, read just well enough to refuse it early.

    What this misses, such as an abbreviation, is refused once vLLM has parsed it.
    """
    flags: dict[str, Any] = {}
    for word, following in zip(words, [*words[1:], "-"], strict=False):
        if not (match := re.fullmatch(r"(--?[a-z][\w-]*)(?:\.([\w.-]+))?(?:=(.*))?", word, re.S)):
            continue
        flag = match[1].replace("_", "-")
        key = match[2]
        value = match[3]
        for theirs, advice in _LLAMA_CPP_FLAGS.items():
            if flag in theirs.split():
                raise UsageError(f"{flag} is an option of llama.cpp: {advice}")
        name = _SHORT_FLAGS.get(flag, flag.removeprefix("--").replace("-", "_"))
        if value is None:
            value = True if following.startswith("-") else following
        if name == "speculative_config":
            with suppress(TypeError, ValueError):
                stated = {key: value} if key else json.loads(str(value))
                flags[name] = flags.get(name, {}) | stated
        else:
            flags[name] = value
    return flags


def check_options(given: Mapping[str, Any]) -> None:
    """`given` has vLLM's options by their Python names. Their values may still be text."""
    for name, (followed, reason) in _FOLLOWED.items():
        if (value := given.get(name)) is not None and str(value) not in map(str, followed):
            raise UsageError(f"qpack cannot serve with {option(name, value)}: {reason}")
    config = given.get("speculative_config") or {}
    method = config.get("method") or given.get("spec_method")
    model = config.get("model") or given.get("spec_model")
    is_asked = config or method or model or given.get("spec_tokens")
    if is_asked and (model or method) not in _LOOKUPS:
        is_mtp = "mtp" in str(method)
        example = f"'{json.dumps(_NGRAM)}'" if Wording.is_command_line else _NGRAM
        raise UsageError(
            f"qpack loads no {'MTP layers' if is_mtp else 'draft model'}; n-gram speculation needs "
            f"none: {option('speculative_config', example)}"
        )
    if "experts" in (given.get("lora_target_modules") or ()):
        raise UsageError("vLLM cannot apply LoRA to qpack's experts; target other modules")


def check_file(header: Header, given: Mapping[str, Any]) -> None:
    """Refuse a file that cannot be served, or not with the options `given`."""
    ranks = _parallel_size(given.get("tensor_parallel_size"))
    stages = _parallel_size(given.get("pipeline_parallel_size"))
    require_servable(header, needs_tokenizer(given), ranks, stages)
    if (asked := given.get("model_impl", "auto")) not in ("auto", model_impl(header)):
        raise UsageError(
            f"qpack cannot serve with {option('model_impl', asked)}: this architecture runs only "
            f"on {option('model_impl', model_impl(header))}"
        )
    if given.get("chat_template") and architecture_of(header).uses_harmony:
        raise UsageError(
            "vLLM writes gpt-oss's prompts with Harmony, and would ignore --chat-template"
        )


def _parallel_size(given: object) -> int:
    return int(str(given)) if str(given).isdecimal() else 1


def needs_tokenizer(given: Mapping[str, Any]) -> bool:
    """Whether the file's own tokenizer is used."""
    return given.get("tokenizer") is None and not given.get("skip_tokenizer_init")


def model_impl(header: Header) -> str:
    return "vllm" if architecture_of(header).vllm_class else "transformers"


def model_names(model: str, path: str) -> list[str]:
    """The names that requests may use: the one that was given, and the file's own."""
    return list(dict.fromkeys([model, os.path.basename(path)]))
