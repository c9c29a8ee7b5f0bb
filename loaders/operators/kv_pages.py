"""The pages of the KV cache, as attention's NumPy forms read and write them.

A GPU's kernels have the same order, so NumPy can take their place. The CPU's have their own.
"""

import numpy as np
from numpy.typing import NDArray

from .base import Floats
from .batch import PAGE_TOKENS, SCALED_FLOAT16, CacheMemory, KvLayer
from .number_formats import decoded, encoded


def read_page(memory: CacheMemory, layer: KvLayer, number: int) -> Floats:
    """A copy of a layer's part of a page, as [head, position, key and value]."""
    data = memory.table_of(layer).pages[number].read(layer.offset, layer.page_bytes)
    shape = (layer.heads, PAGE_TOKENS, -1)
    if layer.dtype != SCALED_FLOAT16:
        return decoded(data, layer.dtype).reshape(shape).astype(np.float32)
    halves, exponents = np.split(data, [-2 * layer.heads * PAGE_TOKENS])
    numbers = halves.view(np.float16).reshape(shape).astype(np.float32)
    return _scaled(numbers, exponents.view(np.int8).reshape(shape), layer)


def write_page(memory: CacheMemory, layer: KvLayer, number: int, page: Floats) -> None:
    block = memory.table_of(layer).pages[number]
    if layer.dtype != SCALED_FLOAT16:
        block.write(encoded(page, layer.dtype), layer.offset)
        return
    keys, values = np.split(page, [layer.value_start], -1)
    exponents = np.stack([scale_exponents(keys), scale_exponents(values)], -1)
    halves = _scaled(page, -exponents, layer).astype(np.float16)
    block.write(halves, layer.offset)
    block.write(exponents, layer.offset + halves.nbytes)


def scale_exponents(heads: Floats) -> NDArray[np.int8]:
    """0 where float16 holds a head well. Else its largest number goes to the top of that range."""
    largest = np.abs(heads).max(-1, initial=0)
    _, exponents = np.frexp(largest)
    fits = (largest >= 2**-4) & (largest < 2**15)
    return np.where(fits, 0, np.maximum(exponents - 15, -126)).astype(np.int8)


def _scaled(page: Floats, exponents: NDArray[np.int8], layer: KvLayer) -> Floats:
    sizes = [layer.value_start, layer.stored_size - layer.value_start]
    scaled: Floats = np.ldexp(page, exponents.repeat(sizes, -1))
    return scaled
