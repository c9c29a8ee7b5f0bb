"""No kernel is used on a device before it has answered a small problem rightly there."""

import threading
from contextlib import suppress
from functools import cache

from qpack.format_spec.base.digests import canonical_json, digest
from qpack.format_spec.base.errors import DeviceError, FallbackWarning, warn
from qpack.loaders.core.cache_folder import cache_folder, replace_file
from qpack.loaders.gpu.catalog import Kernel
from qpack.loaders.gpu.runtime.device import Device
from .probes import find_fault

_PASSED = "passed"
_ADVICE = "`qpack doctor` checks again; please report this, with its output"


class SelfTests:
    """Outcomes are kept on disk, for the GPU, its driver, the compiler and the kernel's source."""

    def __init__(self, device: Device) -> None:
        self._device, self._lock = device, threading.Lock()
        self._faults: dict[str, str | None] = {}
        self._warned: set[str] = set()

    def fault(self, kernel: Kernel) -> str | None:
        if kernel.name not in self._faults:
            with self._lock:
                if outcome := self.remembered(kernel):
                    self._faults[kernel.name] = None if outcome == _PASSED else outcome
                else:
                    self.check(kernel)
        return self._faults[kernel.name]

    def trusts(self, kernel: Kernel) -> bool:
        """For a caller that has a simpler way. Warns the first time that it must take it."""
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

    def check(self, kernel: Kernel) -> str | None:
        """Whatever was remembered."""
        fault = self._faults[kernel.name] = find_fault(self._device, kernel)
        with suppress(OSError):  # With nowhere to write, each process checks for itself.
            replace_file(cache_folder() / self._file(kernel), (fault or _PASSED).encode())
        return fault

    def has_failed(self, kernel: Kernel) -> bool:
        return self.remembered(kernel) not in (None, _PASSED)

    def remembered(self, kernel: Kernel) -> str | None:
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
