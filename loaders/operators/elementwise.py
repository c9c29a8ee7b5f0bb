"""Operators that take each token, or each of its heads, by itself."""

from dataclasses import dataclass

import numpy as np

from .activations import Activation, activate
from .base import Floats, FusedOperator, Ids, Operator


@dataclass(frozen=True, eq=False)
class Norm:
    """An RMSNorm's parameters, or with a `bias` a LayerNorm's."""

    weights: Floats
    epsilon: float
    bias: Floats | None = None

    def apply(self, x: Floats) -> Floats:
        if self.bias is not None:
            x = x - x.mean(-1, keepdims=True)
        y: Floats = x / np.sqrt((x * x).mean(-1, keepdims=True) + self.epsilon) * self.weights
        return y if self.bias is None else y + self.bias


@dataclass(frozen=True, eq=False)
class Normalize(Operator):
    """out = (norm(x) + residual) * scale, along the last axis. `out` may be either input."""

    x: Floats
    norm: Norm
    out: Floats
    residual: Floats | None = None
    scale: float = 1.0

    def run_in_numpy(self) -> None:
        y = self.norm.apply(self.x)
        if self.residual is not None:
            y += self.residual
        self.out[...] = y * self.scale


@dataclass(frozen=True, eq=False)
class Pointwise(Operator):
    """out = activation(x) * factor * scale + residual. `out` may be any of the inputs.

    The last axis of `x` or of `factor` may have a single number, which is then broadcast.
    """

    x: Floats
    out: Floats
    activation: Activation | None = None
    factor: Floats | None = None
    scale: float = 1.0
    residual: Floats | None = None

    def run_in_numpy(self) -> None:
        y = activate(self.activation, self.x) * self.scale
        if self.factor is not None:
            y = y * self.factor
        self.out[...] = y if self.residual is None else y + self.residual


@dataclass(frozen=True, eq=False)
class GatedNormalize(FusedOperator):
    """x = norm(x) * silu(gate), along the last axis."""

    x: Floats
    norm: Norm
    gate: Floats

    def parts(self) -> list[Operator]:
        gating = Pointwise(self.gate, self.x, "silu", factor=self.x)
        return [Normalize(self.x, self.norm, self.x), gating]


@dataclass(frozen=True, eq=False)
class Dot(Operator):
    """out[token, 0] = x[token] @ vector: a matmul of one row. The buffers are contiguous."""

    x: Floats
    vector: Floats
    out: Floats

    def run_in_numpy(self) -> None:
        self.out[:, 0] = self.x @ self.vector


@dataclass(frozen=True, eq=False)
class KeepRows(Operator):
    """Moves the rows `ids`, which ascend, to the start of the contiguous buffer `x`."""

    x: Floats
    ids: Ids

    def run_in_numpy(self) -> None:
        self.x[: len(self.ids)] = self.x[self.ids]


@dataclass(frozen=True, eq=False)
class Argmax(Operator):
    """Each token's largest logit, and its lowest id. NaN counts as the largest."""

    logits: Floats
    ids: Ids
    largest: Floats

    def run_in_numpy(self) -> None:
        self.ids[...] = self.logits.argmax(-1)
        self.largest[...] = self.logits[np.arange(len(self.ids)), self.ids]
