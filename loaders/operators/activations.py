"""Activation functions, in NumPy."""

import math
from typing import Literal, TypeAlias

import numpy as np

from .base import Floats

Activation: TypeAlias = Literal["silu", "gelu_tanh", "sigmoid", "tanh", "sigmoid_of_root"]
# How a gated feed-forward joins the two halves of its first product.
Gate: TypeAlias = Literal["silu", "gelu_tanh", "swiglu_oai"]

# gpt-oss's SwiGLU clamps both halves at this limit, and sharpens its sigmoid by this factor.
_OAI_LIMIT = 7
_OAI_SHARPNESS = 1.702
# The least number whose root "sigmoid_of_root" takes.
_LEAST_SQUARE = 1e-6


def activate(activation: Activation | None, x: Floats) -> Floats:
    match activation:
        case "silu":
            return x * activate("sigmoid", x)
        case "gelu_tanh":
            return x * activate("sigmoid", math.sqrt(8 / math.pi) * x * (1 + 0.044715 * x * x))
        case "sigmoid":
            shares: Floats = 1 / (1 + np.exp(-x))
            return shares
        case "tanh":
            return np.tanh(x)
        case "sigmoid_of_root":
            return activate("sigmoid", np.sign(x) * np.sqrt(np.maximum(np.abs(x), _LEAST_SQUARE)))
    return x


def apply_gate(gate: Gate | None, product: Floats) -> Floats:
    if gate is None:
        return product
    gating, up = np.split(product, 2, -1)
    if gate != "swiglu_oai":
        return activate(gate, gating) * up
    gating = np.minimum(gating, _OAI_LIMIT)
    up = np.clip(up, -_OAI_LIMIT, _OAI_LIMIT)
    return gating * activate("sigmoid", _OAI_SHARPNESS * gating) * (up + 1)


def softmax(scores: Floats) -> Floats:
    powers = np.exp(scores - scores.max(-1, keepdims=True))
    weights: Floats = powers / powers.sum(-1, keepdims=True)
    return weights
