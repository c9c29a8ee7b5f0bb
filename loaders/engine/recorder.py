"""Collects a step's operators, and gives them their buffers."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from qpack.format_spec.base.sizes import round_up
from qpack.loaders.core.weight import FusedWeight
from qpack.loaders.lora.products import with_adapter
from qpack.loaders.operators.activations import Gate
from qpack.loaders.operators.base import CACHE_LINE, Floats, Ids, Operator
from qpack.loaders.operators.batch import Batch, CacheMemory
from qpack.loaders.operators.elementwise import Norm, Normalize, Pointwise
from qpack.loaders.operators.matmul import Linear, Matmul, Rows
from qpack.loaders.operators.memory import buffer_dtype


class Recorder:
    """Buffers come from `scratch`, as from a stack. With none, a dry run finds `peak_bytes`.

    `dtype` is that of the activations.
    """

    def __init__(self, scratch: NDArray[np.uint8] | None, dtype: str) -> None:
        self._dtype = buffer_dtype(dtype)
        self.operators: list[Operator] = []
        self.peak_bytes = 0
        self._scratch = scratch
        self._used_bytes = 0

    def add(self, operator: Operator) -> None:
        with self.temporaries():
            self.operators += with_adapter(operator, self.buffer)

    def buffer(self, *shape: int, dtype: DTypeLike | None = None) -> NDArray[Any]:
        """A contiguous buffer, which lasts until the end of the innermost `temporaries`."""
        dtype = self._dtype if dtype is None else dtype
        start = self._used_bytes
        self._used_bytes += round_up(math.prod(shape) * np.dtype(dtype).itemsize, CACHE_LINE)
        self.peak_bytes = max(self.peak_bytes, self._used_bytes)
        if self._scratch is None:
            return np.ndarray(shape, dtype, bytes(8), strides=[0] * len(shape))
        return np.ndarray(shape, dtype, self._scratch, start)

    @contextmanager
    def temporaries(self) -> Iterator[None]:
        used_bytes = self._used_bytes
        yield
        self._used_bytes = used_bytes

    def copy(self, x: Floats) -> Floats:
        """A contiguous copy."""
        out = self.buffer(*x.shape)
        self.add(Pointwise(x, out))
        return out

    def normalize(self, x: Floats, norm: Norm) -> Floats:
        out = self.buffer(*x.shape)
        self.add(Normalize(x, norm, out))
        return out

    def embed(self, table: FusedWeight, ids: Ids) -> Floats:
        """These rows of the table, in a new buffer."""
        out = self.buffer(len(ids), table.shape[-1])
        self.add(Rows(table, ids, out))
        return out

    def project(
        self, linear: Linear, x: Floats, norm: Norm | None = None, gate: Gate | None = None
    ) -> Floats:
        """gate(linear(norm(x))), in a new buffer."""
        if norm is not None and norm.bias is not None:
            return self.project(linear, self.normalize(x, norm), None, gate)
        out = self.buffer(len(x), linear.output_size(gate))
        self.add(Matmul(linear, x, out, norm, gate))
        return out


# Writes a row of numbers for each position.
PositionFunction = Callable[[Ids, Floats], None]


class Tokens:
    """The tokens that a layer takes: their batch, and the tables that depend on their positions."""

    def __init__(self, count: int) -> None:
        self.batch = Batch(count)
        # Where the recurrent layers must save their inputs, in a step that has drafts.
        self.saved_inputs: Floats | None = None
        self._tables: dict[PositionFunction, Floats] = {}

    def table(self, function: PositionFunction, size: int) -> Floats:
        """A buffer that `function` fills before each step. Layers that ask alike share it."""
        if function not in self._tables:
            self._tables[function] = np.zeros((self.batch.size, size), np.float32)
        return self._tables[function]

    @property
    def arrays(self) -> list[NDArray[np.generic]]:
        """Those that `fill` writes."""
        return [self.batch.records, *self._tables.values()]

    def fill(self, sequences: Sequence[tuple[CacheMemory, range]]) -> None:
        """Take these positions of these sequences."""
        self.batch.fill(sequences)
        for function, table in self._tables.items():
            function(self.batch.positions, table)
