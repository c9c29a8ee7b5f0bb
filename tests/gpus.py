"""One face for kernel tests, whether they run on a real GPU or in the PTX interpreter."""

import functools
import sys

import numpy as np

import qpack
from qpack.format_spec.errors import DeviceError
from qpack.loaders import devices

from .interpreted_device import InterpretedDevice


@functools.cache
def real_gpu():
    try:
        return devices.open_gpu(None)
    except DeviceError:
        return None


@functools.cache
def default_device():
    return real_gpu() or InterpretedDevice()


class Gpu:
    """Makes `device` the one that "cuda" means, and notes the name of each kernel launched."""

    def __init__(self, device, monkeypatch):
        self.device, self.launched = device, []
        self.is_real = not isinstance(device, InterpretedDevice)
        self.xp = sys.modules["cupy"] if self.is_real else np
        self.torch_device = device.label
        launch = type(device).launch

        def noting_launch(stream, kernel, *rest):
            self.launched.append(kernel.name)
            launch(device, stream, kernel, *rest)

        monkeypatch.setattr(device, "launch", noting_launch)
        monkeypatch.setattr(devices, "open_gpu", lambda index: device)

    def load(self, path, **options):
        model = qpack.load(path, "cuda", **options)
        self.launched.clear()
        return model

    def put(self, array):
        return self.xp.array(array)

    def get(self, array):
        return array.get() if self.is_real else array
