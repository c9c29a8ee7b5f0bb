"""Check the documented installs. It needs the package index.

Each one for a GPU must resolve to a single CUDA, and those for Windows and macOS to wheels.
The plain one is made in a fresh environment, from a wheel and from a git URL of the last commit.
It must be small, and chat without torch.
"""

import json
import os
import re
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

ROOT = Path(__file__).parents[1]
INSTALLS = {"cuda12": 12, "cuda12,hf": 12, "cuda13": 13, "cuda13,hf": 13}
OTHER_SYSTEMS = {
    "x86_64-pc-windows-msvc": ["server", "cuda13"],
    "aarch64-apple-darwin": ["server"],
}
# Where the development environment's torch is on offer, it would hide the one that users get.
_CONSTRAINT = "torch!=2.13.0+cpu"
MOST_PLAIN_BYTES = 250_000_000
_MODEL = ROOT / "fixtures" / "tiny-llama-Q4_K_M.gguf"
_QUESTION = "Every morning"
_ANSWER = " the baker opens the shop"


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


def check_gpu_installs() -> bool:
    are_right = True
    for extras, wanted in INSTALLS.items():
        packages = resolve(extras)
        found = cuda_versions(packages)
        names = {str(package["name"]) for package in packages}
        is_right = found == {wanted} and any("nvrtc" in name for name in names)
        torch = [f", torch {p['version']}" for p in packages if p["name"] == "torch"]
        print(
            f"{'ok' if is_right else 'WRONG':<6}.[{extras}]: CUDA {sorted(found)}", *torch, sep=""
        )
        are_right &= is_right
    return are_right


def check_other_systems() -> bool:
    """Each must have wheels of all that it needs, since few of its users can build one."""
    are_right = True
    for target, extras in OTHER_SYSTEMS.items():
        uv = [sys.executable, "-m", "uv", "pip", "compile", "-q", ROOT / "pyproject.toml"]
        uv += ["--python-platform", target, "--only-binary", ":all:"]
        uv += [f"--extra={extra}" for extra in extras]
        is_right = "\nziglang==" in _run(uv, ROOT).stdout
        print(f"{'ok' if is_right else 'WRONG':<6}.[{','.join(extras)}] on {target}, with ziglang")
        are_right &= is_right
    return are_right


def check_plain_installs() -> bool:
    """The second install replaces only qpack, since both have the same dependencies."""
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        pip = folder / "venv" / "bin" / "pip"
        _run([sys.executable, "-m", "venv", "venv"], folder)
        # A build in the checkout itself would leave files there, and reuse stale ones.
        _run(["git", "clone", "-q", ROOT, "clone"], folder)
        _run([pip, "wheel", "-q", "--no-deps", "./clone"], folder)
        (wheel,) = folder.glob("*.whl")
        verdicts = []
        for origin, source in {"wheel": wheel, "git": f"git+{ROOT.as_uri()}"}.items():
            _run([pip, "install", "-q", source], folder)
            verdicts.append(_check_plain_install(origin, folder))
            _run([pip, "uninstall", "-q", "-y", "qpack-gguf"], folder)
    return all(verdicts)


def _check_plain_install(origin: str, folder: Path) -> bool:
    environment = folder / "venv"
    size = sum(path.lstat().st_size for path in environment.rglob("*") if path.is_file())
    qpack = environment / "bin" / "qpack"
    artifact = f"{origin}.qpack"
    _run([qpack, "convert", _MODEL, "-o", artifact], folder)
    chat = [qpack, "chat", artifact, "--device", "cpu", "-p", _QUESTION]
    done = _run(chat, folder, PYTHONPROFILEIMPORTTIME="1")
    imported = set(re.findall(r"(?m)^import time:.*\| +(\w+)", done.stderr))
    faults = [f"it imports {name}" for name in sorted(imported & {"torch", "transformers"})]
    if "qpack" not in imported:
        faults.append("its imports were not listed")
    if size >= MOST_PLAIN_BYTES:
        faults.append(f"it must be under {MOST_PLAIN_BYTES / 1e6:.0f} MB")
    if not done.stdout.startswith(_ANSWER):
        faults.append(f"it answers {done.stdout!r}")
    verdict = "WRONG" if faults else "ok"
    print(f"{verdict:<6}plain, from {origin}: {size / 1e6:.0f} MB", *faults, sep="; ")
    return not faults


def _run(
    command: Sequence[object], folder: Path, **settings: str
) -> "subprocess.CompletedProcess[str]":
    """Run a command that cannot see the checkout's modules."""
    words = [str(word) for word in command]
    environment = os.environ | {"PYTHONPATH": ""} | settings
    done = subprocess.run(
        words, cwd=folder, env=environment, input="", capture_output=True, text=True
    )
    if done.returncode:
        sys.exit(f"{' '.join(words)} failed: {done.stderr[-2000:]}")
    return done


def main() -> bool:
    """Whether any install is wrong."""
    return not all([check_plain_installs(), check_gpu_installs(), check_other_systems()])


if __name__ == "__main__":
    sys.exit(main())
