"""The self-tests of an MoE router's kernels, and of the one that adds a matmul's slices."""

from collections.abc import Iterator

import numpy as np

from qpack.loaders.core.backend import RoutingRule
from qpack.loaders.core.dtypes import FLOATS
from qpack.loaders.gpu.catalog import Kernel
from qpack.loaders.gpu.launch import router, sums
from .test_data import TestData, is_close, rounded

_TOKENS, _EXPERTS = 2, 48


def logits(data: TestData, kernel: Kernel) -> Iterator[bool]:
    for dtype in FLOATS:
        (weights, held), (x, given) = data.numbers(3, 300, "float32"), data.numbers(2, 300, dtype)
        (bias, added), (norm, kept) = data.numbers(1, 3, dtype), data.numbers(1, 300, dtype)
        normed, found = data.empty(2, 300, dtype), data.empty(2, 3, "float32")
        task = router.RouterInput(held, given, found, added, kept, 0.5, kept, normed)
        router.router_logits(data.stream, task)
        yield is_close(data.get(normed), x * norm / np.sqrt((x**2).mean(1)[:, None] + 0.5), dtype)
        yield is_close(data.get(found), data.get(normed) @ weights.T + bias)


def choose(data: TestData, kernel: Kernel) -> Iterator[bool]:
    for choice in (RoutingRule(3, normalizes=False), RoutingRule(5, True, True, 2.5, 4, 2)):
        values, given = data.numbers(_TOKENS, _EXPERTS, "float32")
        (correction, added), (scales, kept) = (
            data.numbers(1, _EXPERTS, kind) for kind in FLOATS[:2]
        )
        found = data.empty(_TOKENS, _EXPERTS, "float32")
        weights, ids = (data.empty(_TOKENS, choice.chosen, kind) for kind in ("float32", "int64"))
        task = router.Choice(choice, given, weights, ids, added, kept, found)
        router.choose_experts(data.stream, task)
        powers = np.exp(values)
        scores = powers / (1 + powers if choice.is_sigmoid else powers.sum(1, keepdims=True))
        ranks = (scores + correction).reshape(_TOKENS, choice.groups, -1)
        places = (-np.sort(ranks)[..., -2:].sum(-1)).argsort().argsort()
        ranks[places >= choice.groups_used] = -np.inf
        best = (-ranks.reshape(_TOKENS, -1)).argsort()[:, : choice.chosen]
        chosen = np.take_along_axis(scores, best, 1)
        chosen /= chosen.sum(1, keepdims=True) if choice.normalizes else 1
        yield is_close(data.get(found), scores) and np.array_equal(data.get(ids), best)
        yield is_close(data.get(weights), chosen * scales[0, best] * choice.scale)


def route_tokens(data: TestData, kernel: Kernel) -> Iterator[bool]:
    """Twice, since the first launch must leave the counters ready for the second."""
    counters = data.empty(1, _TOKENS, "int32")
    for dtype in FLOATS[:2]:
        values, held = data.numbers(5, 300, "float32")
        x, given = data.numbers(_TOKENS, 300, dtype)
        _, norm = data.numbers(1, 300, "float32")
        other_weights, other_norm = data.numbers(1, 300, "float32")
        normed, found = data.empty(_TOKENS, 300, dtype), data.empty(_TOKENS, 5, "float32")
        weights, ids = (data.empty(_TOKENS, 2, kind) for kind in ("float32", "int64"))
        task = router.RouterInput(held, given, found, None, norm, 0.5, other_norm, normed)
        choice = router.Choice(RoutingRule(2), found, weights, ids)
        router.route_tokens(data.stream, task, choice, counters.address)
        unit = x / np.sqrt((x**2).mean(1)[:, None] + 0.5)
        expected = rounded(unit * data.get(norm), dtype) @ values.T
        yield is_close(data.get(normed), unit * other_weights, dtype)
        yield is_close(data.get(found), expected, dtype)
        yield np.array_equal(data.get(ids), (-expected).argsort()[:, :2])


def add_parts(data: TestData, kernel: Kernel) -> Iterator[bool]:
    for dtype in FLOATS:
        (parts, given), (bias, added) = data.numbers(6, 300, dtype), data.numbers(1, 300, dtype)
        (residual, kept), y = data.numbers(2, 150, dtype), data.empty(2, 150, dtype)
        sums.add_parts(data.stream, given, 3, 2 * 300, y, added, "silu", kept.address)
        gate, up = np.hsplit(parts.reshape(3, 2, 300).sum(0) + bias, 2)
        yield is_close(data.get(y), gate / (1 + np.exp(-gate)) * up + residual, dtype)
