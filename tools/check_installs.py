"""Resolve each documented install with pip, and fail unless it comes to a single CUDA.

It installs nothing, but needs the package index.
"""

import json
import re
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).parents[1]
INSTALLS = {"cuda12": 12, "cuda12,hf": 12, "cuda13": 13, "cuda13,hf": 13}
# Where the development environment's torch is on offer, it would hide the one that users get.
_CONSTRAINT = "torch!=2.13.0+cpu"


def resolve(extras: str) -> list[dict[str, object]]:
    with tempfile.NamedTemporaryFile("w", suffix=".txt") as constraints:
        print(_CONSTRAINT, file=constraints, flush=True)
        pip = [sys.executable, "-m", "pip", "install", "-qq", "--dry-run", "--ignore-installed"]
        options = ["--report", "-", "--constraint", constraints.name]
        report = subprocess.check_output([*pip, *options, f"{ROOT}[{extras}]"])
    return [item["metadata"] for item in json.loads(report)["install"]]


def cuda_versions(packages: list[dict[str, object]]) -> set[int]:
    """CUDA 12's packages say so in their names, and CUDA 13's runtime in its version."""
    labels = " ".join(f"{package['name']}=={package['version']}" for package in packages)
    pattern = r"(?:-cu|cupy-cuda|cuda-runtime==|cuda-toolkit==|cuda-bindings==)(1\d)"
    return set(map(int, re.findall(pattern, labels)))


def main() -> bool:
    failed = False
    for extras, wanted in INSTALLS.items():
        packages = resolve(extras)
        found, names = cuda_versions(packages), {str(package["name"]) for package in packages}
        is_right = found == {wanted} and any("nvrtc" in name for name in names)
        torch = [f", torch {p['version']}" for p in packages if p["name"] == "torch"]
        print(
            f"{'ok' if is_right else 'WRONG':<6}.[{extras}]: CUDA {sorted(found)}", *torch, sep=""
        )
        failed |= not is_right
    return failed


if __name__ == "__main__":
    sys.exit(main())
