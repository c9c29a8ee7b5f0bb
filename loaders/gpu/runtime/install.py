"""Find the CUDA version that suits the GPU, and the pip command that installs CuPy for it."""

import re
import subprocess
from dataclasses import dataclass

from qpack.system.console import quoted

# CUDA 13 has dropped V100, and needs this driver.
OLDEST_CUDA_13_ARCH = 75
OLDEST_DRIVERS = {12: 525, 13: 580}
# As in the extras of pyproject.toml. Without [ctk], CuPy comes with no compiler.
PACKAGES = {
    12: quoted("cupy-cuda12x[ctk]>=14.2"),
    13: f"{quoted('cupy-cuda13x[ctk]>=14.2')} {quoted('cuda-toolkit==13.0.*')}",
}


@dataclass(frozen=True)
class Card:
    """A GPU as nvidia-smi lists it, which needs no CuPy."""

    name: str
    arch: int
    driver: str

    @property
    def cuda_versions(self) -> list[int]:
        branch = int(self.driver.partition(".")[0])
        return [
            cuda
            for cuda, oldest in OLDEST_DRIVERS.items()
            if branch >= oldest and (cuda == 12 or self.arch >= OLDEST_CUDA_13_ARCH)
        ]


def list_cards() -> list[Card]:
    query = ["nvidia-smi", "--query-gpu=name,compute_cap,driver_version", "--format=csv,noheader"]
    try:
        listing = subprocess.run(query, capture_output=True, text=True, timeout=20).stdout
    except (OSError, subprocess.TimeoutExpired):
        return []
    rows = re.findall(r"(?m)^(.+), (\d+)\.(\d), (\d[\d.]*)$", listing)
    return [Card(name, int(major + minor), driver) for name, major, minor, driver in rows]


def installed_versions(pattern: str) -> dict[str, str]:
    # It is slow to import, and `--device auto` needs only `list_cards`.
    from importlib import metadata

    found = ((package.name, package.version) for package in metadata.distributions())
    return {name: version for name, version in found if re.fullmatch(pattern, name or "", re.I)}


def suitable_cuda() -> int:
    """A major CUDA version that the GPU and driver support, preferring one that is installed."""
    cards = list_cards()
    runnable = (cards[0].cuda_versions if cards else []) or [12, 13]
    # Both torch and CuPy's [ctk] bring the runtime, whose version is CUDA's.
    runtimes = installed_versions(r"nvidia-cuda-runtime(-cu12)?").values()
    present = [int(version.partition(".")[0]) for version in runtimes]
    present += [int(name[-3:-1]) for name in installed_versions(r"cupy-cuda\d\dx")]
    return next((cuda for cuda in present if cuda in runnable), runnable[-1])


def install_command() -> str:
    cuda = suitable_cuda()
    others = [name for name in installed_versions(r"cupy(-.*)?") if name != f"cupy-cuda{cuda}x"]
    install = f"pip install {PACKAGES[cuda]}"
    if not others:
        return install
    # All CuPy packages install into the same folder, so the old one must be removed first.
    return f"pip uninstall -y {' '.join(others)} cupy-cuda{cuda}x && {install}"
