"""Runs an operator's NumPy form in place of its kernel, on copies of its buffers from the GPU."""

from dataclasses import fields, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from qpack.loaders.operators.base import NumpyProgram, Operator, unfused
from qpack.loaders.operators.number_formats import decoded, encoded
from .runtime.memory import GpuMemory, dtype_of


class _HostCopy:
    """A buffer's `numbers`, in float32 unless they are ids. The buffer may have any strides."""

    def __init__(self, memory: GpuMemory, buffer: NDArray[np.generic]) -> None:
        self._memory = memory
        self._buffer = buffer
        stored = decoded(self._view(self._download()), dtype_of(buffer))
        self._original = stored.astype(np.int64 if stored.dtype.kind == "i" else np.float32)
        self.numbers = self._original.copy()

    def send_back(self) -> None:
        """Only a buffer that has changed is written, since it may share its place with one."""
        if self.numbers.tobytes() != self._original.tobytes():
            span = self._download()
            self._view(span)[...] = encoded(self.numbers, dtype_of(self._buffer))
            self._memory.upload(self._memory.address(self._buffer), span)

    def _download(self) -> NDArray[np.uint8]:
        """The bytes from its first number to its last, with whatever lies between."""
        start, end = np.lib.array_utils.byte_bounds(self._buffer)
        return self._memory.download(self._memory.address(self._buffer), end - start)

    def _view(self, span: NDArray[np.uint8]) -> NDArray[Any]:
        buffer = self._buffer
        return np.ndarray(buffer.shape, buffer.dtype, span, strides=buffer.strides)


def run_in_numpy(memory: GpuMemory, operator: Operator) -> None:
    """It waits for the GPU, so it cannot be captured in a graph."""
    part: Any
    for part in unfused([operator]):
        arguments = {field.name: getattr(part, field.name) for field in fields(part)}
        copies = {
            name: _HostCopy(memory, value)
            for name, value in arguments.items()
            if isinstance(value, np.ndarray) and memory.is_only_on_gpu(value)
        }
        NumpyProgram([replace(part, **{name: copy.numbers for name, copy in copies.items()})]).run()
        for copy in copies.values():
            copy.send_back()
