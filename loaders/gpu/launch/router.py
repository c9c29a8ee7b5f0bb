"""Launch an MoE router's kernels. router.cu explains the arguments."""

import numpy as np

from qpack.loaders.core.backend import RoutingRule
from qpack.loaders.gpu.catalog import CHOOSE_EXPERTS, ROUTER_LOGITS, WARP
from qpack.loaders.gpu.runtime.device import Array2D, Stream
from .arguments import CHOICE, NUMBERS, by_value, number_fields, struct

_LOGIT_THREADS = 8 * WARP


def router_logits(
    stream: Stream,
    weights: Array2D,
    x: Array2D,
    bias: Array2D | None,
    norm: Array2D | None,
    epsilon: float,
    normed: Array2D | None,
    logits: Array2D,
) -> None:
    stream.launch(
        ROUTER_LOGITS,
        (weights.rows, x.rows, 1),
        (_LOGIT_THREADS, 1, 1),
        *(by_value(NUMBERS, number_fields(one)) for one in (weights, x, bias, norm)),
        np.uint64(normed.address if normed else 0),
        np.uint64(logits.address),
        np.int32(x.cols),
        np.float32(epsilon),
    )


def can_choose(choice: RoutingRule, experts: int) -> bool:
    """The kernel has a lane for each chosen expert, and one for each group."""
    size, rest = divmod(experts, choice.groups)
    return (
        choice.chosen <= min(WARP, size * choice.groups_used) and choice.groups <= WARP and not rest
    )


def choose_experts(
    stream: Stream,
    choice: RoutingRule,
    logits: Array2D,
    correction: Array2D | None,
    expert_scales: Array2D | None,
    scores: Array2D,
    weights: Array2D,
    ids: Array2D,
) -> None:
    task = struct(
        CHOICE,
        logits=number_fields(logits),
        correction=number_fields(correction),
        expert_scales=number_fields(expert_scales),
        scores=scores.address,
        weights=weights.address,
        ids=ids.address,
        experts=logits.cols,
        chosen=choice.chosen,
        groups=choice.groups,
        groups_used=choice.groups_used,
        is_sigmoid=choice.is_sigmoid,
        normalizes=choice.normalizes,
        scale=choice.scale,
    )
    stream.launch(CHOOSE_EXPERTS, (logits.rows, 1, 1), (WARP, 1, 1), task)
