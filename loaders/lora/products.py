"""Turns an operator whose weight is adapted into ordinary ones, which every backend can run."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from qpack.loaders.operators.activations import Gate
from qpack.loaders.operators.base import Floats, FusedOperator, Operator
from qpack.loaders.operators.elementwise import Pointwise
from qpack.loaders.operators.matmul import Linear, Matmul, RoutedMatmul, Rows
from .weights import AdaptedWeight

# Gives a contiguous buffer of activations with this shape, which lasts while the operators run.
NewBuffer = Callable[..., Floats]


def with_adapter(operator: Operator, buffer: NewBuffer) -> list[Operator]:
    """The operators that also apply the adapter. With none, that is the operator itself."""
    match operator:
        case Rows(table=AdaptedWeight() as weight):
            return _rows(operator, weight, buffer)
        case Matmul(linear=Linear(weight=AdaptedWeight() as weight)):
            return _matmul(operator, weight, buffer)
        case RoutedMatmul(linear=Linear(weight=AdaptedWeight() as weight)):
            return _routed_matmul(operator, weight, buffer)
        case FusedOperator():
            parts = operator.parts()
            adapted = [new for part in parts for new in with_adapter(part, buffer)]
            return [operator] if len(adapted) == len(parts) else adapted
    return [operator]


def _rows(lookup: Rows, weight: AdaptedWeight, buffer: NewBuffer) -> list[Operator]:
    table = weight.parts["first"]
    ranks = buffer(len(lookup.out), table.shape[-1])
    update = Matmul(Linear(weight.parts["second"]), ranks, lookup.out, residual=lookup.out)
    return [lookup, Rows(table, lookup.ids, ranks), update]


def _matmul(matmul: Matmul, weight: AdaptedWeight, buffer: NewBuffer) -> list[Operator]:
    """The update comes first, so that the model's own matmul adds it as a residual."""
    first, second = _linears(matmul.linear, weight)
    tokens = len(matmul.x)
    ranks = buffer(tokens, first.output_size())
    to_ranks = Matmul(first, matmul.x, ranks, matmul.norm)
    if matmul.gate is None:
        update = Matmul(second, ranks, matmul.out, scale=matmul.scale, residual=matmul.residual)
        return [to_ranks, update, replace(matmul, residual=matmul.out)]
    assert matmul.scale == 1 and matmul.residual is None
    product = buffer(tokens, matmul.linear.output_size())
    own = replace(matmul, out=product, gate=None, residual=product)
    gating = _gating(matmul.gate, product, matmul.out, weight, buffer)
    return [to_ranks, Matmul(second, ranks, product), own, *gating]


def _routed_matmul(
    matmul: RoutedMatmul, weight: AdaptedWeight, buffer: NewBuffer
) -> list[Operator]:
    first, second = _linears(matmul.linear, weight)
    ids = matmul.ids
    ranks = buffer(*ids.shape, first.output_size())
    update = buffer(*ids.shape, matmul.linear.output_size())
    product = matmul.out if matmul.gate is None else buffer(*update.shape)
    operators: list[Operator] = [
        RoutedMatmul(first, matmul.x, ids, ranks),
        RoutedMatmul(second, ranks, ids, update, weights=matmul.weights),
        replace(matmul, out=product, gate=None),
        Pointwise(update, product, residual=product),
    ]
    if matmul.gate is None:
        return operators
    assert matmul.weights is None
    return operators + _gating(matmul.gate, product, matmul.out, weight, buffer)


def _linears(linear: Linear, weight: AdaptedWeight) -> tuple[Linear, Linear]:
    scales = linear.scales if linear.has_trained_scales else None
    return Linear(weight.parts["first"]), Linear(weight.parts["second"], scales=scales)


def _gating(
    gate: Gate, product: Floats, out: Floats, weight: AdaptedWeight, buffer: NewBuffer
) -> list[Operator]:
    gating, up = np.split(product, 2, -1)
    if gate != "swiglu_oai":
        return [Pointwise(gating, out, gate, factor=up)]
    # Only a matmul applies this gate. So short runs of the two halves are put side by side, and
    # multiplied by a small identity matrix.
    identity = weight.parts["identity"]
    run = identity.shape[-1] // 2
    rows = out.size // out.shape[-1]
    runs = buffer(rows, out.shape[-1] // run, 2 * run)
    return [
        Pointwise(gating.reshape(rows, -1, run), runs[..., :run]),
        Pointwise(up.reshape(rows, -1, run), runs[..., run:]),
        Matmul(Linear(identity), runs.reshape(-1, 2 * run), out.reshape(-1, run), gate=gate),
    ]
