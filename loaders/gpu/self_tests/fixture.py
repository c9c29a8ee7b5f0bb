"""What a self-test runs on: device memory, random inputs and tolerances."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from qpack.format_spec.artifact.transforms import tiling_of
from qpack.format_spec.base.sizes import round_up
from qpack.format_spec.layouts.ggml_types import WEIGHT_DTYPES, decode, type_by_name
from qpack.format_spec.layouts.shipped import RAW, Layout
from qpack.loaders.core.dtypes import ITEM_BYTES
from qpack.loaders.gpu.launch.matrix import Matrix
from qpack.loaders.gpu.runtime.device import Array2D, Device, Stream
from qpack.loaders.operators.number_formats import decoded, encoded
from qpack.loaders.quant.samples import random_blocks

Values: TypeAlias = NDArray[np.floating]

# The documented relative errors of a matmul: exact, or with weights or results rounded to 16 bits.
_TOLERANCES = {"float32": 1e-4, "float16": 1e-3, "bfloat16": 4e-3}
# In every packed layout, this gives at least one full tile and one that is padded.
ROWS = 33
_MEMORY_BYTES = 2 << 20
_ALIGNMENT = 256


class Fixture:
    """A self-test's own stream and memory, so that it can run during a CUDA graph capture."""

    def __init__(self, stream: Stream, memory: range) -> None:
        self.stream = stream
        self._memory = memory
        self.random = np.random.default_rng(0)

    @staticmethod
    @contextmanager
    def on(device: Device) -> Iterator["Fixture"]:
        with device.beside_captures(), ExitStack() as cleanup:
            memory = device.allocate(_MEMORY_BYTES, "a self-test")
            cleanup.callback(memory.release)
            stream = Stream(device, cleanup.enter_context(device.new_stream()))
            # An earlier self-test may have left the correct result in this memory.
            device.zero(stream.handle, memory.address, _MEMORY_BYTES)
            yield Fixture(stream, range(memory.address, memory.address + _MEMORY_BYTES))

    def empty(self, rows: int, cols: int, dtype: str) -> Array2D:
        table = Array2D.dense(self._memory.start, dtype, rows, cols)
        assert table.end <= self._memory.stop
        self._memory = range(round_up(table.end, _ALIGNMENT), self._memory.stop)
        return table

    def put(self, array: NDArray[np.generic], dtype: str) -> Array2D:
        table = self.empty(array.size // array.shape[-1], array.shape[-1], dtype)
        data = encoded(array, dtype).reshape(-1).view(np.uint8)
        self.stream.device.upload(self.stream.handle, table.address, data)
        return table

    def get(self, table: Array2D) -> NDArray[Any]:
        nbytes = table.rows * table.cols * ITEM_BYTES[table.dtype]
        data = self.stream.device.download(self.stream.handle, table.address, nbytes)
        return decoded(data, table.dtype).reshape(table.rows, -1)

    def numbers(self, rows: int, cols: int, dtype: str) -> tuple[NDArray[np.float64], Array2D]:
        """Random numbers that `dtype` holds exactly, and their copy on the GPU."""
        values = rounded(self.random.standard_normal((rows, cols)), dtype)
        return values.astype(np.float64), self.put(values, dtype)

    def matrix(self, layout: Layout, cols: int, experts: int = 1) -> tuple[Values, Matrix]:
        """Random weights: the values of all experts, and the first expert's Matrix on the GPU.

        They are packed on the host, so that the test depends on no other kernel.
        """
        kind = type_by_name(layout.contract.type)
        rows = experts * ROWS
        if layout.is_plain:
            values = rounded(self.random.normal(0, 0.02, (rows, cols)), WEIGHT_DTYPES[kind.name])
            data = encoded(values, WEIGHT_DTYPES[kind.name]).view(np.uint8)
        else:
            data = random_blocks(kind, rows, cols, self.random)
            values = decode(kind, data).reshape(rows, cols)
        if layout.variant != RAW:
            tiling = tiling_of(layout, ROWS, cols, experts)
            data = tiling.apply(data, range(tiling.tile_rows))
        return values, Matrix.at(self.put(data, "uint8").address, layout, ROWS, cols, 0, experts)


def rounded(array: Values, dtype: str) -> Values:
    return decoded(encoded(array, dtype), dtype)


def rms_normalized(x: Values, epsilon: float) -> Values:
    normalized: Values = x / np.sqrt(np.mean(x**2, axis=1, keepdims=True) + epsilon)
    return normalized


def swiglu(gate: Values, up: Values) -> Values:
    gated: Values = gate / (1 + np.exp(-gate)) * up
    return gated


def is_close(found: Values, expected: Values, dtype: str = "float32") -> bool:
    with np.errstate(all="ignore"):
        return bool(
            np.linalg.norm(found - expected) <= _TOLERANCES[dtype] * np.linalg.norm(expected)
        )
