"""What both emulators need: Debian's packages, a foreign Python, and wheels for it."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]
# From 3.12 on, Python asks Windows' WMI, which Wine 8 lacks.
PYTHON_VERSION = "3.11"


def run(*command: object, cwd: Path | None = None) -> None:
    subprocess.run([str(word) for word in command], cwd=cwd, stdin=subprocess.DEVNULL, check=True)


def require_program(program: str, *packages: str) -> None:
    if shutil.which(program):
        return
    if os.getuid() != 0:
        sys.exit(f"this needs {program}; run `sudo apt-get install {' '.join(packages)}`")
    run("apt-get", "update", "-qq")
    run("apt-get", "install", "-y", "-qq", "--no-install-recommends", *packages)


def create_python(folder: Path, conda_platform: str, *packages: str) -> None:
    shutil.rmtree(folder, ignore_errors=True)
    options = ["-q", "-y", "-p", folder, "--platform", conda_platform, "-c", "conda-forge"]
    run("micromamba", "create", *options, f"python={PYTHON_VERSION}", *packages)


def install_dependencies(site_packages: Path, target: str, *others: object) -> None:
    """qpack's dependencies on that target, and pytest. pip would choose them for this system."""
    uv = [sys.executable, "-m", "uv", "pip", "install", "-q", "--only-binary", ":all:"]
    uv += ["--python-platform", target, "--python-version", PYTHON_VERSION]
    run(*uv, "--target", site_packages, "-r", ROOT / "pyproject.toml", "pytest", *others)
