"""Compiled libraries on disk, so that a machine compiles and tests each of them once."""

import ctypes
import os
import shutil
import tempfile
import time
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from qpack.format_spec.base.digests import canonical_json, digest
from qpack.format_spec.base.limits import MIB
from qpack.loaders.core.cache_folder import cache_folder, replace_file
from qpack.system.native import c_library_version
from qpack.system.processor import cpu_name
from .compiler import LIBRARY_SUFFIX, Compiler, KernelError
from .machine.instruction_sets import InstructionSet

# A failure may have had a passing cause.
_SECONDS_TO_REMEMBER_A_FAILURE = 24 * 3600
# With less room than this for its temporary files, a compiler that fails may be sound.
_COMPILER_DISK_BYTES = 64 * MIB


@dataclass(frozen=True)
class Toolchain:
    """A compiler, and the instruction set that it compiles for."""

    compiler: Compiler
    instructions: InstructionSet

    @cached_property
    def identity(self) -> list[object]:
        """It has the CPU's features, since other machines may share the disk."""
        programs = [_version(self.compiler.program), _version(shutil.which("as"))]
        commands = ascii(self.compiler.steps(self.instructions))
        system = [self.instructions.machine, self.instructions.features, c_library_version()]
        return [programs, commands, system]


def _version(program: str | None) -> tuple[int, int] | None:
    with suppress(OSError):
        status = os.stat(program or "")
        return status.st_size, status.st_mtime_ns
    return None


class CachedLibrary:
    """The place in the cache for what one toolchain makes of one source."""

    def __init__(self, source: str, toolchain: Toolchain) -> None:
        self._source = source
        self.toolchain = toolchain
        key = digest(canonical_json([source, toolchain.identity]))
        self._path = cache_folder() / "cpu-kernels" / f"{key}{LIBRARY_SUFFIX}"
        # Loading a damaged library would crash the process. macOS's are signed, so their checksum
        # cannot be appended to them.
        self._checksum_path = self._path.with_suffix(".checksum")
        self._failure_path = self._path.with_suffix(".failed")

    def load(self) -> ctypes.CDLL | None:
        """None if the cache does not have it whole."""
        with suppress(OSError):
            content = self._path.read_bytes()
            if _checksum(content) == self._checksum_path.read_bytes():
                return self._open(content)
        return None

    def compile(self) -> ctypes.CDLL:
        content = self.toolchain.compiler.build(self._source, self.toolchain.instructions)
        try:
            with suppress(OSError):
                replace_file(self._path, content)
                replace_file(self._checksum_path, _checksum(content))
                return self._open(content)
            return _open_copy(content)
        except OSError as error:
            advice = "set $XDG_CACHE_HOME to a folder that programs may run from"
            raise KernelError(f"the CPU's kernels cannot be loaded ({error}); {advice}") from None

    def has_passed(self, test: str) -> bool:
        return os.path.exists(self._pass_path(test))

    def remember_test(self, test: str, has_passed: bool) -> None:
        with suppress(OSError):
            if has_passed:
                self._pass_path(test).touch()
            else:
                self._pass_path(test).unlink()

    def _pass_path(self, test: str) -> Path:
        """Another model of CPU that shares the library runs the self-test for itself."""
        key = digest(canonical_json([self._path.stem, test, cpu_name()]))
        return self._path.with_name(f"{key}.passed")

    def recent_failure(self) -> KernelError | None:
        with suppress(OSError):
            age = time.time() - self._failure_path.stat().st_mtime
            if abs(age) < _SECONDS_TO_REMEMBER_A_FAILURE:
                return KernelError(self._failure_path.read_text("utf-8", errors="replace"))
        return None

    def remember_failure(self, failure: KernelError) -> None:
        """Spare later runs the wait for this toolchain, where another one works."""
        with suppress(OSError):
            has_room = shutil.disk_usage(tempfile.gettempdir()).free >= _COMPILER_DISK_BYTES
            if has_room and not self.recent_failure():
                replace_file(self._failure_path, str(failure).encode())

    def _open(self, content: bytes) -> ctypes.CDLL:
        with suppress(OSError):
            return ctypes.CDLL(str(self._path))
        return _open_copy(content)


def _open_copy(content: bytes) -> ctypes.CDLL:
    """For a cache that is read-only, or on a disk that programs may not run from."""
    # Windows does not delete a library that is loaded.
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        path = Path(folder, f"kernel{LIBRARY_SUFFIX}")
        path.write_bytes(content)
        return ctypes.CDLL(str(path))


def _checksum(library: bytes) -> bytes:
    return digest(library).encode()
