"""Checks, without torch, that the installation and the file can be served with vLLM."""

from importlib import metadata, util
from typing import Any

from qpack.format_spec.base.errors import DeviceError
from qpack.loaders.core.extras import MissingExtraError
from qpack.loaders.gpu.runtime.install import install_command
from qpack.loaders.models.architectures import RECORDS, architecture_of
from qpack.loaders.models.config import read_facts
from qpack.loaders.models.header import Header
from qpack.loaders.models.inventory import bias_of, match_tensors
from qpack.loaders.models.tokenizer.recipe import read_recipe

# As in pyproject.toml. The plugin reads attributes of vLLM's layers, which any release may change.
VERSION = "0.35.0"
# The `max_model_len` that asks vLLM for the longest context that fits in memory.
LONGEST_THAT_FITS = -1


def require_vllm(feature: str) -> None:
    try:
        version = metadata.version("vllm")
    except metadata.PackageNotFoundError:
        version = ""
    # Ignore a local version suffix, such as "+cpu".
    if version.partition("+")[0] != VERSION:
        found = f"not {version}" if version else "which is not installed"
        raise MissingExtraError(
            f"{feature} needs vLLM {VERSION}, {found}; install qpack's vllm extra "
            "(pip install '.[cuda13,vllm]' in a checkout)"
        )


def require_platform(platform: Any) -> None:
    if platform.is_cpu():
        return
    if not platform.is_cuda():
        raise DeviceError(
            "vLLM found no NVIDIA GPU, and is not a build for CPUs; `qpack doctor` says more"
        )
    if util.find_spec("cupy") is None:
        raise DeviceError(f"using a CUDA GPU needs CuPy; run `{install_command()}`")


def servable_header(path: str, source: str | None, with_tokenizer: bool, ranks: int) -> Header:
    header = Header.read(path, source)
    facts = read_facts(header)
    if not (architecture := architecture_of(header)).on_vllm:
        served = ", ".join(record.models for record in RECORDS if record.on_vllm)
        header.refuse(
            f"its architecture, {architecture.name!r} ({architecture.models}), runs only in "
            f"`qpack generate`, `qpack chat` and qpack.hf. On vLLM, qpack serves {served}"
        )
    sources = match_tensors(facts)
    if any(one.kind == "router" and bias_of(name) in sources for name, one in sources.items()):
        header.refuse("its routers have a bias, for which vLLM's have no place")
    heads, shared = facts["num_attention_heads"], facts["num_key_value_heads"]
    if ranks > 1 and (heads % ranks or max(shared, ranks) % min(shared, ranks)):
        header.refuse(
            f"{ranks} ranks cannot share its {heads} heads and {shared} key and value heads "
            "equally; pipeline parallelism has no such rule"
        )
    if with_tokenizer:
        read_recipe(header, facts["vocab_size"])
    return header
