"""The CPU's compiled libraries. Each is compiled at its first use, and then passes a self-test."""

import ctypes
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from functools import cache

from qpack.format_spec.layouts.shipped import LAYOUTS
from . import catalog, self_tests
from .compiler import INSTALL_ADVICE, Compiler, KernelError, find_compilers
from .driver import Driver, Function, address_of, function_in
from .instruction_sets import InstructionSet, supported_instruction_sets
from .threads import thread_count


class CpuEngine:
    """The libraries of one instruction set. Its methods raise KernelError if one cannot be used."""

    def __init__(self, compilers: Iterable[Compiler], instructions: InstructionSet) -> None:
        """Takes the first of the compilers that works."""
        self.instructions = instructions
        self._libraries: dict[str, ctypes.CDLL] = {}
        self._kernels: dict[tuple[str, str], int] = {}
        self._attentions: dict[tuple[int, str], Function] = {}
        failure = KernelError(f"there is no C++ compiler; {INSTALL_ADVICE}")
        for self.compiler in compilers:
            try:
                self.driver = Driver(self._library(catalog.driver_source()))
                break
            except KernelError as error:
                failure = error
        else:
            raise failure
        self._require("the MoE router", self_tests.router_is_right(self.driver))

    def prepare(self, formats: Iterable[str], activations: str) -> None:
        """Compile the matmul kernels of these formats side by side, and test them."""
        formats = sorted(set(formats))
        sources = [catalog.matmul_source(format, activations) for format in formats]
        with ThreadPoolExecutor(thread_count()) as pool:
            list(pool.map(self._library, sources))
        for format in formats:
            self.kernel(format, activations)

    def kernel(self, format: str, activations: str) -> int:
        """The address of the `Kernel` for a layout or a dtype."""
        key = (format, activations if format in LAYOUTS else "exact")
        if key not in self._kernels:
            address = address_of(self._library(catalog.matmul_source(*key)), "kernel")
            self._require(format, self_tests.matmul_is_right(self.driver, address, *key))
            self._kernels[key] = address
        return self._kernels[key]

    def attention(self, head_size: int, cache_dtype: str) -> Function:
        if (key := (head_size, cache_dtype)) not in self._attentions:
            attend = function_in(self._library(catalog.attention_source(*key)), "attend")
            self._require("attention", self_tests.attention_is_right(self.driver, attend, *key))
            self._attentions[key] = attend
        return self._attentions[key]

    def _library(self, source: str) -> ctypes.CDLL:
        if source not in self._libraries:
            try:
                self._libraries[source] = self.compiler.load(source, self.instructions)
            except KernelError as error:
                raise KernelError(f"{error}; {INSTALL_ADVICE}") from None
            except OSError as error:
                advice = "set $XDG_CACHE_HOME to a folder that programs may run from"
                raise KernelError(
                    f"the CPU's kernels cannot be built ({error}); {advice}"
                ) from None
        return self._libraries[source]

    def _require(self, what: str, is_right: bool) -> None:
        if not is_right:
            raise KernelError(
                f"the {self.instructions.name} kernel for {what}, compiled by "
                f"{self.compiler.name}, failed its self-test; name another compiler in $CXX, and "
                "please report this with what `qpack doctor` says"
            )


_engine_of = cache(CpuEngine)


def find_engine() -> CpuEngine:
    """The engine for this CPU's fastest instruction set."""
    return _engine_of(tuple(find_compilers()), supported_instruction_sets()[0])
