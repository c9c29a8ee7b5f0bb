"""Registers an operation on a weight as a torch operator, which torch.compile and autograd can see.

It uses `Library.define`, since `torch.library.custom_op` costs several times as much per call.
"""

from collections.abc import Callable
from typing import Any, Protocol, TypeVar

import torch
from torch import Tensor

from .stored import StoredWeight, shape_of

library = torch.library.Library("qpack", "DEF")  # type: ignore[no-untyped-call]

_Result = TypeVar("_Result")


class WeightContext(Protocol):
    """Autograd's context of an operator on a weight, after `keep_weight`."""

    saved_tensors: tuple[Tensor, ...]
    needs_input_grad: tuple[bool, ...]
    storage: str
    # The gradients of the operator's first two arguments: the weight's tensors, and its JSON.
    no_grads: tuple[list[None], None]

    def save_for_backward(self, *tensors: Tensor) -> None: ...


def define(
    name: str,
    arguments: str,
    results: str,
    real: Callable[..., _Result],
    fake: Callable[..., _Result],
) -> Callable[..., _Result]:
    """Register an operator on a weight, which `real` gets as a StoredWeight, `fake` as a shape."""
    schema = f"{name}(Tensor[] weight, str storage, {arguments}) -> {results}"
    library.define(schema, tags=[torch.Tag.pt2_compliant_tag])  # type: ignore[no-untyped-call]
    library.impl(  # type: ignore[no-untyped-call]
        name,
        lambda weight, storage, *rest: real(StoredWeight.of(weight, storage), *rest),
        "CompositeExplicitAutograd",
    )
    torch.library.register_fake(
        f"qpack::{name}", lambda _, storage, *rest: fake(shape_of(storage), *rest), lib=library
    )
    operator: Callable[..., _Result] = getattr(torch.ops.qpack, name).default
    return operator


def define_gradient(
    name: str, backward: Callable[..., object], setup_context: Callable[..., None]
) -> None:
    torch.library.register_autograd(
        f"qpack::{name}", backward, setup_context=setup_context, lib=library
    )


def keep_weight(ctx: WeightContext, inputs: tuple[Any, ...], output: Tensor) -> None:
    """Keep an operator's weight for the backward pass."""
    tensors, storage = inputs[:2]
    ctx.save_for_backward(*tensors)
    ctx.storage = storage
    ctx.no_grads = ([None] * len(tensors), None)
