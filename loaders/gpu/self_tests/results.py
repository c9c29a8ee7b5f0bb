"""Runs and caches self-tests. No kernel is used on a GPU until it has passed one there."""

import threading
from contextlib import suppress
from functools import cache

from qpack.format_spec.base.digests import canonical_json, digest
from qpack.format_spec.base.errors import DeviceError, FallbackWarning, warn
from qpack.loaders.core.cache_folder import cache_folder, replace_file
from qpack.loaders.gpu.catalog import Kernel
from qpack.loaders.gpu.runtime.device import Device, NoKernelError
from .kernels import find_fault

_PASSED = "passed"
_ADVICE = "`qpack doctor` checks again; please report this, with its output"


class SelfTests:
    """One GPU's self-test results, cached on disk by GPU, driver, compiler and kernel source."""

    def __init__(self, device: Device) -> None:
        self._device = device
        self._lock = threading.Lock()
        self._faults: dict[str, str | None] = {}
        self._warned: set[str] = set()

    def fault(self, kernel: Kernel) -> str | None:
        if kernel.name not in self._faults:
            with self._lock:
                if outcome := self.cached_result(kernel):
                    self._faults[kernel.name] = None if outcome == _PASSED else outcome
                else:
                    self.run(kernel)
        return self._faults[kernel.name]

    def trusts(self, kernel: Kernel) -> bool:
        """Whether the kernel passes, for a caller that has a fallback. Warns once if it fails."""
        if (fault := self.fault(kernel)) and kernel.name not in self._warned:
            warn(
                f"using a slower kernel on {self._device.name}: {fault}. {_ADVICE}", FallbackWarning
            )
            self._warned.add(kernel.name)
        return fault is None

    def require(self, kernel: Kernel) -> None:
        if fault := self.fault(kernel):
            raise DeviceError(
                f"nothing is left to fall back on, on {self._device.name}: {fault}. {_ADVICE}"
            )

    def require_for_operator(self, kernel: Kernel) -> None:
        """For a kernel whose place only its operator's NumPy form can take."""
        if fault := self.fault(kernel):
            raise NoKernelError(f"{fault}. {_ADVICE}")

    def run(self, kernel: Kernel) -> str | None:
        """Run the self-test, ignoring any cached result. Returns the failure, or None."""
        fault = self._faults[kernel.name] = find_fault(self._device, kernel)
        with suppress(OSError):  # If the cache is unwritable, each process tests again.
            replace_file(cache_folder() / self._file(kernel), (fault or _PASSED).encode())
        return fault

    def has_failed(self, kernel: Kernel) -> bool:
        return self.cached_result(kernel) not in (None, _PASSED)

    def cached_result(self, kernel: Kernel) -> str | None:
        with suppress(OSError):
            return (cache_folder() / self._file(kernel)).read_text("utf-8", "replace") or None
        return None

    def _file(self, kernel: Kernel) -> str:
        device = self._device
        facts = [device.name, device.arch, device.versions, kernel.name, kernel.source]
        return f"self-tests/{digest(canonical_json(facts))}"


@cache
def self_tests(device: Device) -> SelfTests:
    return SelfTests(device)
