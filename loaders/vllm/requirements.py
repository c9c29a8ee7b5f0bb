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
from qpack.system import SYSTEM, System
from qpack.system.console import quoted

# As in pyproject.toml. The plugin reads attributes of vLLM's layers, which any release may change.
VERSION = "0.35.0"
INSTALL = f"pip install {quoted('.[cuda13,vllm]')}"
_WRONG_SYSTEM = "vLLM needs Linux or WSL"
_INSTEAD = "`qpack serve --engine builtin` runs there with the cuda12 extra"


def installed_vllm() -> str:
    """Its version, or an empty string."""
    try:
        return metadata.version("vllm")
    except metadata.PackageNotFoundError:
        return ""


def require_vllm(feature: str) -> None:
    if SYSTEM is not System.LINUX:
        raise MissingExtraError(
            f"{_WRONG_SYSTEM}; `qpack serve --engine builtin` runs on {SYSTEM.value}"
        )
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


def why_no_vllm(device: str) -> str | None:
    """Why vLLM cannot be used on this device, if so. It imports vLLM only for a platform plugin."""
    if SYSTEM is not System.LINUX:
        return _WRONG_SYSTEM
    version = installed_vllm()
    if not version:
        return "vLLM is not installed"
    try:
        require_vllm("qpack")
        is_for_cpu = version.partition("+")[2].startswith("cpu")
        if is_for_cpu:
            _require_build_for(device, is_for_cpu)
        elif device != "cpu" and list_cards():
            require_suitable_gpu()
        elif metadata.entry_points(group="vllm.platform_plugins"):
            runs_on_cpu(device)
        else:
            return "this vLLM runs only on a GPU"
    except (DeviceError, MissingExtraError) as error:
        return str(error).partition(";")[0]
    return None


def runs_on_cpu(device: str) -> bool:
    """Whether vLLM runs on the CPU. Its build decides, so a conflicting `device` is an error."""
    from vllm.platforms import current_platform

    on_cpu = bool(current_platform.is_cpu())
    _require_build_for(device, on_cpu)
    require_platform(current_platform)
    return on_cpu


def _require_build_for(device: str, is_for_cpu: bool) -> None:
    if device == "cpu" and not is_for_cpu:
        raise DeviceError("--device cpu needs a build of vLLM for CPUs, and this one is for GPUs")
    if device.startswith("cuda") and is_for_cpu:
        raise DeviceError(f"--device {device} needs a vLLM for GPUs, and this one runs on the CPU")


def require_platform(platform: Any) -> None:
    if platform.is_cpu():
        return
    if not platform.is_cuda():
        raise DeviceError(
            "vLLM found no NVIDIA GPU, and is not a build for CPUs; `qpack doctor` says more"
        )
    if util.find_spec("cupy") is None:
        raise DeviceError(f"using a CUDA GPU needs CuPy; run `{install_command()}`")
