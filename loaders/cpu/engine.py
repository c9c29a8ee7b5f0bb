"""The CPU's compiled libraries. Each is compiled at its first use, and then passes a self-test."""

import ctypes
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cache, cached_property
from typing import NamedTuple

from qpack.format_spec.base.errors import FallbackWarning, notify, warn
from qpack.format_spec.base.limits import MIB
from qpack.format_spec.base.workers import on_threads
from . import catalog
from .compiler import INSTALL_ADVICE, Compiler, KernelError, find_compilers
from .driver import Driver, address_of
from .free_memory import available_memory
from .library_cache import CachedLibrary, Toolchain
from .machine.instruction_sets import InstructionSet, supported_instruction_sets
from .threads import usable_cpus

# About the most that a compiler takes for one library.
_COMPILER_BYTES = 512 * MIB


class SelfTest(NamedTuple):
    """`subject` names the kernel in an error."""

    subject: str
    passes: Callable[[ctypes.CDLL], bool]


class _Search:
    """Goes through the toolchains, best first, until one gives a working library of a source."""

    def __init__(self, source: str, toolchains: Iterable[Toolchain]) -> None:
        self._untried = (CachedLibrary(source, toolchain) for toolchain in toolchains)
        self.candidate = next(self._untried)
        self.library: ctypes.CDLL | None = None
        self.failures: list[tuple[CachedLibrary, KernelError]] = []

    def look_in_cache(self) -> None:
        while failure := self.candidate.recent_failure():
            self.reject(failure)
        self.library = self.candidate.load()

    def compile(self) -> None:
        while self.library is None:
            try:
                self.library = self.candidate.compile()
            except KernelError as failure:
                self.reject(failure)
                self.look_in_cache()

    def passes(self, test: SelfTest, trusts_cache: bool) -> bool:
        assert self.library is not None
        if trusts_cache and self.candidate.has_passed(test.subject):
            return True
        has_passed = test.passes(self.library)
        self.candidate.remember_test(test.subject, has_passed)
        return has_passed

    def reject(self, failure: KernelError) -> None:
        """Move on to the next toolchain. If there is none, raise the first one's failure."""
        self.failures.append((self.candidate, failure))
        self.library = None
        if (candidate := next(self._untried, None)) is None:
            raise self.failures[0][1] from None
        self.candidate = candidate


class CpuEngine:
    """Each library comes from the first instruction set for which any of the compilers works.

    Libraries share only plain structs and function pointers, so they need not come from the same.
    The methods raise KernelError if none works.
    """

    def __init__(self, compilers: Sequence[Compiler], *instruction_sets: InstructionSet) -> None:
        if not compilers:
            raise KernelError(f"there is no C++ compiler; {INSTALL_ADVICE}")
        self._toolchains = [
            Toolchain(compiler, instructions)
            for instructions in instruction_sets
            for compiler in compilers
        ]
        self._last_resort = self._toolchains[0]
        self._libraries: dict[str, ctypes.CDLL] = {}
        self._kernels: dict[tuple[str, str], int] = {}
        self._has_compiled = False

    @property
    def instructions(self) -> InstructionSet:
        """The slowest that any library uses."""
        return self._last_resort.instructions

    @property
    def compiler(self) -> Compiler:
        return self._last_resort.compiler

    @cached_property
    def driver(self) -> Driver:
        """The matmuls' self-tests cover it."""
        return Driver(*self.libraries([catalog.driver_source()]))

    def prepare(self, formats: Iterable[str], activations: str) -> None:
        """Compile all that a load of these formats needs side by side, and test it."""
        tests = [self._matmul_test(format, activations) for format in sorted(set(formats))]
        by_source = dict(tests)
        self.libraries([catalog.driver_source(), *by_source, catalog.loading_source()], by_source)

    def kernel(self, format: str, activations: str) -> int:
        """The address of the `Kernel` for a layout or a dtype."""
        if (format, activations) not in self._kernels:
            source, test = self._matmul_test(format, activations)
            (library,) = self.libraries([source], {source: test})
            self._kernels[format, activations] = address_of(library, "kernel")
        return self._kernels[format, activations]

    def libraries(
        self, sources: Sequence[str], tests: Mapping[str, SelfTest] | None = None
    ) -> list[ctypes.CDLL]:
        """A library for each C++ source: from the cache, or else compiled, side by side.

        `tests` maps sources to their self-tests, which run in the order of `sources`. A library
        that fails is compiled again by the next toolchain, and one that passes is not tested again.
        """
        searches = {
            source: _Search(source, self._toolchains)
            for source in sources
            if source not in self._libraries
        }
        self._find(list(searches.values()))
        for source, search in searches.items():
            test = tests.get(source) if tests else None
            # A self-test also covers the libraries that it calls, and any of those may be new.
            while test and not search.passes(test, trusts_cache=not self._has_compiled):
                search.reject(_wrong_result(test.subject, search.candidate.toolchain))
                self._find([search])
            self._accept(source, search)
        return [self._libraries[source] for source in sources]

    def _find(self, searches: Sequence[_Search]) -> None:
        for search in searches:
            search.look_in_cache()
        jobs = [search.compile for search in searches if search.library is None]
        if not jobs:
            return
        if not self._has_compiled:
            self._has_compiled = True
            notify("compiling kernels for this CPU; later runs will reuse them")
        compilers_at_once = max(min(usable_cpus(), available_memory() // _COMPILER_BYTES), 1)
        for _ in on_threads(jobs, compilers_at_once):
            pass

    def _accept(self, source: str, search: _Search) -> None:
        assert search.library is not None
        self._libraries[source] = search.library
        if not search.failures:
            return
        toolchain = search.candidate.toolchain
        best, cause = search.failures[0]
        is_slower = toolchain.instructions != best.toolchain.instructions
        is_news = best.recent_failure() is None
        for candidate, failure in search.failures:
            candidate.remember_failure(failure)
        if self._toolchains.index(toolchain) <= self._toolchains.index(self._last_resort):
            return
        self._last_resort = toolchain
        if is_slower:
            warn(f"using slower {self.instructions.name} kernels, since {cause}", FallbackWarning)
        elif is_news:
            warn(f"using {self.compiler.name}, since {cause.cause}")

    def _matmul_test(self, format: str, activations: str) -> tuple[str, SelfTest]:
        activations = activations if catalog.can_round_activations(format) else "exact"

        def passes(library: ctypes.CDLL) -> bool:
            # Most runs find each self-test passed already, and need not import them.
            from . import self_tests

            kernel = address_of(library, "kernel")
            return self_tests.matmul_is_right(self.driver, kernel, format, activations)

        return catalog.matmul_source(format, activations), SelfTest(format, passes)


def _wrong_result(subject: str, toolchain: Toolchain) -> KernelError:
    return KernelError(
        f"the {toolchain.instructions.name} kernel for {subject}, compiled by "
        f"{toolchain.compiler.name}, failed its self-test; name another compiler in $CXX, and "
        "please report this with what `qpack doctor` says"
    )


_engine_of = cache(CpuEngine)


def find_engine() -> CpuEngine:
    """The engine for this machine's compilers and this CPU's instruction sets."""
    return _engine_of(tuple(find_compilers()), *supported_instruction_sets())
