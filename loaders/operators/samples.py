"""Small problems for the operators, on which a kernel must agree with the NumPy form.

Their sizes end in the middle of a vector, and their batches have two sequences.
"""

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from qpack.loaders.core.backend import RoutingRule
from .attention import Attend, RopeStore, Rotation
from .base import Floats, Ids, NumpyProgram, Operator, aligned_zeros
from .batch import PAGE_TOKENS, Batch, CacheMemory, KvLayer
from .elementwise import Dot, KeepRows, Norm, Normalize, Pointwise
from .moe import Route, SumExperts
from .recurrent import Conv, DeltaRule

_TOLERANCES = {"float32": 2e-5, "float16": 3e-3}
_WIDTH = 43


class Sample(NamedTuple):
    """Operators, and a buffer that then holds a result of theirs."""

    operators: list[Operator]
    result: Floats | Ids


def agree(
    samples: Callable[[], Iterator[Sample]],
    run: Callable[[list[Operator]], None],
    dtype: str = "float32",
) -> bool:
    """Whether `run` gives what NumPy does. `dtype` is that of any KV cache."""
    for sample, reference in zip(samples(), samples(), strict=True):
        run(sample.operators)
        NumpyProgram(reference.operators).run()
        error = np.abs(sample.result - reference.result).max()
        if not error <= _TOLERANCES[dtype] * np.abs(reference.result).max():
            return False
    return True


class _Numbers:
    """Gives the same numbers each time. numpy.random would take longer to import than the tests."""

    def __init__(self) -> None:
        self._used = 0

    def __call__(self, *shape: int) -> Floats:
        indices = self._used + np.arange(np.prod(shape), dtype=np.float64)
        self._used += len(indices)
        return (1.5 * np.sin(indices**2)).astype(np.float32).reshape(shape)


def _batch(memories: list[CacheMemory], *positions: range) -> Batch:
    batch = Batch(sum(map(len, positions)))
    batch.fill(list(zip(memories, positions, strict=True)))
    return batch


def elementwise_samples() -> Iterator[Sample]:
    numbers = _Numbers()
    x = numbers(3, 4, _WIDTH)[:, ::2]
    for bias in (None, numbers(_WIDTH)):
        out = numbers(*x.shape)
        yield Sample([Normalize(x, Norm(numbers(_WIDTH), 0.01, bias), out, out, 0.5)], out)
    for activation in (None, "silu", "gelu_tanh", "sigmoid", "tanh"):
        out = numbers(*x.shape)
        yield Sample([Pointwise(x, out, activation, numbers(*x.shape), 0.5, out)], out)
    rows = numbers(5, _WIDTH)
    dots = numbers(5, 1)
    scaling = [Dot(rows, numbers(_WIDTH), dots), Pointwise(rows, rows, factor=dots)]
    yield Sample([*scaling, KeepRows(rows, np.array([0, 3, 4]))], rows)


def moe_samples() -> Iterator[Sample]:
    numbers = _Numbers()
    for rule in (RoutingRule(3), RoutingRule(3, True, False, 2.5, groups=3, groups_used=2)):
        correction = numbers(21) / 4 if rule.is_sigmoid else None
        weights = numbers(5, 3)
        ids = np.zeros((5, 3), np.int64)
        yield Sample([Route(numbers(5, 21), rule, ids, weights, correction)], weights)
        yield Sample([], ids)
    out = numbers(2, _WIDTH)
    yield Sample([SumExperts(numbers(2, 3, _WIDTH), out, 0.5, out)], out)


def recurrent_samples() -> Iterator[Sample]:
    """Each takes two steps, since a state's layout is the kernel's own."""
    numbers = _Numbers()
    conv_size = Conv.state_size(4, _WIDTH)
    size = conv_size + DeltaRule.state_size(2, _WIDTH)
    batch = _batch([CacheMemory(aligned_zeros([size])) for _ in range(2)], range(4), range(1))
    out = numbers(5, _WIDTH)
    conv = Conv(batch, 0, numbers(5, _WIDTH), numbers(4, _WIDTH), out, "silu")
    yield Sample([conv, replace(conv, x=numbers(5, _WIDTH))], out)
    rule = DeltaRule(
        batch,
        offset=conv_size,
        queries=numbers(5, 2, _WIDTH),
        keys=numbers(5, 2, _WIDTH),
        values=numbers(5, 2, _WIDTH),
        beta=numbers(5, 2),
        alpha=numbers(5, 2),
        a=-np.abs(numbers(2)) / 4,
        dt_bias=numbers(2),
        key_heads=np.array([1, 0]),
        epsilon=0.01,
        out=numbers(5, 2, _WIDTH),
    )
    yield Sample([rule, replace(rule, values=numbers(5, 2, _WIDTH))], rule.out)


def attention_samples(shape: KvLayer) -> Iterator[Sample]:
    """For heads like those of `shape`. A sequence crosses a page's end, and is zero before."""
    numbers = _Numbers()
    size = shape.key_size
    for window in (None, 5):
        layer = replace(shape, heads=1, offset=0, window=window)
        memories = [CacheMemory(aligned_zeros([0])) for _ in range(2)]
        for memory, pages in zip(memories, (2, 1), strict=True):
            for number in range(pages):
                memory.table_of(layer).add(number, aligned_zeros([layer.page_bytes], np.uint8))
        batch = _batch(memories, range(PAGE_TOKENS - 4, PAGE_TOKENS + 3), range(1))
        queries = numbers(8, 2, size)
        values = None if layer.values_are_keys else numbers(8, 1, layer.value_size)
        rotated = size // 4 * 2
        rotation = Rotation(numbers(8, rotated), window is None, size - rotated)
        store = RopeStore(batch, layer, queries, numbers(8, 1, size), values, rotation)
        attend = Attend(batch, layer, queries, numbers(8, 2, layer.value_size), size**-0.5)
        if window:
            sizes = (size, size, layer.value_size)
            query_norm, key_norm, value_norm = (Norm(numbers(count), 0.01) for count in sizes)
            store = replace(store, query_norm=query_norm, key_norm=key_norm, value_norm=value_norm)
            attend = replace(attend, score_cap=2.0, sinks=numbers(2))
        yield Sample([store, attend], attend.out)
