"""The self-tests of an MoE router's kernels, and of the one that adds a matmul's slices."""

from collections.abc import Iterator

import numpy as np

from qpack.loaders.core.backend import RoutingRule
from qpack.loaders.core.dtypes import FLOATS
from qpack.loaders.gpu.catalog import Kernel
from qpack.loaders.gpu.launch import router, sums
from .fixture import Fixture, is_close, rounded

_TOKENS, _EXPERTS = 2, 48


def logits(fixture: Fixture, kernel: Kernel) -> Iterator[bool]:
    for dtype in FLOATS:
        (weights, held), (x, given) = (
            fixture.numbers(3, 300, "float32"),
            fixture.numbers(2, 300, dtype),
        )
        (bias, added), (norm, kept) = fixture.numbers(1, 3, dtype), fixture.numbers(1, 300, dtype)
        normed, found = fixture.empty(2, 300, dtype), fixture.empty(2, 3, "float32")
        task = router.RouterInput(held, given, found, added, kept, 0.5, kept, normed)
        router.router_logits(fixture.stream, task)
        yield is_close(
            fixture.get(normed), x * norm / np.sqrt((x**2).mean(1)[:, None] + 0.5), dtype
        )
        yield is_close(fixture.get(found), fixture.get(normed) @ weights.T + bias)


def choose(fixture: Fixture, kernel: Kernel) -> Iterator[bool]:
    for choice in (RoutingRule(3, normalizes=False), RoutingRule(5, True, True, 2.5, 4, 2)):
        values, given = fixture.numbers(_TOKENS, _EXPERTS, "float32")
        (correction, added), (scales, kept) = (
            fixture.numbers(1, _EXPERTS, kind) for kind in FLOATS[:2]
        )
        found = fixture.empty(_TOKENS, _EXPERTS, "float32")
        weights, ids = (
            fixture.empty(_TOKENS, choice.chosen, kind) for kind in ("float32", "int64")
        )
        task = router.Choice(choice, given, weights, ids, added, kept, found)
        router.choose_experts(fixture.stream, task)
        powers = np.exp(values)
        scores = powers / (1 + powers if choice.is_sigmoid else powers.sum(1, keepdims=True))
        ranks = (scores + correction).reshape(_TOKENS, choice.groups, -1)
        places = (-np.sort(ranks)[..., -2:].sum(-1)).argsort().argsort()
        ranks[places >= choice.groups_used] = -np.inf
        best = (-ranks.reshape(_TOKENS, -1)).argsort()[:, : choice.chosen]
        chosen = np.take_along_axis(scores, best, 1)
        chosen /= chosen.sum(1, keepdims=True) if choice.normalizes else 1
        yield is_close(fixture.get(found), scores) and np.array_equal(fixture.get(ids), best)
        yield is_close(fixture.get(weights), chosen * scales[0, best] * choice.scale)


def route_tokens(fixture: Fixture, kernel: Kernel) -> Iterator[bool]:
    """Twice, since the first launch must leave the counters ready for the second."""
    counters = fixture.empty(1, _TOKENS, "int32")
    for dtype in FLOATS[:2]:
        values, held = fixture.numbers(5, 300, "float32")
        x, given = fixture.numbers(_TOKENS, 300, dtype)
        _, norm = fixture.numbers(1, 300, "float32")
        other_weights, other_norm = fixture.numbers(1, 300, "float32")
        normed, found = fixture.empty(_TOKENS, 300, dtype), fixture.empty(_TOKENS, 5, "float32")
        weights, ids = (fixture.empty(_TOKENS, 2, kind) for kind in ("float32", "int64"))
        task = router.RouterInput(held, given, found, None, norm, 0.5, other_norm, normed)
        choice = router.Choice(RoutingRule(2), found, weights, ids)
        router.route_tokens(fixture.stream, task, choice, counters.address)
        unit = x / np.sqrt((x**2).mean(1)[:, None] + 0.5)
        expected = rounded(unit * fixture.get(norm), dtype) @ values.T
        yield is_close(fixture.get(normed), unit * other_weights, dtype)
        yield is_close(fixture.get(found), expected, dtype)
        yield np.array_equal(fixture.get(ids), (-expected).argsort()[:, :2])


def add_parts(fixture: Fixture, kernel: Kernel) -> Iterator[bool]:
    for dtype in FLOATS:
        (parts, given), (bias, added) = (
            fixture.numbers(6, 300, dtype),
            fixture.numbers(1, 300, dtype),
        )
        (residual, kept), y = fixture.numbers(2, 150, dtype), fixture.empty(2, 150, dtype)
        sums.add_parts(fixture.stream, given, 3, 2 * 300, y, added, "silu", kept.address)
        gate, up = np.hsplit(parts.reshape(3, 2, 300).sum(0) + bias, 2)
        yield is_close(fixture.get(y), gate / (1 + np.exp(-gate)) * up + residual, dtype)
