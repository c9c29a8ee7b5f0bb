"""Launch an MoE router's kernels. router.cu explains the arguments."""

from dataclasses import dataclass

import numpy as np

from qpack.loaders.core.backend import RoutingRule
from qpack.loaders.gpu.catalog import CHOOSE_EXPERTS, ROUTE_TOKENS, ROUTER_LOGITS, WARP
from qpack.loaders.gpu.runtime.device import Array2D, Stream
from qpack.loaders.operators.moe import LEAST_SUM
from .arguments import CHOICE, ROUTER_INPUT, StructArgument, number_fields, struct

_LOGIT_BLOCK = (8 * WARP, 1, 1)


@dataclass(frozen=True)
class RouterInput:
    weights: Array2D
    x: Array2D
    logits: Array2D
    bias: Array2D | None = None
    norm: Array2D | None = None
    epsilon: float = 0.0
    experts_norm: Array2D | None = None
    normed: Array2D | None = None

    def as_struct(self) -> StructArgument:
        return struct(
            ROUTER_INPUT,
            weights=number_fields(self.weights),
            x=number_fields(self.x),
            bias=number_fields(self.bias),
            norm=number_fields(self.norm),
            experts_norm=number_fields(self.experts_norm),
            normed=self.normed.address if self.normed else 0,
            logits=self.logits.address,
            cols=self.x.cols,
            epsilon=self.epsilon,
        )


@dataclass(frozen=True)
class Choice:
    rule: RoutingRule
    logits: Array2D
    weights: Array2D
    ids: Array2D
    correction: Array2D | None = None
    expert_scales: Array2D | None = None
    scores: Array2D | None = None
    least_sum: float = LEAST_SUM

    def as_struct(self) -> StructArgument:
        return struct(
            CHOICE,
            logits=number_fields(self.logits),
            correction=number_fields(self.correction),
            expert_scales=number_fields(self.expert_scales),
            scores=self.scores.address if self.scores else 0,
            weights=self.weights.address,
            ids=self.ids.address,
            experts=self.logits.cols,
            least_sum=self.least_sum,
            **self.rule._asdict(),
        )


def can_choose(rule: RoutingRule, experts: int) -> bool:
    """The kernel has a lane for each chosen expert, and one for each group."""
    size, rest = divmod(experts, rule.groups)
    return rule.chosen <= min(WARP, size * rule.groups_used) and rule.groups <= WARP and not rest


def router_logits(stream: Stream, router: RouterInput) -> None:
    grid = (router.weights.rows, router.x.rows, 1)
    stream.launch(ROUTER_LOGITS, grid, _LOGIT_BLOCK, router.as_struct())


def choose_experts(stream: Stream, choice: Choice) -> None:
    stream.launch(CHOOSE_EXPERTS, (choice.logits.rows, 1, 1), (WARP, 1, 1), choice.as_struct())


def route_tokens(stream: Stream, router: RouterInput, choice: Choice, counters: int) -> None:
    """Both of the above. `counters` is the address of a 32-bit zero for each token."""
    arguments = (router.as_struct(), choice.as_struct(), np.uint64(counters))
    stream.launch(ROUTE_TOKENS, (router.weights.rows, router.x.rows, 1), _LOGIT_BLOCK, *arguments)
