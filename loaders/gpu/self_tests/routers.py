"""The self-tests of an MoE router's kernels."""

from collections.abc import Iterator

import numpy as np

from qpack.loaders.core.backend import RoutingRule
from qpack.loaders.core.dtypes import FLOATS
from qpack.loaders.gpu.catalog import Kernel
from qpack.loaders.gpu.launch import router
from qpack.loaders.operators.activations import activate, softmax
from qpack.loaders.operators.base import Floats
from qpack.loaders.operators.moe import Route
from .fixture import Fixture, Values, is_close, rms_normalized, rounded

_TOKENS = 2
_EXPERTS = 48
_WIDTH = 300
_EPSILON = 0.5
_RULES = (
    RoutingRule(3, normalizes=False),
    RoutingRule(5, is_sigmoid=True, scale=2.5, groups=4, groups_used=2),
)


def router_logits(fixture: Fixture, kernel: Kernel) -> Iterator[bool]:
    for dtype in FLOATS:
        weights, gpu_weights = fixture.numbers(3, _WIDTH, "float32")
        x, gpu_x = fixture.numbers(_TOKENS, _WIDTH, dtype)
        bias, gpu_bias = fixture.numbers(1, 3, dtype)
        norm, gpu_norm = fixture.numbers(1, _WIDTH, dtype)
        normed = fixture.empty(_TOKENS, _WIDTH, dtype)
        logits = fixture.empty(_TOKENS, 3, "float32")
        task = router.RouterInput(
            gpu_weights, gpu_x, logits, gpu_bias, gpu_norm, _EPSILON, gpu_norm, normed
        )
        router.router_logits(fixture.stream, task)
        yield is_close(fixture.get(normed), rms_normalized(x, _EPSILON) * norm, dtype)
        yield is_close(fixture.get(logits), fixture.get(normed) @ weights.T + bias)


def choose_experts(fixture: Fixture, kernel: Kernel) -> Iterator[bool]:
    for rule in _RULES:
        logits, gpu_logits = fixture.numbers(_TOKENS, _EXPERTS, "float32")
        correction, gpu_correction = fixture.numbers(1, _EXPERTS, "float32")
        scales, gpu_scales = fixture.numbers(1, _EXPERTS, "float16")
        scores = fixture.empty(_TOKENS, _EXPERTS, "float32")
        weights = fixture.empty(_TOKENS, rule.chosen, "float32")
        ids = fixture.empty(_TOKENS, rule.chosen, "int64")
        task = router.Choice(rule, gpu_logits, weights, ids, gpu_correction, gpu_scales, scores)
        router.choose_experts(fixture.stream, task)

        narrow = logits.astype(np.float32)
        all_scores = activate("sigmoid", narrow) if rule.is_sigmoid else softmax(narrow)
        yield is_close(fixture.get(scores), all_scores)
        expected = _route_in_numpy(logits, rule, correction.astype(np.float32))
        yield np.array_equal(fixture.get(ids), expected.ids)
        yield is_close(fixture.get(weights), expected.weights * scales[0, expected.ids])


def route_tokens(fixture: Fixture, kernel: Kernel) -> Iterator[bool]:
    """Runs twice, since the first launch must leave the counters ready for the second."""
    rule = RoutingRule(2)
    counters = fixture.empty(1, _TOKENS, "int32")
    for dtype in ("float32", "float16"):
        matrix, gpu_matrix = fixture.numbers(5, _WIDTH, "float32")
        x, gpu_x = fixture.numbers(_TOKENS, _WIDTH, dtype)
        norm, gpu_norm = fixture.numbers(1, _WIDTH, "float32")
        experts_norm, gpu_experts_norm = fixture.numbers(1, _WIDTH, "float32")
        normed = fixture.empty(_TOKENS, _WIDTH, dtype)
        logits = fixture.empty(_TOKENS, 5, "float32")
        weights = fixture.empty(_TOKENS, rule.chosen, "float32")
        ids = fixture.empty(_TOKENS, rule.chosen, "int64")
        task = router.RouterInput(
            gpu_matrix, gpu_x, logits, None, gpu_norm, _EPSILON, gpu_experts_norm, normed
        )
        choice = router.Choice(rule, logits, weights, ids)
        router.route_tokens(fixture.stream, task, choice, counters.address)

        normalized = rms_normalized(x, _EPSILON)
        expected_logits = rounded(normalized * norm, dtype) @ matrix.T
        yield is_close(fixture.get(normed), normalized * experts_norm, dtype)
        yield is_close(fixture.get(logits), expected_logits, dtype)
        yield np.array_equal(fixture.get(ids), _route_in_numpy(expected_logits, rule).ids)


def _route_in_numpy(logits: Values, rule: RoutingRule, correction: Floats | None = None) -> Route:
    ids = np.empty((len(logits), rule.chosen), np.int64)
    weights = np.empty(ids.shape, np.float32)
    route = Route(logits.astype(np.float32), rule, ids, weights, correction)
    route.run_in_numpy()
    return route
