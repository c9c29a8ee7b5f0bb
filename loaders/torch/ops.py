"""A weight's operations as torch operators, which torch.compile and autograd can see.

They use `Library.define`, since `torch.library.custom_op` costs several times as much a call.
"""

import itertools
import weakref
from typing import Any, NoReturn, Self

import torch
from torch import Tensor

from qpack.format_spec.base.errors import QpackError
from ..weight import FusedWeight, Weight, members_of

# The backward pass expands this many weights at a time: 32 MiB in float16.
_WEIGHTS_AT_ONCE = 1 << 24


class Handle:
    """An operator takes only tensors and numbers, so it finds its weight by `number`."""

    def __init__(self, weight: Weight | FusedWeight) -> None:
        self.weight, self.number = weight, next(_numbers)
        _handles[self.number] = self

    def __deepcopy__(self, _: object) -> Self:
        """Weights never change, so copies of a module share them."""
        return self

    def __reduce__(self) -> NoReturn:
        raise QpackError(f"{self.weight.name!r} cannot be pickled; load its file again instead")


_numbers = itertools.count()
_handles: weakref.WeakValueDictionary[int, Handle] = weakref.WeakValueDictionary()


def _weight(number: int) -> Any:
    if (handle := _handles.get(number)) is None:
        raise QpackError("this graph was made from a qpack module that no longer exists")
    return handle.weight


# Sizes are arguments, and not looked up: compiled graphs are cached on disk by their arguments,
# and in another process the same number is another weight.


def _matmul(x: Tensor, bias: Tensor | None, number: int, rows: int) -> Any:
    return _weight(number).matmul(x, bias)


def _fake_matmul(x: Tensor, bias: Tensor | None, number: int, rows: int) -> Tensor:
    return x.new_empty((*x.shape[:-1], rows))


def _matmul_transposed(y: Tensor, number: int, cols: int) -> Tensor:
    """`y @ w`. Kernels only sum along rows, so this expands the weight a slice at a time."""
    members = members_of(_weight(number))
    step = max(1, _WEIGHTS_AT_ONCE // max(cols, 1))
    total = y.new_zeros((*y.shape[:-1], cols), dtype=torch.float32)
    shares = torch.split(y, [member.shape[0] for member in members], -1)
    for member, own in zip(members, shares, strict=True):
        dtype = torch.float32 if y.dtype == torch.float16 and not member._fits_float16 else y.dtype
        for first in range(0, member.shape[0], step):
            rows = slice(first, first + step)
            total += own[..., rows].to(dtype) @ member.dequantize(dtype, rows=rows)
    return total.to(y.dtype)


def _fake_matmul_transposed(y: Tensor, number: int, cols: int) -> Tensor:
    return y.new_empty((*y.shape[:-1], cols))


def _rows(ids: Tensor, number: int, cols: int, dtype: torch.dtype) -> Any:
    weight = _weight(number)
    # The loader would copy ids from the CPU, but the fake below must name the result's device.
    if ids.device != torch.device(weight.device):
        raise QpackError(f"ids is on {ids.device}, but {weight.name!r} is on {weight.device}")
    return weight.rows(ids, dtype)


def _fake_rows(ids: Tensor, number: int, cols: int, dtype: torch.dtype) -> Tensor:
    return ids.new_empty((*ids.shape, cols), dtype=dtype)


def _argmax(x: Tensor, number: int) -> Any:
    return _weight(number).argmax(x)


def _fake_argmax(x: Tensor, number: int) -> Tensor:
    return x.new_empty(x.shape[:-1], dtype=torch.int64)


def _topk(x: Tensor, number: int, k: int) -> Any:
    # An operator's results must start their storage and have the strides that its fake gives.
    return tuple(result.contiguous() for result in _weight(number).topk(x, k))


def _fake_topk(x: Tensor, number: int, k: int) -> tuple[Tensor, Tensor]:
    shape = (*x.shape[:-1], k)
    return x.new_empty(shape, dtype=torch.float32), x.new_empty(shape, dtype=torch.int64)


_library: Any = torch.library.Library("qpack", "DEF")  # type: ignore[no-untyped-call]


def _define(name: str, signature: str, real: Any, fake: Any) -> Any:
    _library.define(name + signature, tags=[torch.Tag.pt2_compliant_tag])
    _library.impl(name, real, "CompositeExplicitAutograd")
    torch.library.register_fake(f"qpack::{name}", fake, lib=_library)
    return getattr(torch.ops.qpack, name).default


matmul = _define(
    "matmul", "(Tensor x, Tensor? bias, int number, int rows) -> Tensor", _matmul, _fake_matmul
)
matmul_transposed = _define(
    "matmul_transposed",
    "(Tensor y, int number, int cols) -> Tensor",
    _matmul_transposed,
    _fake_matmul_transposed,
)
rows = _define(
    "rows", "(Tensor ids, int number, int cols, ScalarType dtype) -> Tensor", _rows, _fake_rows
)
argmax = _define("argmax", "(Tensor x, int number) -> Tensor", _argmax, _fake_argmax)
topk = _define("topk", "(Tensor x, int number, int k) -> (Tensor, Tensor)", _topk, _fake_topk)


def _keep_weight(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    """Holding the handle lets a gradient be taken after its module has gone."""
    ctx.handle, ctx.width = _handles[inputs[-2]], inputs[0].shape[-1]


def _matmul_backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    wants_x, wants_bias = ctx.needs_input_grad[:2]
    x_grad = matmul_transposed(grad, ctx.handle.number, int(ctx.width)) if wants_x else None
    bias_grad = grad.sum_to_size(grad.shape[-1]) if wants_bias else None
    return x_grad, bias_grad, None, None


def _matmul_transposed_backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    return matmul(grad, None, ctx.handle.number, int(ctx.width)), None, None


torch.library.register_autograd(matmul, _matmul_backward, setup_context=_keep_weight, lib=_library)
torch.library.register_autograd(
    matmul_transposed, _matmul_transposed_backward, setup_context=_keep_weight, lib=_library
)
