"""What comes before and after the experts' matmuls. All buffers are contiguous."""

from dataclasses import dataclass

import numpy as np

from qpack.loaders.core.backend import RoutingRule
from .activations import activate, softmax
from .base import Floats, FusedOperator, Ids, Operator
from .elementwise import Dot, Normalize, Pointwise
from .matmul import Matmul

# As in llama.cpp, weights are divided by at least float16's smallest normal number.
LEAST_SUM = 2.0**-14


@dataclass(frozen=True, eq=False)
class Route(Operator):
    """Each token's experts, best first, and their weights. It may overwrite `logits`.

    `correction` is added to the scores only to rank them. A group ranks by the sum of its best
    two. Ties go to the lowest id. A rule that normalizes divides by at least `least_sum`.
    """

    logits: Floats
    rule: RoutingRule
    ids: Ids
    weights: Floats
    correction: Floats | None = None
    least_sum: float = LEAST_SUM

    def run_in_numpy(self) -> None:
        rule = self.rule
        scores = activate("sigmoid", self.logits) if rule.is_sigmoid else softmax(self.logits)
        ranks = scores.copy() if self.correction is None else scores + self.correction
        # NaN outranks every number, so that it reaches the weights.
        ranks[np.isnan(ranks)] = np.inf
        if rule.groups_used < rule.groups:
            grouped = ranks.reshape(len(ranks), rule.groups, -1)
            merits = np.sort(grouped)[..., -2:].sum(-1)
            left_out = np.argsort(-merits, stable=True)[:, rule.groups_used :]
            np.put_along_axis(grouped, left_out[..., None], -np.inf, 1)
        self.ids[...] = np.argsort(-ranks, stable=True)[:, : rule.chosen]
        weights = np.take_along_axis(scores, self.ids, -1)
        if rule.normalizes:
            weights /= np.maximum(weights.sum(-1, keepdims=True), self.least_sum)
        self.weights[...] = weights * rule.scale


@dataclass(frozen=True, eq=False)
class Router(FusedOperator):
    """From the hidden states to the experts' input, and to the choice of experts.

    `logits` reads that input, or else the hidden states through a norm of its own. Without
    `normalize`, the experts read the hidden states as they are.
    """

    normalize: Normalize | None
    logits: Matmul
    route: Route

    def parts(self) -> list[Operator]:
        choosing: list[Operator] = [self.logits, self.route]
        return choosing if self.normalize is None else [self.normalize, *choosing]


@dataclass(frozen=True, eq=False)
class SumExperts(Operator):
    """out = the sum of terms[token, :] * scale + residual. `out` may be `residual`.

    With `gates`, each number of the terms is first multiplied by the sigmoid of its own.
    """

    terms: Floats
    out: Floats
    scale: float = 1.0
    residual: Floats | None = None
    gates: Floats | None = None

    def run_in_numpy(self) -> None:
        terms = self.terms if self.gates is None else self.terms * activate("sigmoid", self.gates)
        total = terms.sum(1) * self.scale
        self.out[...] = total if self.residual is None else total + self.residual


@dataclass(frozen=True, eq=False)
class SumWithShared(FusedOperator):
    """`routed`, and then one more term: a shared expert's result, weighed by sigmoid of `gate`."""

    routed: SumExperts
    gate: Dot
    shared: Floats

    def parts(self) -> list[Operator]:
        out = self.routed.out
        weighing = Pointwise(self.gate.out, out, "sigmoid", self.shared, self.routed.scale, out)
        return [self.routed, self.gate, weighing]
