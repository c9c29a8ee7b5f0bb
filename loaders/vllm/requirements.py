"""Checks, without torch, that the installation and the file can be served with vLLM."""

from importlib import metadata, util
from typing import Any

from qpack.format_spec.base.errors import DeviceError
from qpack.loaders.core.extras import MissingExtraError
from qpack.loaders.gpu.runtime.install import install_command
from qpack.loaders.models.header import Header
from qpack.loaders.models.verdict import require_servable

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
    require_servable(header := Header.read(path, source), with_tokenizer, ranks)
    return header
