"""The torch operators on a single matrix, and their gradients."""

from typing import Any

import torch
from torch import Tensor

from qpack.format_spec.base.errors import QpackError
from qpack.format_spec.base.sizes import pieces_of
from qpack.loaders.core.arrays import dtype_name
from . import fused_ops
from .registration import define, keep_weight, library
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


def _rows(weight: StoredWeight, ids: Tensor, dtype: torch.dtype) -> Any:
    # The lookup could copy ids from the CPU, but the fake takes the result's device from them.
    if not (arrays := weight._matrices.arrays_for(ids)).holds(ids):
        raise QpackError(f"ids is on {ids.device}; it must be {arrays.description}")
    return weight._look_up(ids, dtype)


def _fake_topk(_: object, x: Tensor, k: int) -> tuple[Tensor, Tensor]:
    shape = (*x.shape[:-1], k)
    return x.new_empty(shape, dtype=torch.float32), x.new_empty(shape, dtype=torch.int64)


matmul = define(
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
    lambda shape, x, _, norm, __, *rest: x.new_empty(fused_ops.check(x, shape[0], norm, *rest)),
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
argmax = define(
    "argmax",
    "Tensor x",
    "Tensor",
    StoredWeight.argmax,
    lambda _, x: x.new_empty(x.shape[:-1], dtype=torch.int64),
)
topk = define(
    "topk",
    "Tensor x, int k",
    "(Tensor, Tensor)",
    # An operator's results must have the strides that its fake gives.
    lambda weight, x, k: tuple(result.contiguous() for result in weight.topk(x, k)),
    _fake_topk,
)


def _matmul_backward(ctx: Any, grad: Tensor) -> tuple[Any, ...]:
    wants_x, wants_bias = ctx.needs_input_grad[2:]
    x_grad = matmul_transposed(ctx.saved_tensors, ctx.storage, grad) if wants_x else None
    return *ctx.no_grads, x_grad, grad.sum_to_size(grad.shape[-1]) if wants_bias else None


def _matmul_transposed_backward(ctx: Any, grad: Tensor) -> tuple[Any, ...]:
    return *ctx.no_grads, matmul(ctx.saved_tensors, ctx.storage, grad, None)


torch.library.register_autograd(matmul, _matmul_backward, setup_context=keep_weight, lib=library)
torch.library.register_autograd(
    matmul_transposed, _matmul_transposed_backward, setup_context=keep_weight, lib=library
)
