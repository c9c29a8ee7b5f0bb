"""Compile C++ into a shared library, which is cached on disk and loaded into this process."""

import ctypes
import importlib.util
import os
import platform
import shlex
import shutil
import subprocess
import sys
import tempfile
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from qpack.format_spec.base.digests import canonical_json, digest
from qpack.format_spec.base.errors import QpackError
from qpack.loaders.core.cache_folder import cache_folder, replace_file
from .instruction_sets import InstructionSet

# The kernels fuse multiplications and additions themselves, so that every loop rounds alike.
_FLAGS = (
    *("-x", "c++", "-std=c++17", "-O3", "-shared", "-fPIC", "-pthread", "-fvisibility=hidden"),
    *("-fno-exceptions", "-fno-rtti", "-ffp-contract=off", "-fno-math-errno"),
)
# zig reads -march as the name of a CPU.
_ZIG_SPELLINGS = {"-march=armv8.2-a+dotprod": "-mcpu=generic+dotprod"}
INSTALL_ADVICE = "install g++ or clang++, or run `pip install 'qpack-gguf[compiler]'`"


class KernelError(QpackError):
    """A CPU kernel cannot be compiled, or fails its self-test. The message names the fix."""


@dataclass(frozen=True)
class Compiler:
    """`program` is the file whose size and time stand for the compiler's version."""

    name: str
    command: tuple[str, ...]
    program: str

    def build(self, source: str, instructions: InstructionSet) -> bytes:
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, "kernel.cpp").write_text(source, encoding="utf-8")
            spellings = _ZIG_SPELLINGS if self.name == "ziglang" else {}
            flags = [spellings.get(flag, flag) for flag in instructions.flags]
            command = [*self.command, *_FLAGS, *flags, "kernel.cpp", "-o", "kernel.so"]
            done = subprocess.run(
                command, cwd=folder, capture_output=True, text=True, errors="replace"
            )
            if done.returncode == 0:
                return Path(folder, "kernel.so").read_bytes()
        errors = (line for line in done.stderr.splitlines() if "error" in line)
        cause = next(errors, f"exit status {done.returncode}")
        raise KernelError(f"{self.name} cannot compile the CPU's kernels ({cause})")

    def load(self, source: str, instructions: InstructionSet) -> ctypes.CDLL:
        """The cache's key has the CPU's features, since other machines may share the disk."""
        status = os.stat(self.program)
        version = [*map(ascii, self.command), status.st_size, status.st_mtime_ns]
        system = [instructions.machine, instructions.features, platform.libc_ver()]
        key = digest(canonical_json([source, _FLAGS, instructions.flags, version, system]))
        path = cache_folder() / "cpu-kernels" / f"{key}.so"
        with suppress(OSError):
            if _is_whole(path.read_bytes()):
                return ctypes.CDLL(str(path))
        library = self.build(source, instructions)
        # The cache may be read-only, or on a disk that programs may not run from.
        with suppress(OSError):
            replace_file(path, library + _checksum(library))
            return ctypes.CDLL(str(path))
        with tempfile.TemporaryDirectory() as folder:
            (path := Path(folder, path.name)).write_bytes(library)
            return ctypes.CDLL(str(path))


def _checksum(library: bytes) -> bytes:
    return digest(library).encode()


def _is_whole(cached: bytes) -> bool:
    """Loading a damaged library would crash the process, so a cached one ends in its checksum."""
    length = len(_checksum(b""))
    return _checksum(cached[:-length]) == cached[-length:]


def find_compilers() -> list[Compiler]:
    """The system's compiler, which $CXX may name, and then the one in the ziglang package."""
    found = []
    for name, *options in (shlex.split(os.environ.get("CXX", "")) or ["c++"], ["g++"], ["clang++"]):
        if program := shutil.which(name):
            found.append(Compiler(name, (os.path.abspath(program), *options), program))
            break
    if (package := importlib.util.find_spec("ziglang")) and package.origin:
        # With a target, zig uses only the instructions that the flags name.
        target = ("-target", f"{platform.machine()}-linux-gnu")
        command = (sys.executable, "-m", "ziglang", "cc", "-nostdinc++", "-s", *target)
        found.append(Compiler("ziglang", command, package.origin))
    return found
