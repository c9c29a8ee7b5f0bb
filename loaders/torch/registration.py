"""Registers an operation on a weight as a torch operator, which torch.compile and autograd can see.

It uses `Library.define`, since `torch.library.custom_op` costs several times as much per call.
"""

from typing import Any

import torch
from torch import Tensor

from .stored import StoredWeight, shape_of

library: Any = torch.library.Library("qpack", "DEF")  # type: ignore[no-untyped-call]


def define(name: str, arguments: str, results: str, real: Any, fake: Any) -> Any:
    """Register an operator on a weight, which `real` gets as a StoredWeight, `fake` as a shape."""
    schema = f"{name}(Tensor[] weight, str storage, {arguments}) -> {results}"
    library.define(schema, tags=[torch.Tag.pt2_compliant_tag])
    library.impl(
        name,
        lambda weight, storage, *rest: real(StoredWeight.of(weight, storage), *rest),
        "CompositeExplicitAutograd",
    )
    torch.library.register_fake(
        f"qpack::{name}", lambda _, storage, *rest: fake(shape_of(storage), *rest), lib=library
    )
    return getattr(torch.ops.qpack, name).default


def keep_weight(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[0])
    ctx.storage, ctx.no_grads = inputs[1], ([None] * len(inputs[0]), None)
