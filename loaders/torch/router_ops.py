"""An MoE router's two steps as torch operators: one kernel each on a GPU, or else torch's own."""

import torch
from torch import Tensor

from qpack.loaders.core.backend import RoutingRule
from qpack.loaders.operators.moe import LEAST_SUM
from .modules import wants_gradient
from .registration import define
from .stored import StoredWeight


def choose_experts(
    stored: tuple[list[Tensor], str],
    rule: RoutingRule,
    logits: Tensor,
    correction: Tensor | None = None,
    scales: Tensor | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    """As `Matrices.choose_experts`, on the processor of the router's `stored` weight."""
    if wants_gradient(logits, correction, scales):
        return _choose_in_torch(rule, logits, correction, scales)
    scores, weights, ids = _choose_experts(*stored, logits, correction, scales, *rule)
    return scores, weights, ids


def _choose(
    weight: StoredWeight,
    logits: Tensor,
    correction: Tensor | None,
    scales: Tensor | None,
    chosen: int,
    is_sigmoid: bool,
    normalizes: bool,
    scale: float,
    groups: int,
    groups_used: int,
) -> tuple[Tensor, Tensor, Tensor]:
    rule = RoutingRule(chosen, is_sigmoid, normalizes, scale, groups, groups_used)
    if len(logits):
        arrays = weight._matrices.arrays_for(logits)
        if found := weight._matrices.choose_experts(arrays, rule, logits, correction, scales):
            return found
    return _choose_in_torch(rule, logits, correction, scales)


def _fake_choose(
    shape: tuple[int, ...],
    logits: Tensor,
    correction: Tensor | None,
    scales: Tensor | None,
    chosen: int,
    *_: object,
) -> tuple[Tensor, Tensor, Tensor]:
    weights = logits.new_empty((logits.shape[0], chosen), dtype=torch.float32)
    return weights.new_empty(logits.shape), weights, torch.empty_like(weights, dtype=torch.int64)


def _choose_in_torch(
    rule: RoutingRule, logits: Tensor, correction: Tensor | None, scales: Tensor | None
) -> tuple[Tensor, Tensor, Tensor]:
    """The engine's `Route` in torch's operations, which have gradients and stay on the device."""
    logits = logits.float()
    scores = logits.sigmoid() if rule.is_sigmoid else logits.softmax(-1)
    ranks = logits if correction is None else scores + correction
    if rule.groups_used < rule.groups:
        ranks = _in_best_groups(rule, scores if correction is None else ranks)
    ids = ranks.topk(rule.chosen).indices
    weights = scores.gather(-1, ids)
    if rule.normalizes:
        weights = weights / weights.sum(-1, keepdim=True).clamp(min=LEAST_SUM)
    if scales is not None:
        weights = weights * scales[ids]
    if rule.scale != 1:
        weights = weights * rule.scale
    return scores, weights, ids


def _in_best_groups(rule: RoutingRule, ranks: Tensor) -> Tensor:
    grouped = torch.unflatten(ranks, -1, (rule.groups, -1))
    group_scores = grouped.topk(2).values.sum(-1)
    best = group_scores.topk(rule.groups_used, sorted=False).indices
    penalties = torch.full_like(group_scores, -torch.inf).scatter(-1, best, 0.0)
    return (grouped + penalties[..., None]).flatten(-2)


def _logits(weight: StoredWeight, x: Tensor, bias: Tensor | None) -> Tensor:
    """In float32."""
    arrays, _ = weight._check_input(x)
    found = weight._matrices.router_logits(arrays, x, bias) if len(x) else None
    logits: Tensor = weight.matmul(x.float(), bias) if found is None else found
    return logits


def _fake_logits(shape: tuple[int, ...], x: Tensor, bias: Tensor | None) -> Tensor:
    return x.new_empty((x.shape[0], shape[0]), dtype=torch.float32)


router_logits = define("router_logits", "Tensor x, Tensor? bias", "Tensor", _logits, _fake_logits)
_choose_experts = define(
    "choose_experts",
    "Tensor logits, Tensor? correction, Tensor? scales, "
    "int chosen, bool is_sigmoid, bool normalizes, float scale, int groups, int groups_used",
    "(Tensor, Tensor, Tensor)",
    _choose,
    _fake_choose,
)
