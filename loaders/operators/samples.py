"""Small problems for the operators, on which a kernel must agree with the NumPy form.

Their sizes end in the middle of a vector, and their batches have two sequences.
"""

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from qpack.loaders.core.backend import RoutingRule
from .attention import Attend, RopeStore, Rotation, relative_keys_of
from .base import Floats, Ids, NumpyProgram, Operator
from .batch import PAGE_TOKENS, SCALED_FLOAT16, Batch, CacheMemory, KvLayer
from .elementwise import (
    ClipLength,
    Dot,
    GatedNormalize,
    KeepRows,
    MixResiduals,
    Norm,
    Normalize,
    Pointwise,
)
from .indexer import ChooseBlocks, IndexLayer, IndexStore, ScoreBlocks
from .memory import HostMemory, Memory
from .moe import Route, SumExperts, SumWithShared
from .recurrent import Conv, DeltaRule

_TOLERANCES = {"float32": 2e-5, "float16": 3e-3, SCALED_FLOAT16: 3e-3, "bfloat16": 2e-2}
_WIDTH = 43
_STATE_OFFSET = 16


class Sample(NamedTuple):
    """Operators, and a buffer that then holds a result of theirs."""

    operators: list[Operator]
    result: Floats | Ids | NDArray[np.uint8]


# Makes problems whose caches are in the given memory.
Samples = Callable[[Memory], Iterator[Sample]]


def agree(
    samples: Samples, memory: Memory, run: Callable[[list[Operator]], None], dtype: str = "float32"
) -> bool:
    """Whether `run` gives what NumPy does. `dtype` is that of any KV cache."""
    for sample, reference in zip(samples(memory), samples(HostMemory()), strict=True):
        run(sample.operators)
        NumpyProgram(reference.operators).run()
        error = np.abs(memory.read(sample.result) - reference.result).max()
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


def normalize_samples(_: Memory) -> Iterator[Sample]:
    numbers = _Numbers()
    x = numbers(3, 4, _WIDTH)[:, ::2]
    for bias in (None, numbers(_WIDTH)):
        out = numbers(*x.shape)
        yield Sample([Normalize(x, Norm(numbers(_WIDTH), 0.01, bias), out, out, 0.5)], out)
    yield Sample([Normalize(x, Norm(numbers(2, _WIDTH), 0.01), out)], out)
    wide = numbers(1, 2, 4 * _WIDTH)
    gated = GatedNormalize(wide, Norm(numbers(4 * _WIDTH), 0.01), numbers(*wide.shape))
    yield Sample([gated, replace(gated, activation="sigmoid")], wide)


def pointwise_samples(_: Memory) -> Iterator[Sample]:
    numbers = _Numbers()
    x = numbers(3, 4, _WIDTH)[:, ::2]
    for activation in (None, "silu", "gelu_tanh", "sigmoid", "tanh", "sigmoid_of_root"):
        out = numbers(*x.shape)
        yield Sample([Pointwise(x, out, activation, numbers(*x.shape), 0.5, out, 1.5)], out)
    rows = numbers(5, _WIDTH)
    yield Sample([Pointwise(rows, rows, factor=numbers(5, 1))], rows)


def dot_samples(_: Memory) -> Iterator[Sample]:
    numbers = _Numbers()
    out = numbers(3, 1)
    yield Sample([Dot(numbers(3, _WIDTH), numbers(3, _WIDTH), out)], out)


def clip_length_samples(_: Memory) -> Iterator[Sample]:
    """Some heads are over each limit, and some under it."""
    numbers = _Numbers()
    x = numbers(3, 2, _WIDTH)
    yield Sample([ClipLength(x, 7.0), ClipLength(x, 7.0, numbers(2, _WIDTH), numbers(3, 1))], x)


def mix_residuals_samples(_: Memory) -> Iterator[Sample]:
    numbers = _Numbers()
    out = numbers(3, 2, _WIDTH)
    states = numbers(2, 5, _WIDTH)[:, 1:]
    yield Sample([MixResiduals(states, numbers(3, _WIDTH), out.swapaxes(0, 1))], out)


def indexer_samples(memory: Memory) -> Iterator[Sample]:
    """A block lies across a page's end, and across two steps. Those before it are zero, and tie."""
    numbers = _Numbers()
    cache = IndexLayer(_WIDTH, block_tokens=3, kept_blocks=4, offset=64)
    memories = [CacheMemory(memory) for _ in range(2)]
    for number in range(2):
        for caches in memories:
            caches.full.add(number, cache.offset + cache.page_bytes)
    end = PAGE_TOKENS - 1
    for positions in ((range(end - 7, end), range(1)), (range(end, end + 5), range(1, 4))):
        batch = _batch(memories, *positions)
        queries = numbers(8, 2, _WIDTH)
        norms = (Norm(numbers(_WIDTH), 0.01), Norm(numbers(_WIDTH), 0.01))
        rotations = (Rotation(numbers(8, 20), False), Rotation(numbers(8, 20), False))
        store = IndexStore(batch, cache, queries, numbers(8, _WIDTH), *norms, *rotations)
        yield Sample([store], queries)
    scores = np.zeros((4, 48), np.float32)
    yield Sample([ScoreBlocks(batch, cache, 3, queries, scores)], scores)
    mask = np.zeros((8, 2), np.int64)
    yield Sample([ChooseBlocks(batch, cache, 3, scores, mask)], mask.view(np.uint8))


def keep_rows_samples(_: Memory) -> Iterator[Sample]:
    rows = _Numbers()(5, _WIDTH)
    yield Sample([KeepRows(rows, np.array([0, 3, 4]))], rows)


def route_samples(_: Memory) -> Iterator[Sample]:
    numbers = _Numbers()
    for rule in (RoutingRule(3), RoutingRule(3, True, False, 2.5, groups=3, groups_used=2)):
        correction = numbers(21) / np.float32(4) if rule.is_sigmoid else None
        weights = numbers(5, 3)
        ids = np.zeros((5, 3), np.int64)
        yield Sample([Route(numbers(5, 21), rule, ids, weights, correction)], weights)
        yield Sample([], ids)


def sum_experts_samples(_: Memory) -> Iterator[Sample]:
    numbers = _Numbers()
    out = numbers(2, _WIDTH)
    routed = SumExperts(numbers(2, 3, _WIDTH), out, 0.5, out)
    yield Sample([routed, replace(routed, gates=numbers(2, 3, _WIDTH))], out)
    gate = Dot(numbers(2, _WIDTH), numbers(_WIDTH), numbers(2, 1))
    yield Sample([SumWithShared(routed, gate, numbers(2, _WIDTH))], out)


def _recurrent_batch(memory: Memory, state_size: int, tokens: int) -> Batch:
    """Samples take two steps on it, since a state's layout is the kernel's own."""
    memories = [CacheMemory(memory, _STATE_OFFSET + state_size) for _ in range(2)]
    return _batch(memories, range(tokens - 1), range(1))


def conv_samples(memory: Memory) -> Iterator[Sample]:
    numbers = _Numbers()
    batch = _recurrent_batch(memory, Conv.state_size(4, _WIDTH), 5)
    out = numbers(5, _WIDTH)
    conv = Conv(batch, _STATE_OFFSET, numbers(5, _WIDTH), numbers(4, _WIDTH), out, "silu")
    yield Sample([conv, replace(conv, x=numbers(5, _WIDTH))], out)
    even = numbers(5, _WIDTH - 1)
    weights = numbers(4, _WIDTH - 1)
    conv = Conv(batch, _STATE_OFFSET, numbers(*even.shape), weights, even, scale=0.5)
    yield Sample([replace(conv, dynamic=numbers(5, 2, 4))], even)


def delta_rule_samples(memory: Memory, size: int = _WIDTH, tokens: int = 5) -> Iterator[Sample]:
    numbers = _Numbers()
    heads = (tokens, 2, size)
    rule = DeltaRule(
        _recurrent_batch(memory, DeltaRule.state_size(2, size), tokens),
        offset=_STATE_OFFSET,
        queries=numbers(*heads),
        keys=numbers(*heads),
        values=numbers(*heads),
        beta=numbers(tokens, 2),
        alpha=numbers(tokens, 2),
        a=np.array([-0.1, -0.35], np.float32),
        dt_bias=numbers(2),
        key_heads=np.array([1, 0]),
        epsilon=0.01,
        out=numbers(*heads),
    )
    yield Sample([rule, replace(rule, values=numbers(*heads))], rule.out)


def attention_samples(
    memory: Memory, shape: KvLayer, tokens: int = 8, heads: int = 2, is_biased: bool = False
) -> Iterator[Sample]:
    """For `heads` that share one like those of `shape`.

    A sequence crosses a page's end, and is zero before. If it `is_biased`, its scores have a mask
    or relative positions.
    """
    numbers = _Numbers()
    size = shape.key_size
    for window in (None, 5):
        layer = replace(shape, heads=1, offset=0, window=window)
        memories = [CacheMemory(memory) for _ in range(2)]
        for caches, pages in zip(memories, (2, 1), strict=True):
            for number in range(pages):
                caches.table_of(layer).add(number, layer.page_bytes)
        batch = _batch(memories, range(PAGE_TOKENS + 4 - tokens, PAGE_TOKENS + 3), range(1))
        queries = numbers(tokens, heads, size)
        values = None if layer.values_are_keys else numbers(tokens, 1, layer.value_size)
        rotated = size // 4 * 2
        rotation = Rotation(numbers(tokens, rotated), window is None, size - rotated)
        store = RopeStore(batch, layer, queries, numbers(tokens, 1, size), values, rotation)
        out = numbers(tokens, heads, layer.value_size)
        attend = Attend(batch, layer, queries, out, size**-0.5)
        if window:
            sizes = (size, size, layer.value_size)
            query_norm, key_norm, value_norm = (Norm(numbers(count), 0.01) for count in sizes)
            store = replace(store, query_norm=query_norm, key_norm=key_norm, value_norm=value_norm)
            attend = replace(attend, score_cap=2.0, sinks=numbers(heads))
        if is_biased and window:
            attend = replace(
                attend,
                sinks=numbers(tokens, heads),
                relative_queries=numbers(tokens, heads, 3),
                relative_keys=relative_keys_of(numbers(4, 3)),
            )
        elif is_biased:
            # Each token leaves out other blocks, but sees the first, and the two at the page's end.
            mask = np.arange(tokens)[:, None] * 0x123456789ABC | 3 << 42 | 1
            attend = replace(attend, block_mask=mask, block_tokens=3)
        yield Sample([store, attend], out)


def all_attention_samples(memory: Memory, shape: KvLayer) -> Iterator[Sample]:
    yield from attention_samples(memory, shape)
    yield from attention_samples(memory, shape, is_biased=True)


def samples_without_attention(memory: Memory) -> Iterator[Sample]:
    for samples in (
        normalize_samples,
        pointwise_samples,
        dot_samples,
        clip_length_samples,
        mix_residuals_samples,
        indexer_samples,
        keep_rows_samples,
        route_samples,
        sum_experts_samples,
        conv_samples,
        delta_rule_samples,
    ):
        yield from samples(memory)
