"""Modules for matrices that have a second scale in a tensor beside them, as NVIDIA's FP4 has.

The scale is about 1e-4, so the product before it would overflow float16. It is therefore taken in
float32, and the scale, the bias and any activation follow in torch.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from qpack.loaders.core.backend import Routing
from qpack.loaders.core.weight import FusedWeight, Weight, fuse, members_of
from . import fused_ops, ops
from .experts import Experts, RoutedLinear
from .modules import Linear, autocast, frozen, wants_gradient
from .parallel import ColumnParallelLinear, RowParallelLinear
from .registration import define

_wide_matmul = define(
    "wide_matmul",
    "Tensor x",
    "Tensor",
    lambda weight, x: weight.matmul(x, dtype=torch.float32),
    lambda shape, x: x.new_empty((*x.shape[:-1], shape[0]), dtype=torch.float32),
)
_wide_routed_matmul = define(
    "wide_routed_matmul",
    "Tensor x, Tensor ids, int first, int total",
    "Tensor",
    lambda weight, x, *routing: weight._route(x, None, None, torch.float32, Routing(*routing)),
    lambda shape, x, ids, *_: x.new_empty((*ids.shape, shape[1]), dtype=torch.float32),
)


class LoadedMatrix(NamedTuple):
    """A matrix or a layer's experts, with all that the file adds to its product.

    There is a scale for each row, or for experts, (all ranks' experts, tensors that are fused).
    """

    weight: Weight | FusedWeight
    bias: Tensor | None
    scales: Tensor | None

    @classmethod
    def of(cls, module: Linear) -> "LoadedMatrix":
        return cls(module.qpack, module.bias, getattr(module, "scales", None))


class ScaledLinear(Linear):
    """`x @ weight.T * scales + bias`. `linear` builds it."""

    # Not a buffer, which `model.half()` would round.
    scales: Tensor

    def argmax(self, x: Tensor) -> Tensor:
        return self.forward(x).argmax(-1)

    def topk(self, x: Tensor, k: int) -> tuple[Tensor, Tensor]:
        values, ids = self.forward(x).detach().float().topk(k)
        return values, ids

    def _multiply(self, x: Tensor, bias: Tensor | None) -> Tensor:
        x = self._input(x)
        if wants_gradient(x):
            y: Tensor = ops.matmul(*self._stored(), x.float(), None)
        else:
            y = _wide_matmul(*self._stored(), x)
        y = y * self.scales
        return (y if bias is None else y + bias).to(x.dtype)


class ScaledColumnParallelLinear(ScaledLinear, ColumnParallelLinear):
    pass


class ScaledRowParallelLinear(ScaledLinear, RowParallelLinear):
    pass


_WITH_SCALES: dict[type[Linear], type[ScaledLinear]] = {
    Linear: ScaledLinear,
    ColumnParallelLinear: ScaledColumnParallelLinear,
    RowParallelLinear: ScaledRowParallelLinear,
}


class ScaledRoutedLinear(RoutedLinear):
    def __init__(self, unscaled: RoutedLinear, scales: Tensor) -> None:
        super().__init__(unscaled.qpack)
        self.scales = scales
        bias = unscaled.bias
        if bias is not None:
            # The experts of other ranks must give zero here.
            after = self._total - self._first - len(bias)
            bias = frozen(nn.functional.pad(bias, (0, 0, self._first, after)))
        self.scaled_bias = bias

    def forward(
        self, x: Tensor, experts: Tensor, gate: str | None = None, factors: Tensor | None = None
    ) -> Tensor:
        x = autocast(x)
        if wants_gradient(x):
            with torch.autocast(x.device.type, enabled=False):
                y = super().forward(x.float(), experts)
        else:
            y = _wide_routed_matmul(*self._stored(), x, experts, self._first, self._total)
        by_tensor = torch.unflatten(y, -1, (self.scales.shape[1], -1))
        y = (by_tensor * self.scales[experts, :, None]).flatten(-2)
        if self.scaled_bias is not None:
            y = y + self.scaled_bias[experts]
        y = fused_ops.epilogue(y, gate, None)
        return (y if factors is None else y * factors[..., None]).to(x.dtype)


def linear(matrix: LoadedMatrix, kind: type[Linear] = Linear, **options: object) -> Linear:
    """A module of this `kind`, or of its subclass that applies the scales."""
    if matrix.scales is None:
        return kind(matrix.weight, matrix.bias, **options)
    module = _WITH_SCALES[kind](matrix.weight, matrix.bias, **options)
    module.scales = matrix.scales
    return module


def experts_of(
    gate_up: LoadedMatrix, down: LoadedMatrix, gate: str, kind: Callable[..., Experts] = Experts
) -> Experts:
    """An MoE layer of this `kind`, which applies both matrices' biases and scales."""
    assert isinstance(down.weight, Weight)
    experts = kind(
        gate_up.weight, down.weight, gate=gate, gate_up_bias=gate_up.bias, down_bias=down.bias
    )
    for name, matrix in {"gate_up": gate_up, "down": down}.items():
        if matrix.scales is not None:
            setattr(experts, name, ScaledRoutedLinear(getattr(experts, name), matrix.scales))
    return experts


def joined(members: Sequence[Linear]) -> Linear:
    """One Linear that has the rows of these, with their biases and scales."""

    def concatenated(name: str, absent: float) -> Tensor | None:
        parts: list[Tensor | None] = [getattr(member, name, None) for member in members]
        example = next((part for part in parts if part is not None), None)
        if example is None:
            return None
        return torch.cat(
            [
                example.new_full((member.out_features,), absent) if part is None else part
                for member, part in zip(members, parts, strict=True)
            ]
        )

    weight = fuse(weight for member in members for weight in members_of(member.qpack))
    return linear(LoadedMatrix(weight, concatenated("bias", 0), concatenated("scales", 1)))
