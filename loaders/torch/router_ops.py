"""An MoE router's two steps as torch operators: one kernel each on a GPU, or else torch's own."""

from typing import Any

import torch
from torch import Tensor

from qpack.loaders.core.backend import RoutingRule
from .modules import wants_gradient
from .registration import define
from .stored import StoredWeight

# llama.cpp's lower bound on the sum of the chosen scores: the smallest normal float16.
_LEAST_SUM = 2.0**-14


def choose_experts(
    stored: tuple[list[Tensor], str],
    choice: RoutingRule,
    logits: Tensor,
    correction: Tensor | None = None,
    scales: Tensor | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    """As `Matrices.choose_experts`, on the processor of the router's `stored` weight."""
    if wants_gradient(logits, correction, scales):
        return _choose_in_torch(choice, logits, correction, scales)
    scores, weights, ids = _choose_experts(*stored, logits, correction, scales, *choice)
    return scores, weights, ids


def _choose(
    weight: StoredWeight,
    logits: Tensor,
    correction: Tensor | None,
    scales: Tensor | None,
    *rule: Any,
) -> tuple[Tensor, Tensor, Tensor]:
    matrices, arguments = weight._matrices, (RoutingRule(*rule), logits, correction, scales)
    found = len(logits) and matrices.choose_experts(matrices.arrays_for(logits), *arguments)
    return found or _choose_in_torch(*arguments)


def _fake_choose(_: Any, logits: Tensor, __: Any, ___: Any, chosen: int, *rest: Any) -> Any:
    weights = logits.new_empty((logits.shape[0], chosen), dtype=torch.float32)
    return weights.new_empty(logits.shape), weights, torch.empty_like(weights, dtype=torch.int64)


def _choose_in_torch(
    choice: RoutingRule, logits: Tensor, correction: Tensor | None, scales: Tensor | None
) -> tuple[Tensor, Tensor, Tensor]:
    logits = logits.float()
    scores = logits.sigmoid() if choice.is_sigmoid else logits.softmax(-1)
    ranks = logits if correction is None else scores + correction
    if choice.groups_used < choice.groups:
        ranks = _in_best_groups(choice, scores if correction is None else ranks)
    ids = ranks.topk(choice.chosen).indices
    weights = scores.gather(-1, ids)
    if choice.normalizes:
        weights = weights / weights.sum(-1, keepdim=True).clamp(min=_LEAST_SUM)
    if scales is not None:
        weights = weights * scales[ids]
    return scores, weights if choice.scale == 1 else weights * choice.scale, ids


def _in_best_groups(choice: RoutingRule, ranks: Tensor) -> Tensor:
    grouped = torch.unflatten(ranks, -1, (choice.groups, -1))
    merits = grouped.topk(2).values.sum(-1)
    best = merits.topk(choice.groups_used, sorted=False).indices
    penalties = torch.full_like(merits, -torch.inf).scatter(-1, best, 0.0)
    return (grouped + penalties[..., None]).flatten(-2)


def _logits(weight: StoredWeight, x: Tensor, bias: Tensor | None) -> Tensor:
    """In float32."""
    arrays, _ = weight._check_input(x)
    found = weight._matrices.router_logits(arrays, x, bias) if len(x) else None
    logits: Tensor = weight.matmul(x.float(), bias) if found is None else found
    return logits


def _fake_logits(shape: Any, x: Tensor, _: Any) -> Tensor:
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
