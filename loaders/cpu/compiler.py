"""Find C++ compilers, and compile a source into a shared library."""

import importlib.util
import os
import re
import shlex
import shutil
import subprocess
import tempfile
from dataclasses import dataclass
from pathlib import Path

from qpack.format_spec.base.errors import QpackError, warn
from qpack.system import SYSTEM, System
from qpack.system.console import quoted
from qpack.system.processes import INTERRUPTED_STATUS
from .machine.instruction_sets import InstructionSet
from .windows_imports import IMPORTS

# Windows would add this suffix to a name that had none.
LIBRARY_SUFFIX = ".dll" if SYSTEM is System.WINDOWS else ".so"
_SOURCE = "kernel.cpp"
_LIBRARY = f"kernel{LIBRARY_SUFFIX}"
# The kernels fuse multiplications and additions themselves, so that every loop rounds alike.
_FLAGS = (
    *("-x", "c++", "-std=c++17", "-O3"),
    *("-fno-exceptions", "-fno-rtti", "-ffp-contract=off", "-fno-math-errno"),
)
_UNIX_FLAGS = ("-shared", "-fPIC", "-pthread", "-fvisibility=hidden")
# As in pyproject.toml, which installs it with qpack on the other systems.
REINSTALL_ZIG = f"pip install --force-reinstall {quoted('ziglang==0.17.*')}"
INSTALL_ADVICE = (
    "install g++ or clang++, or run `pip install 'qpack-gguf[compiler]'`"
    if SYSTEM is System.LINUX
    else f"run `{REINSTALL_ZIG}`"
)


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

    def steps(self, instructions: InstructionSet) -> list[list[str]]:
        """The commands that make the library of the source, in the folder that has it."""
        flags = [*_FLAGS, *_UNIX_FLAGS, *instructions.flags]
        return [[*self.command, *flags, _SOURCE, "-o", _LIBRARY]]

    def inputs(self) -> dict[str, str]:
        """The files that the steps read besides the source."""
        return {}

    def build(self, source: str, instructions: InstructionSet) -> bytes:
        try:
            with tempfile.TemporaryDirectory() as folder:
                for name, text in {_SOURCE: source, **self.inputs()}.items():
                    Path(folder, name).write_text(text, encoding="utf-8")
                for command in self.steps(instructions):
                    _run(command, folder)
                return Path(folder, _LIBRARY).read_bytes()
        except subprocess.CalledProcessError as failure:
            if failure.returncode == INTERRUPTED_STATUS:
                # Ctrl-C reaches the compiler too, and is no reason to try the next one.
                raise KeyboardInterrupt from None
            cause = _first_error(failure.stderr) or f"exit status {failure.returncode}"
        except OSError as error:
            cause = str(error)
        raise KernelError(
            f"{self.name} cannot compile the CPU's {instructions.name} kernels ({cause}); "
            f"{INSTALL_ADVICE}"
        )


@dataclass(frozen=True)
class Zig(Compiler):
    """The ziglang package's clang. It compiles for any `system` and any instruction set."""

    system: System = SYSTEM

    def steps(self, instructions: InstructionSet) -> list[list[str]]:
        if self.system is System.WINDOWS:
            return self._steps_for_windows(instructions)
        # With a target, zig uses only the instructions that the flags name.
        suffix = "macos.11.0" if self.system is System.MACOS else "linux-gnu"
        target = f"{instructions.machine}-{suffix}"
        flags = [*_FLAGS, *_UNIX_FLAGS, "-nostdinc++", "-s"]
        # zig reads -march as the name of a CPU.
        flags += [re.sub(r"^-march=[^+]*", "-mcpu=generic", flag) for flag in instructions.flags]
        return [[*self.command, "cc", "-target", target, *flags, _SOURCE, "-o", _LIBRARY]]

    def inputs(self) -> dict[str, str]:
        if self.system is not System.WINDOWS:
            return {}
        return {
            f"{library}.def": "\n".join([f"LIBRARY {library}.dll", "EXPORTS", *functions, ""])
            for library, functions in IMPORTS.items()
        }

    def _steps_for_windows(self, instructions: InstructionSet) -> list[list[str]]:
        """`zig cc` would first build a C runtime, for a minute, so its parts are called instead."""
        headers = Path(self.program).parent / "lib" / "include"
        clang = ["clang", f"--target={instructions.machine}-windows-gnu", "-c", *_FLAGS]
        clang += ["-ffreestanding", "-fbuiltin", "-nostdinc", "-isystem", str(headers)]
        clang += ["-Werror=global-constructors", *instructions.flags, _SOURCE, "-o", "kernel.obj"]
        architecture = "arm64" if instructions.machine == "aarch64" else "i386:x86-64"
        import_libraries = [
            ["dlltool", "-m", architecture, "-d", f"{library}.def", "-l", f"{library}.lib"]
            for library in IMPORTS
        ]
        link = ["lld-link", "-dll", "-noentry", "-nodefaultlib", "-brepro", f"-out:{_LIBRARY}"]
        # MinGW has its own name for the stack probe.
        link += ["-alternatename:___chkstk_ms=__chkstk", "kernel.obj"]
        link += [f"{library}.lib" for library in IMPORTS]
        return [[*self.command, *step] for step in (clang, *import_libraries, link)]


def _run(command: list[str], folder: str) -> None:
    subprocess.run(
        command,
        cwd=folder,
        # A compiler that is interrupted leaves its own temporary files behind.
        env=os.environ | {"TMPDIR": folder},
        stdin=subprocess.DEVNULL,
        capture_output=True,
        encoding="utf-8",
        errors="replace",
        check=True,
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
    zig: list[Compiler] = []
    if (package := importlib.util.find_spec("ziglang")) and package.origin:
        program = Path(package.origin).with_name("zig")
        zig = [Zig("ziglang", (str(program),), package.origin)]
    if SYSTEM is System.WINDOWS:
        # MinGW's g++ misaligns vectors on the stack, and Microsoft's compiler has no vector types.
        return zig
    chosen = _words_of_cxx()
    if SYSTEM is System.MACOS and zig:
        # Without Xcode's tools, its c++ only opens a window that offers to install them.
        return [*_programs(chosen), *zig] if chosen else [*zig, *_programs(["c++"])]
    return [*_programs(chosen or ["c++"], ["g++"], ["clang++"]), *zig]


def _programs(*commands: list[str]) -> list[Compiler]:
    """Those that are installed, each once."""
    found: dict[tuple[str, ...], Compiler] = {}
    for name, *options in commands:
        if program := shutil.which(name):
            compiler = Compiler(name, (os.path.abspath(program), *options), program)
            found.setdefault((os.path.realpath(program), *options), compiler)
    return list(found.values())


def _words_of_cxx() -> list[str]:
    command = os.environ.get("CXX", "")
    try:
        return shlex.split(command)
    except ValueError as error:
        warn(f"ignoring $CXX, since {command!r} is not a command: {str(error).lower()}")
        return []
