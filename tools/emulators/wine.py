"""A Windows Python under Wine, in which the wheel of this checkout is installed.

make .cache/wine/.ready
python -m tools.emulators.wine -m qpack doctor
"""

import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from testing.checkout import copy_as_on_windows
from .environments import ROOT, create_python, install_dependencies, require_program, run

_HOME = ROOT / ".cache" / "wine"
# No Western code page has this name, as may be so of a user's.
_PYTHON = _HOME / "Python 日本"
_SITE_PACKAGES = _PYTHON / "Lib" / "site-packages"
_SETTINGS = {
    "WINEPREFIX": str(_HOME / "prefix"),
    "WINEDEBUG": "-all",
    # NumPy needs Microsoft's own C library, which comes with this Python. Nothing needs .NET,
    # a browser, or entries in the desktop's menu.
    "WINEDLLOVERRIDES": "ucrtbase=n,b;mscoree,mshtml,winemenubuilder.exe=",
    "WINEPATH": str(_PYTHON / "Library" / "bin"),
    "LC_ALL": "C.UTF-8",
}


def set_up() -> None:
    require_program("wine", "wine", "wine64")
    create_python(_PYTHON, "win-64")
    install_dependencies(_SITE_PACKAGES, "x86_64-pc-windows-msvc", "pip", "--extra", "server")
    _add_random_numbers()
    with _server():
        _wine("winecfg", "-v", "win10").check_returncode()


def _add_random_numbers() -> None:
    """Wheels written in Rust want a library that Wine 8 lacks. This one forwards to an older."""
    zig = [sys.executable, "-m", "ziglang"]
    with tempfile.TemporaryDirectory() as folder:
        empty = Path(folder, "empty.obj")
        run(*zig, "clang", "--target=x86_64-windows-gnu", "-c", "-x", "c", os.devnull, "-o", empty)
        forward = "-export:ProcessPrng=advapi32.SystemFunction036"
        library = _PYTHON / "bcryptprimitives.dll"
        run(
            *zig, "lld-link", "-dll", "-noentry", "-nodefaultlib", forward, f"-out:{library}", empty
        )


@contextmanager
def installed() -> Iterator[None]:
    """Build the wheel, and install it with Windows' pip. `python` may be called in this block."""
    with tempfile.TemporaryDirectory() as folder, _server():
        wheel = _build_wheel(Path(folder))
        install = ["install", "-q", "--no-index", "--no-deps", "--force-reinstall", "--no-compile"]
        python(
            "-m", "pip", "--isolated", *install, "--no-warn-script-location", wheel
        ).check_returncode()
        yield


def python(*arguments: object, echo: bool = True) -> "subprocess.CompletedProcess[str]":
    """-P keeps the checkout's modules out of its sight."""
    return _wine(_PYTHON / "python.exe", "-P", *arguments, echo=echo)


def _build_wheel(folder: Path) -> Path:
    """From a copy, since a build leaves files behind, and would reuse them when they are stale."""
    copy = folder / "qpack"
    copy.mkdir()
    copy_as_on_windows(copy)
    options = ["-q", "--no-deps", "--no-build-isolation", "--no-index", "-w", folder]
    run(sys.executable, "-m", "pip", "wheel", *options, copy)
    (wheel,) = folder.glob("*.whl")
    return wheel


def _environment() -> dict[str, str]:
    hidden = ("PYTHON", "PIP_", "XDG_CACHE_HOME")
    own = {name: value for name, value in os.environ.items() if not name.startswith(hidden)}
    return own | _SETTINGS


@contextmanager
def _server() -> Iterator[None]:
    """Wine's own processes start once, holding none of our pipes, and end with the block."""
    environment = _environment()
    Path(environment["WINEPREFIX"]).mkdir(parents=True, exist_ok=True)
    wineserver = shutil.which("wineserver") or "wineserver"
    try:
        for command in ([wineserver, "--persistent"], ["wine", "wineboot"]):
            nowhere = subprocess.DEVNULL
            subprocess.run(command, env=environment, stdin=nowhere, stdout=nowhere, stderr=nowhere)
        yield
    finally:
        subprocess.run([wineserver, "--kill"], env=environment)


def _wine(*command: object, echo: bool = True) -> "subprocess.CompletedProcess[str]":
    """Its streams are pipes, since Python under Wine does not start with every kind of file."""
    words = ["wine", *map(str, command)]
    with subprocess.Popen(
        words,
        env=_environment(),
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        encoding="utf-8",
        errors="replace",
    ) as process:
        assert process.stdin and process.stdout
        process.stdin.close()
        lines = []
        for line in process.stdout:
            lines.append(line)
            if echo:
                print(line, end="", flush=True)
    return subprocess.CompletedProcess(words, process.returncode, "".join(lines))


def main(arguments: list[str]) -> int:
    if arguments == ["--set-up"]:
        set_up()
        return 0
    with installed():
        return python(*arguments).returncode


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
