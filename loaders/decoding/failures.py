"""The errors of a model that has loaded and then cannot run."""

from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np

from qpack.format_spec.base.errors import DeviceError, QpackError, option, printable
from qpack.loaders.core.model import Model
from qpack.loaders.engine.tensors import host_values


class NotFiniteError(QpackError):
    """A model's logits hold NaN or infinity."""


class NoMemoryError(DeviceError):
    """The arguments are advice on how to need less, and the allocator's own words."""

    def __str__(self) -> str:
        advice, cause = self.args
        return printable(
            f"not enough memory for the KV cache and the activations; {advice} or take a smaller "
            f"model. {cause}"
        )


@contextmanager
def explaining_memory_errors(advice: str = "shorten the text") -> Iterator[None]:
    """An outer `advice` replaces an inner one."""
    try:
        yield
    except NoMemoryError as error:
        raise NoMemoryError(advice, error.args[1]) from None
    except MemoryError as error:
        raise NoMemoryError(advice, str(error)) from None


def not_finite(weights: Model, dtype: str) -> NotFiniteError:
    """The error for the engine's logits that are not finite, with its likeliest cause."""
    vectors = (weight for weight in weights.values() if len(weight.shape) == 1)
    damaged = [vector.name for vector in vectors if not np.isfinite(host_values(vector)).all()]
    if damaged:
        cause = f"tensor {damaged[0]!r} holds NaN or infinity"
    elif dtype == "float16":
        cause = f"the activations may overflow float16, so try {option('dtype', 'bfloat16')}"
    elif weights.report.activations == "int8":
        cause = f"the KV cache may overflow float16, so try {option('activations', 'exact')}"
    else:
        cause = "the file's weights may be damaged"
    return NotFiniteError(f"the model's logits are not finite: {cause}")
