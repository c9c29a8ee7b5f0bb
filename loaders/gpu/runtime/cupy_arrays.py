"""The Arrays interface for CuPy."""

from typing import Any

import cupy
import numpy as np
from cupy.cuda import runtime
from numpy.typing import NDArray

from qpack.loaders.core.arrays import Array, Arrays, numpy_dtype
from .device import Device


class CupyArrays(Arrays):
    """CuPy arrays. Temporaries of a CUDA graph are kept alive, or CuPy's pool would reuse them."""

    def __init__(self, device: Device, index: int) -> None:
        self._device, self._index = device, index
        self.description = f"a CuPy array or a torch tensor on cuda:{index}"
        self._captured: list[Array] = []
        self._captured_scratch: dict[int, Array] = {}

    def holds(self, value: object) -> bool:
        return isinstance(value, cupy.ndarray) and value.data.device_id == self._index

    def empty(self, shape: tuple[int, ...], dtype: str) -> Array:
        if runtime.getDevice() == self._index:
            return cupy.ndarray(shape, numpy_dtype(dtype))
        with self._device.active():
            return cupy.ndarray(shape, numpy_dtype(dtype))

    def from_numpy(self, array: NDArray[Any], dtype: str) -> Array:
        """Copy to the GPU. `cupy.asarray` would leave an event that outlives the device switch."""
        data = np.ascontiguousarray(array, numpy_dtype(dtype)).reshape(-1).view(np.uint8)
        result = self.empty(array.shape, dtype)
        with self._device.active():
            self._device.upload(self.stream(), result.data.ptr, data)
            self._device.wait(self.stream())
        return result

    def to_float32(self, array: Array) -> NDArray[np.float32]:
        return np.asarray(array.get(), np.float32)

    def assign(self, target: Array, source: Array) -> None:
        with self._device.active():
            target[...] = source

    def address(self, array: Array) -> int:
        return int(array.data.ptr) if array.flags.c_contiguous else 0

    def stream(self) -> int:
        return int(cupy.cuda.get_current_stream(self._index).ptr)

    def temporary(self, shape: tuple[int, ...], dtype: str) -> Array:
        array = self.empty(shape, dtype)
        if runtime.streamIsCapturing(self.stream()):
            self._captured.append(array)
        return array

    def scratch(self, nbytes: int) -> Array:
        stream = self.stream()
        if not runtime.streamIsCapturing(stream):
            return self.empty((nbytes,), "uint8")
        if stream not in self._captured_scratch or self._captured_scratch[stream].size < nbytes:
            self._captured_scratch[stream] = self.temporary((nbytes,), "uint8")
        return self._captured_scratch[stream]
