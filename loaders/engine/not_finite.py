"""Logits that are not finite, from the engine or from a transformers model."""

import math

import numpy as np

from qpack.format_spec.base.errors import QpackError, option
from qpack.loaders.core.model import Model
from qpack.loaders.operators.base import Floats
from .tensors import host_values


class NotFiniteError(QpackError):
    """A model's logits hold NaN or infinity."""


def are_finite(logits: Floats) -> bool:
    """For one token's logits, faster than `np.isfinite`. NaN counts as the largest."""
    return math.isfinite(logits[logits.argmax()]) and math.isfinite(logits[logits.argmin()])


def not_finite(weights: Model, dtype: str) -> NotFiniteError:
    """It names the likeliest cause. `dtype` is that of the activations."""
    vectors = (weight for weight in weights.values() if len(weight.shape) == 1)
    damaged = [vector.name for vector in vectors if not np.isfinite(host_values(vector)).all()]
    if damaged:
        cause = f"tensor {damaged[0]!r} holds NaN or infinity"
    elif dtype == "float16":
        cause = f"the activations may overflow float16, so try {option('dtype', 'bfloat16')}"
    else:
        cause = "the file's weights may be damaged"
    return NotFiniteError(f"the model's logits are not finite: {cause}")
