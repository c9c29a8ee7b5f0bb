"""Checks, without torch, that this machine and its installation can run vLLM."""

import os
from importlib import metadata, util
from typing import Any

from qpack.format_spec.base.errors import DeviceError
from qpack.loaders.core.extras import MissingExtraError
from qpack.loaders.gpu.runtime.install import (
    OLDEST_CUDA_13_ARCH,
    OLDEST_DRIVERS,
    Card,
    install_command,
    list_cards,
)

# As in pyproject.toml. The plugin reads attributes of vLLM's layers, which any release may change.
VERSION = "0.35.0"
INSTALL = "pip install '.[cuda13,vllm]'"
_INSTEAD = "`qpack generate` and `qpack chat` run there with the cuda12 extra"


def installed_vllm() -> str:
    """Its version, or an empty string."""
    try:
        return metadata.version("vllm")
    except metadata.PackageNotFoundError:
        return ""


def require_vllm(feature: str) -> None:
    version = installed_vllm()
    # Ignore a local version suffix, such as "+cpu".
    if version.partition("+")[0] != VERSION:
        found = f"not {version}" if version else "which is not installed"
        raise MissingExtraError(
            f"{feature} needs vLLM {VERSION}, {found}; install qpack's vllm extra "
            f"({INSTALL} in a clone)"
        )


def require_suitable_gpu() -> None:
    """Refuse GPUs or a driver that are too old for CUDA 13, for which PyPI's vLLM is built."""
    is_pypis = not installed_vllm().partition("+")[2].startswith(("cpu", "cu12"))
    obstacles = [obstacle_in(card) for card in list_cards()] if is_pypis else []
    if obstacles and all(obstacles):
        raise DeviceError(f"{obstacles[0]}; {_INSTEAD}")


def obstacle_in(card: Card) -> str | None:
    """Why a vLLM for CUDA 13 cannot use this GPU, if so."""
    if card.arch < OLDEST_CUDA_13_ARCH:
        return _too_old(card.name, card.arch)
    # NVIDIA's forward compatibility package lets an older driver run CUDA 13.
    is_bridged = os.environ.get("VLLM_ENABLE_CUDA_COMPATIBILITY", "").lower() in ("1", "true")
    if 13 in card.cuda_versions or is_bridged:
        return None
    return (
        f"vLLM needs CUDA 13, so NVIDIA's driver {OLDEST_DRIVERS[13]} or later, not {card.driver}"
    )


def _too_old(name: str, arch: int) -> str:
    return f"vLLM needs a GPU of sm_{OLDEST_CUDA_13_ARCH} or later, and {name} is sm_{arch}"


def require_platform(platform: Any) -> None:
    if platform.is_cpu():
        return
    if not platform.is_cuda():
        raise DeviceError(
            "vLLM found no NVIDIA GPU, and is not a build for CPUs; `qpack doctor` says more"
        )
    if util.find_spec("cupy") is None:
        raise DeviceError(f"using a CUDA GPU needs CuPy; run `{install_command()}`")
