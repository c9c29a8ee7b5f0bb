"""The Arrays interface for CuPy."""

import cupy
import numpy as np
from cupy.cuda import runtime
from numpy.typing import NDArray

from qpack.loaders.core.arrays import Array, Arrays, numpy_dtype
from .device import Device
from .graphs import Graphs
from .libraries import relaxed_capture


class CupyArrays(Arrays):
    """CuPy arrays. A CUDA graph keeps its own temporaries, or CuPy's pool would reuse them."""

    def __init__(self, device: Device, index: int, graphs: Graphs) -> None:
        self._device = device
        self._index = index
        self._graphs = graphs
        self.description = f"a CuPy array or a torch tensor on cuda:{index}"

    def holds(self, value: object) -> bool:
        return isinstance(value, cupy.ndarray) and value.data.device_id == self._index

    def empty(self, shape: tuple[int, ...], dtype: str) -> Array:
        if runtime.getDevice() == self._index:
            return cupy.ndarray(shape, numpy_dtype(dtype))
        with self._device.active():
            return cupy.ndarray(shape, numpy_dtype(dtype))

    def from_numpy(self, array: NDArray[np.generic], dtype: str) -> Array:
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
        stream = self.stream()
        if not runtime.streamIsCapturing(stream):
            return self.empty(shape, dtype)
        graph = self._graphs.captured_on(stream)
        # Earlier graphs may hold all that the pool had, so that it must allocate.
        with relaxed_capture():
            array = self.empty(shape, dtype)
        graph.kept.append(array)
        return array

    def scratch(self, nbytes: int) -> Array:
        stream = self.stream()
        if not runtime.streamIsCapturing(stream):
            return self.empty((nbytes,), "uint8")
        buffers = self._graphs.captured_on(stream).scratch_by_stream
        if stream not in buffers or buffers[stream].size < nbytes:
            buffers[stream] = self.temporary((nbytes,), "uint8")
        return buffers[stream]
