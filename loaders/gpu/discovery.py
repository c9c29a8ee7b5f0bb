"""Find a GPU by name. CuPy is imported only when one is asked for."""

from __future__ import annotations

import importlib
import re
from collections.abc import Callable
from typing import TYPE_CHECKING

from qpack.format_spec.base.errors import (
    DeviceError,
    FallbackWarning,
    UsageError,
    bad_value,
    option,
    warn,
)
from qpack.format_spec.layouts.targets import OLDEST_ARCH, parse_arch
from .cards import card_named
from .runtime.install import install_command

# A load on the CPU asks here first, and should not wait for the import of the kernels' catalog.
if TYPE_CHECKING:
    from .runtime.device import Device


class _MissingCupyError(DeviceError):
    """Its advice takes a search of all installed packages, so it is made only to be shown."""

    def __str__(self) -> str:
        return (
            f"using a CUDA GPU needs CuPy ({super().__str__()}); run `{install_command()}`, "
            f"or pass {option('device', 'cpu')}"
        )


def find_device(name: object) -> Device | None:
    """The GPU that `name` (a string or a torch.device) means, or None for the CPU."""
    match = re.fullmatch(r"auto|cpu|cuda(?::(\d{1,4}))?", str(name))
    if match is None:
        raise bad_value("device", name, "'auto', 'cpu', 'cuda' or like 'cuda:1'")
    if match[0] == "auto":
        return usable_gpu()
    return None if match[0] == "cpu" else open_gpu(int(match[1]) if match[1] else None)


def usable_gpu(check: Callable[[str], None] = lambda label: None) -> Device | None:
    """The current GPU; if it is unusable, warn and return None. `check` may reject it too."""
    try:
        return ready_gpu(check)
    except DeviceError as error:
        warn(f"using the CPU, since {error}", FallbackWarning)
        return None


def ready_gpu(check: Callable[[str], None] = lambda label: None) -> Device:
    """The current GPU. Raises a DeviceError if there is none that qpack can use."""
    gpu = open_gpu(None)
    arch_to_plan_for(gpu, None)
    check(gpu.label)
    return gpu


def open_gpu(index: int | None) -> Device:
    """Open the GPU with this index, or the current one if `index` is None."""
    try:
        importlib.import_module("cupy")
    except ImportError as error:
        cause = str(error).strip().strip("=").strip().splitlines()[0]
        raise _MissingCupyError(cause) from error
    from .runtime.cupy_device import open_device

    return open_device(index)


def resolve_arch(arch: str) -> str:
    """The architecture that "native", a card such as 4090, or a name such as sm_80 means."""
    if arch == "native":
        return f"sm_{open_gpu(None).arch}"
    if card := card_named(arch):
        return card.arch
    if not arch.startswith("sm_"):
        raise UsageError(
            f"{arch!r} is not a GPU architecture, or a card that qpack knows; write it like sm_80, "
            "4090 or native"
        )
    return arch


def arch_to_plan_for(device: Device, arch: str | None) -> int:
    if device.arch < OLDEST_ARCH:
        raise DeviceError(f"{device.name} is sm_{device.arch}; the kernels need sm_{OLDEST_ARCH}")
    wanted = device.arch if arch in (None, "native") else parse_arch(str(arch))
    if wanted > device.arch:
        raise UsageError(
            f"{option('arch', arch)} is newer than {device.name}, which is sm_{device.arch}"
        )
    return wanted
