"""Find C++ compilers, and compile a source into a shared library."""

import importlib.util
import os
import platform
import re
import shlex
import shutil
import signal
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

from qpack.format_spec.base.errors import QpackError, warn
from .machine.instruction_sets import InstructionSet

# The kernels fuse multiplications and additions themselves, so that every loop rounds alike.
FLAGS = (
    *("-x", "c++", "-std=c++17", "-O3", "-shared", "-fPIC", "-pthread", "-fvisibility=hidden"),
    *("-fno-exceptions", "-fno-rtti", "-ffp-contract=off", "-fno-math-errno"),
)
# zig reads -march as the name of a CPU.
_ZIG_SPELLINGS = {"-march=armv8.2-a+dotprod": "-mcpu=generic+dotprod"}
INSTALL_ADVICE = "install g++ or clang++, or run `pip install 'qpack-gguf[compiler]'`"


class KernelError(QpackError):
    """A CPU kernel cannot be compiled, or fails its self-test. The message names the fix."""

    @property
    def cause(self) -> str:
        return str(self).rpartition("; ")[0] or str(self)

    @property
    def fix(self) -> str:
        return str(self).rpartition("; ")[2]


@dataclass(frozen=True)
class Compiler:
    """`program` is the file whose size and time stand for the compiler's version."""

    name: str
    command: tuple[str, ...]
    program: str

    def build(self, source: str, instructions: InstructionSet) -> bytes:
        spellings = _ZIG_SPELLINGS if self.name == "ziglang" else {}
        flags = [spellings.get(flag, flag) for flag in instructions.flags]
        command = [*self.command, *FLAGS, *flags, "kernel.cpp", "-o", "kernel.so"]
        try:
            with tempfile.TemporaryDirectory() as folder:
                Path(folder, "kernel.cpp").write_text(source, encoding="utf-8")
                # A compiler that is interrupted leaves its own temporary files behind.
                environment = os.environ | {"TMPDIR": folder}
                done = subprocess.run(
                    command,
                    cwd=folder,
                    env=environment,
                    stdin=subprocess.DEVNULL,
                    capture_output=True,
                    text=True,
                    errors="replace",
                )
                if done.returncode == 0:
                    return Path(folder, "kernel.so").read_bytes()
            if done.returncode == -signal.SIGINT:
                # Ctrl-C reaches the compiler too, and is no reason to try the next one.
                raise KeyboardInterrupt
            cause = _first_error(done.stderr) or f"exit status {done.returncode}"
        except OSError as error:
            cause = str(error)
        raise KernelError(
            f"{self.name} cannot compile the CPU's {instructions.name} kernels ({cause}); "
            f"{INSTALL_ADVICE}"
        )


def _first_error(output: str) -> str:
    """The words of the compiler, the assembler or the linker, in whatever language they speak."""
    # A line that ends in a colon only introduces the next, as "Assembler messages:" does.
    lines = [line.strip() for line in output.splitlines() if line.strip()[-1:] not in ("", ":")]
    errors = [line for line in lines if re.search(r"(?i)\berror\b", line)]
    # collect2 only reports that the linker has failed.
    causes = [line for line in errors if not line.startswith("collect2")]
    return next(iter(causes or lines), "")


def find_compilers() -> list[Compiler]:
    """In the order to try them: the one in $CXX, the system's, and the ziglang package's."""
    found: dict[tuple[str, ...], Compiler] = {}
    for name, *options in (_words_of_cxx() or ["c++"], ["g++"], ["clang++"]):
        if program := shutil.which(name):
            compiler = Compiler(name, (os.path.abspath(program), *options), program)
            found.setdefault((os.path.realpath(program), *options), compiler)
    compilers = list(found.values())
    if (package := importlib.util.find_spec("ziglang")) and package.origin:
        # With a target, zig uses only the instructions that the flags name.
        target = ("-target", f"{platform.machine()}-linux-gnu")
        command = (sys.executable, "-m", "ziglang", "cc", "-nostdinc++", "-s", *target)
        compilers.append(Compiler("ziglang", command, package.origin))
    return compilers


def _words_of_cxx() -> list[str]:
    command = os.environ.get("CXX", "")
    try:
        return shlex.split(command)
    except ValueError as error:
        warn(f"ignoring $CXX, since {command!r} is not a command: {str(error).lower()}")
        return []
