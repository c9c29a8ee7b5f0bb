"""The error for logits that are not finite, from the engine or from a transformers model."""

import numpy as np

from qpack.format_spec.base.errors import QpackError, option
from qpack.loaders.core.model import Model
from .tensors import host_values


class NotFiniteError(QpackError):
    """A model's logits hold NaN or infinity."""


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
