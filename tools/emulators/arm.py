"""An Arm Linux Python under QEMU, which runs this checkout. It can start no other Python.

make .cache/arm/.ready
python -m tools.emulators.arm -m qpack doctor
"""

import importlib.util
import os
import subprocess
import sys
from pathlib import Path

from .environments import PYTHON_VERSION, ROOT, create_python, install_dependencies, require_program

_PYTHON = ROOT / ".cache" / "arm"
_SITE_PACKAGES = _PYTHON / "lib" / f"python{PYTHON_VERSION}" / "site-packages"
# QEMU looks here first for each file that its program opens.
_SYSTEM_ROOT = _PYTHON / "aarch64-conda-linux-gnu" / "sysroot"
# These extensions are slow to emulate, and no kernel uses them.
_CPU = "max,sve=off,sme=off,pauth=off"


def set_up() -> None:
    require_program("qemu-aarch64", "qemu-user")
    create_python(_PYTHON, "linux-aarch64", "sysroot_linux-aarch64=2.34")
    install_dependencies(_SITE_PACKAGES, "aarch64-manylinux_2_34")
    # This machine's own zig compiles for Arm, and needs no emulation.
    zig = importlib.util.find_spec("ziglang")
    assert zig and zig.origin
    (_SITE_PACKAGES / "ziglang").symlink_to(Path(zig.origin).parent.resolve())
    # QEMU 7 would show the host's.
    (_SYSTEM_ROOT / "proc").mkdir(exist_ok=True)
    (_SYSTEM_ROOT / "proc" / "cpuinfo").write_text("Features\t: fp asimd asimddp i8mm\n")


def main(arguments: list[str]) -> int:
    if arguments == ["--set-up"]:
        set_up()
        return 0
    # The host's compilers are for x86, so they are left off the PATH.
    settings = {"PYTHONPATH": str(ROOT), "PATH": os.devnull, "CXX": ""}
    qemu = ["qemu-aarch64", "-cpu", _CPU, "-L", str(_SYSTEM_ROOT)]
    qemu += [word for name, value in settings.items() for word in ("-E", f"{name}={value}")]
    # NumPy's OpenBLAS would heed a choice that was made for the host.
    qemu += ["-U", "OPENBLAS_CORETYPE"]
    return subprocess.call([*qemu, str(_PYTHON / "bin" / "python"), *arguments])


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
