"""Stops generation at logits that are not finite, from which it would pick tokens unawares."""

import weakref
from typing import Any

import torch
from torch import Tensor
from transformers import LogitsProcessor

from qpack.format_spec.base.errors import QpackError, option
from qpack.loaders.torch.overrides import Override
from .tracing import is_being_recorded


def not_finite(model: Any) -> QpackError:
    """The error for this model's logits that are not finite, with its likeliest cause."""
    vectors = (weight for weight in model.qpack.values() if len(weight.shape) == 1)
    damaged = [
        vector for vector in vectors if not vector.dequantize(torch.float32).isfinite().all()
    ]
    if damaged:
        cause = f"tensor {damaged[0].name!r} holds NaN or infinity"
    elif model.dtype == torch.float16:
        cause = f"the activations may overflow float16, so try {option('dtype', 'bfloat16')}"
    else:
        cause = "the file's weights may be damaged"
    return QpackError(f"the model's logits are not finite: {cause}")


def check_logits_in_generate(model: Any) -> None:
    """Both `generate` and `generate_batch` get their logits processors from this method."""
    model._get_logits_processor = Override(model, _get_logits_processor)


def _get_logits_processor(model: Any, *args: Any, **options: Any) -> Any:
    processors = type(model)._get_logits_processor(model, *args, **options)
    processors.insert(0, _RequireFinite(model))
    return processors


class _RequireFinite(LogitsProcessor):
    supports_continuous_batching = True

    def __init__(self, model: Any) -> None:
        self._model = weakref.ref(model)

    def __call__(self, input_ids: Tensor, scores: Any) -> Any:
        # NaN wins a maximum. Minus infinity only bars a token, unless every token has it.
        is_finite = scores.amax(-1).isfinite().all()
        if is_being_recorded(scores):
            torch._assert_async(is_finite, "the model's logits are not finite")
        elif not is_finite:
            raise not_finite(self._model())
        return scores
