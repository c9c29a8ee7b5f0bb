"""The self-test of decode attention."""

from collections.abc import Iterator

import numpy as np

from qpack.loaders.gpu.catalog import AttentionKernel, Kernel, attention_kernel
from qpack.loaders.gpu.launch.attention import DecodeAttention, KeysOrValues
from .test_data import TestData, is_close

# The window wraps around the ring, and each of two splits takes more than one tile.
_SLOTS, _WINDOW, _POSITION, _SPLITS = 144, 135, 170, 2


def partial(data: TestData, kernel: AttentionKernel) -> Iterator[bool]:
    heads, dtype, scale, cap = kernel.queries, kernel.dtype, kernel.key_size**-0.5, 2.0
    queries, given = data.numbers(heads, kernel.key_size, dtype)
    sizes = (kernel.key_size, kernel.value_size)
    (keys, held_keys), (values, held_values) = (data.numbers(_SLOTS, n, dtype) for n in sizes)
    sinks, held_sinks = data.numbers(1, heads, "float32")
    cached = (KeysOrValues(held_keys, 1, 0), KeysOrValues(held_values, 1, 0))
    position, out = data.put(np.array([_POSITION]), "int64"), data.empty(heads, sizes[1], "float32")
    task = DecodeAttention(given, *cached, position, scale, _WINDOW, cap, held_sinks)
    task.launch(data.stream, data.empty(heads * _SPLITS, sizes[1] + 2, "float32"), out)
    live = np.arange(_POSITION + 1)[-_WINDOW:] % _SLOTS
    weights = np.exp(cap * np.tanh(queries @ keys[live].T * scale / cap))
    totals = weights.sum(1, keepdims=True) + np.exp(sinks.T)
    yield is_close(data.get(out), weights @ values[live] / totals)


def merge(data: TestData, kernel: Kernel) -> Iterator[bool]:
    """The merge has nothing to work on without a partial kernel, so this runs the smallest."""
    return partial(data, attention_kernel("float16", 8, 8, 1))
