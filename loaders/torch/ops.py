"""The torch operators on a single matrix, and their gradients."""

from collections.abc import Callable

import torch
from torch import Tensor

from qpack.format_spec.base.errors import QpackError
from qpack.format_spec.base.sizes import pieces_of
from qpack.loaders.core.arrays import dtype_name
from . import fused_ops
from .registration import WeightContext, define, define_gradient, keep_weight
from .stored import StoredWeight

# The backward pass dequantizes this many weights at a time: 32 MiB in float16.
_WEIGHTS_AT_ONCE = 1 << 24


def times_weight(weight: StoredWeight, y: Tensor, expert: int | None = None) -> Tensor:
    """`y @ w`, for the backward pass. Kernels only do `x @ w.T`, so it dequantizes in slices."""
    rows, cols = weight.shape[-2:]
    fits = y.dtype != torch.float16 or all(storage.fits_float16 for storage in weight.storages)
    grad = y if fits else y.float()
    matrices = weight._matrices if expert is None else weight._expert_matrices.expert(expert)
    total = y.new_zeros((*y.shape[:-1], cols), dtype=torch.float32)
    for some in pieces_of(rows if cols else 0, max(1, _WEIGHTS_AT_ONCE // max(cols, 1))):
        values = matrices.dequantize(matrices.arrays_for(y), some, dtype_name(grad.dtype))
        total += grad[..., some.start : some.stop] @ values
    return total.to(y.dtype)


def _rows(weight: StoredWeight, ids: Tensor, dtype: torch.dtype) -> Tensor:
    # The lookup could copy ids from the CPU, but the fake takes the result's device from them.
    arrays = weight._matrices.arrays_for(ids)
    if not arrays.holds(ids):
        raise QpackError(f"ids is on {ids.device}; it must be {arrays.description}")
    values: Tensor = weight._look_up(ids, dtype)
    return values


def _topk(weight: StoredWeight, x: Tensor, k: int) -> tuple[Tensor, Tensor]:
    values, ids = weight.topk(x, k)
    # An operator's results must have the strides that its fake gives.
    return values.contiguous(), ids.contiguous()


def _fake_fused_matmul(
    shape: tuple[int, ...],
    x: Tensor,
    bias: Tensor | None,
    norm: Tensor | None,
    epsilon: float,
    gate: str | None,
    residual: Tensor | None,
) -> Tensor:
    return x.new_empty(fused_ops.check(x, shape[0], norm, gate, residual))


def _fake_topk(_: object, x: Tensor, k: int) -> tuple[Tensor, Tensor]:
    shape = (*x.shape[:-1], k)
    return x.new_empty(shape, dtype=torch.float32), x.new_empty(shape, dtype=torch.int64)


matmul: Callable[..., Tensor] = define(
    "matmul",
    "Tensor x, Tensor? bias",
    "Tensor",
    StoredWeight.matmul,
    lambda shape, x, bias: x.new_empty((*x.shape[:-1], shape[0])),
)
fused_matmul = define(
    "fused_matmul",
    "Tensor x, Tensor? bias, Tensor? norm, float epsilon, str? gate, Tensor? residual",
    "Tensor",
    fused_ops.fused_matmul,
    _fake_fused_matmul,
)
matmul_transposed = define(
    "matmul_transposed",
    "Tensor y",
    "Tensor",
    times_weight,
    lambda shape, y: y.new_empty((*y.shape[:-1], shape[1])),
)
rows = define(
    "rows",
    "Tensor ids, ScalarType dtype",
    "Tensor",
    _rows,
    lambda shape, ids, dtype: ids.new_empty((*ids.shape, shape[1]), dtype=dtype),
)
argmax: Callable[..., Tensor] = define(
    "argmax",
    "Tensor x",
    "Tensor",
    StoredWeight.argmax,
    lambda _, x: x.new_empty(x.shape[:-1], dtype=torch.int64),
)
topk = define("topk", "Tensor x, int k", "(Tensor, Tensor)", _topk, _fake_topk)


def _matmul_backward(ctx: WeightContext, grad: Tensor) -> tuple[object, ...]:
    wants_x, wants_bias = ctx.needs_input_grad[2:]
    x_grad = matmul_transposed(ctx.saved_tensors, ctx.storage, grad) if wants_x else None
    bias_grad = grad.sum_to_size(grad.shape[-1]) if wants_bias else None
    return *ctx.no_grads, x_grad, bias_grad


def _matmul_transposed_backward(ctx: WeightContext, grad: Tensor) -> tuple[object, ...]:
    return *ctx.no_grads, matmul(ctx.saved_tensors, ctx.storage, grad, None)


define_gradient("matmul", _matmul_backward, keep_weight)
define_gradient("matmul_transposed", _matmul_transposed_backward, keep_weight)
