"""The MoE matmul as a torch operator, with its gradient."""

from typing import Any, Protocol

import torch
from torch import Tensor

from qpack.loaders.core.backend import Routing
from . import fused_ops
from .ops import times_weight
from .registration import WeightContext, define, define_gradient, keep_weight
from .stored import StoredWeight


def _routed_matmul(
    weight: StoredWeight,
    x: Tensor,
    ids: Tensor,
    first: int,
    total: int,
    bias: Tensor | None,
    gate: str | None,
    factors: Tensor | None,
) -> Tensor:
    """The arguments are those of `Routing`. torch applies a gate that the kernels cannot."""
    if gate is None or weight._expert_matrices.takes_gate:
        y: Tensor = weight._route(x, bias, None, None, Routing(ids, first, total, gate, factors))
        return y
    y = fused_ops.epilogue(
        weight._route(x, bias, None, None, Routing(ids, first, total)), gate, None
    )
    return y if factors is None else (y * factors[..., None]).to(y.dtype)


def _fake_routed_matmul(
    shape: tuple[int, ...],
    x: Tensor,
    ids: Tensor,
    first: int,
    total: int,
    bias: Tensor | None,
    gate: str | None,
    factors: Tensor | None,
) -> Tensor:
    return x.new_empty((*ids.shape, fused_ops.gated_width(shape[1], gate)))


def _times_experts(weight: StoredWeight, y: Tensor, ids: Tensor) -> Tensor:
    """`y @ w` per expert. Copies the ids to the host, to dequantize only the chosen experts."""
    result = y.new_zeros((*ids.shape, weight.shape[2]))
    for expert in sorted(set(ids.flatten().tolist()).intersection(range(weight.shape[0]))):
        result[ids == expert] = times_weight(weight, y[ids == expert], expert)
    return result


routed_matmul = define(
    "routed_matmul",
    "Tensor x, Tensor ids, int first, int total, Tensor? bias, str? gate, Tensor? factors",
    "Tensor",
    _routed_matmul,
    _fake_routed_matmul,
)
routed_matmul_transposed = define(
    "routed_matmul_transposed",
    "Tensor y, Tensor ids",
    "Tensor",
    _times_experts,
    lambda shape, y, ids: y.new_empty((*ids.shape, shape[2])),
)


class _RoutedContext(WeightContext, Protocol):
    first: int
    # Whether all of a token's experts read the same input.
    is_shared: bool
    experts: int


def _keep_routing(ctx: _RoutedContext, inputs: tuple[Any, ...], output: Tensor) -> None:
    weight, _, x, ids, first, _, bias, gate, factors = inputs
    assert gate is None and factors is None, "modules apply these apart, for a gradient"
    keep_weight(ctx, inputs, output)
    ctx.save_for_backward(ids, *weight)
    ctx.first = first
    ctx.is_shared = x.ndim == ids.ndim
    ctx.experts = len(bias) if bias is not None else 0


def _backward(ctx: _RoutedContext, grad: Tensor) -> tuple[object, ...]:
    ids, *weight = ctx.saved_tensors
    ids = ids - ctx.first
    x_grad = None
    bias_grad = None
    if ctx.needs_input_grad[2]:
        x_grad = routed_matmul_transposed(weight, ctx.storage, grad, ids)
        x_grad = x_grad.sum(-2) if ctx.is_shared else x_grad
    if ctx.needs_input_grad[6]:
        chosen = ids.reshape(1, -1) == torch.arange(ctx.experts, device=ids.device)[:, None]
        bias_grad = chosen.to(grad.dtype) @ grad.reshape(-1, grad.shape[-1])
    return *ctx.no_grads, x_grad, None, None, None, bias_grad, None, None


define_gradient("routed_matmul", _backward, _keep_routing)
