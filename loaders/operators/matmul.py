"""The operators that read the model's matrices. All their buffers are contiguous."""

from dataclasses import dataclass

import numpy as np

from qpack.loaders.core.weight import FusedWeight
from .activations import Gate, apply_gate
from .base import Floats, Ids, Operator
from .elementwise import Norm


@dataclass(frozen=True, eq=False)
class Linear:
    """Matrices that share their input, or stacks of experts: x @ weight.T * scales + bias.

    `bias` is shaped [expert, row], and the second `scales` [matrix, expert]. An ordinary matrix
    counts as one expert. Scales that were trained, and are no part of how the weights are stored,
    also multiply what an adapter adds.
    """

    weight: FusedWeight
    bias: Floats | None = None
    scales: Floats | None = None
    has_trained_scales: bool = False

    def output_size(self, gate: Gate | None = None) -> int:
        rows = self.weight.shape[-2]
        return rows if gate is None else rows // 2

    def apply(self, x: Floats, ids: Ids | None = None) -> Floats:
        """With the experts `ids`, if it has any. The weight multiplies on its own device."""
        arrays = self.weight._backend.arrays_for(None)
        product = arrays.to_float32(
            self.weight.matmul(arrays.from_numpy(x, "float32"), experts=ids)
        )
        experts = 0 if ids is None else ids
        if self.scales is not None:
            product *= np.repeat(self.scales.T[experts], self.weight.splits, -1)
        if self.bias is not None:
            product += self.bias[experts]
        return product


@dataclass(frozen=True, eq=False)
class Rows(Operator):
    """An embedding lookup: out = table[ids]."""

    table: FusedWeight
    ids: Ids
    out: Floats

    def run_in_numpy(self) -> None:
        self.out[...] = self.table.weights[0].rows(self.ids)


@dataclass(frozen=True, eq=False)
class Matmul(Operator):
    """out = gate(linear(norm(x))) * scale + residual, for an RMSNorm. `out` may be `residual`."""

    linear: Linear
    x: Floats
    out: Floats
    norm: Norm | None = None
    gate: Gate | None = None
    scale: float = 1.0
    residual: Floats | None = None

    def run_in_numpy(self) -> None:
        x = self.x if self.norm is None else self.norm.apply(self.x)
        y = apply_gate(self.gate, self.linear.apply(x)) * self.scale
        self.out[...] = y if self.residual is None else y + self.residual


@dataclass(frozen=True, eq=False)
class RoutedMatmul(Operator):
    """out[token, i] = gate(linear[ids[token, i]](x)) * weights[token, i].

    `x` has a row for each token, or for each of its experts.
    """

    linear: Linear
    x: Floats
    ids: Ids
    out: Floats
    gate: Gate | None = None
    weights: Floats | None = None

    def run_in_numpy(self) -> None:
        y = apply_gate(self.gate, self.linear.apply(self.x, self.ids))
        self.out[...] = y if self.weights is None else y * self.weights[..., None]
