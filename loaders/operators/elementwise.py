"""Operators that take each token, or each of its heads, by itself."""

import math
from dataclasses import dataclass

import numpy as np

from .activations import Activation, activate, softmax
from .base import Floats, FusedOperator, Ids, Operator

# Fixed in Inkling, beside the epsilon of its norms that have weights.
EPSILON = 1e-6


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
    """out = (norm(x) + residual) * scale, along the last axis. `out` may be either input.

    The norm's weights may have a row for each head.
    """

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
    """out = activation(x * input_scale) * factor * scale + residual. `out` may be any input.

    The last axis of `x` or of `factor` may have a single number, which is then broadcast.
    """

    x: Floats
    out: Floats
    activation: Activation | None = None
    factor: Floats | None = None
    scale: float = 1.0
    residual: Floats | None = None
    input_scale: float = 1.0

    def run_in_numpy(self) -> None:
        y = activate(self.activation, self.x * self.input_scale) * self.scale
        if self.factor is not None:
            y = y * self.factor
        self.out[...] = y if self.residual is None else y + self.residual


@dataclass(frozen=True, eq=False)
class GatedNormalize(FusedOperator):
    """x = norm(x) * activation(gate), along the last axis."""

    x: Floats
    norm: Norm
    gate: Floats
    activation: Activation = "silu"

    def parts(self) -> list[Operator]:
        gating = Pointwise(self.gate, self.x, self.activation, factor=self.x)
        return [Normalize(self.x, self.norm, self.x), gating]


@dataclass(frozen=True, eq=False)
class Dot(Operator):
    """out[token, 0] = x[token] @ vector: a matmul of one row. The buffers are contiguous.

    `vector` may also have a row for each token.
    """

    x: Floats
    vector: Floats
    out: Floats

    def run_in_numpy(self) -> None:
        self.out[:, 0] = np.vecdot(self.x, self.vector)


@dataclass(frozen=True, eq=False)
class ClipLength(Operator):
    """Multiplies each head by its row of `weights`, and shortens it to a length of at most `limit`.

    It works in place. `factors` has one more multiplier for each token.
    """

    x: Floats
    limit: float
    weights: Floats | None = None
    factors: Floats | None = None

    def run_in_numpy(self) -> None:
        y = self.x if self.weights is None else self.x * self.weights
        lengths = np.linalg.norm(y, axis=-1, keepdims=True)
        y = y * np.minimum(self.limit / (lengths + EPSILON), 1)
        self.x[...] = y if self.factors is None else y * self.factors[:, None]


@dataclass(frozen=True, eq=False)
class MixResiduals(Operator):
    """Attention over depth: out[token, i] is what `queries[i]` draws from the token's `states`.

    Those are normalized without weights, and are both the keys and the values.
    """

    states: Floats
    queries: Floats
    out: Floats

    def run_in_numpy(self) -> None:
        width = self.states.shape[2]
        states = Norm(np.ones(width, np.float32), EPSILON).apply(self.states)
        self.out[...] = softmax(self.queries @ states.swapaxes(1, 2) / math.sqrt(width)) @ states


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
