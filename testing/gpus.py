"""One face for kernel tests: on a GPU, on the stand-in runtime, or in the bare PTX interpreter."""

import functools
import sys

import numpy as np

import qpack
from qpack.format_spec.base.errors import DeviceError
from qpack.loaders.gpu import discovery
from qpack.loaders.gpu.self_tests import results as self_test_results
from testing import standin
from .interpreted_device import InterpretedDevice


@functools.cache
def cuda_device():
    """What CuPy finds, which may be the stand-in."""
    try:
        return discovery.open_gpu(None)
    except DeviceError:
        return None


def real_gpu():
    return None if standin.is_installed() else cuda_device()


@functools.cache
def default_device():
    return cuda_device() or InterpretedDevice()


class Gpu:
    """Makes `device` the one that "cuda" means, and notes the name of each kernel launched.

    Self-tests, which depend on the tests that ran before, are noted apart, in `checked`.
    Any other launch fails the test unless its kernel has passed, or `launches_unchecked` is set.
    """

    def __init__(self, device, monkeypatch):
        self.device = device
        self.launched = []
        self.checked = []
        self.is_cuda = not isinstance(device, InterpretedDevice)
        self.xp = sys.modules["cupy"] if self.is_cuda else np
        self.torch_device = device.label
        self.launches_unchecked = False
        self._is_self_testing = False
        self._find_fault = self_test_results.find_fault
        monkeypatch.setattr(device, "launch", self._launch)
        monkeypatch.setattr(self_test_results, "find_fault", self._self_test)
        monkeypatch.setattr(discovery, "open_gpu", lambda index: device)

    def load(self, path, **options):
        model = qpack.load(path, "cuda", **options)
        self.launched.clear()
        return model

    def put(self, array):
        return self.xp.array(array)

    def get(self, array):
        return array.get() if self.is_cuda else array

    def _launch(self, stream, kernel, *rest):
        if not self._is_self_testing:
            faults = self_test_results.self_tests(self.device)._faults
            assert self.launches_unchecked or faults.get(kernel.name, "unchecked") is None
            self.launched.append(kernel.name)
        type(self.device).launch(self.device, stream, kernel, *rest)

    def _self_test(self, device, kernel):
        if device is not self.device:
            return self._find_fault(device, kernel)
        self.checked.append(kernel.name)
        self._is_self_testing = True
        try:
            if self.is_cuda:
                return self._find_fault(device, kernel)
            with device.uncounted():
                return self._find_fault(device, kernel)
        finally:
            self._is_self_testing = False
