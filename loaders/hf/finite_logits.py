"""Stops generation at logits that are not finite, from which it would pick tokens unawares."""

import weakref
from typing import Any, TypeVar

import torch
from torch import Tensor
from transformers import LogitsProcessor, LogitsProcessorList, PreTrainedModel

from qpack.format_spec.base.errors import QpackError
from qpack.loaders.core.arrays import dtype_name
from qpack.loaders.engine.not_finite import not_finite
from qpack.loaders.torch.overrides import override
from .tracing import is_being_recorded

_Scores = TypeVar("_Scores", bound=Tensor)


def not_finite_in(model: Any) -> QpackError:
    dtype = dtype_name(model.dtype)
    return not_finite(model.qpack, dtype)


def check_logits_in_generate(model: PreTrainedModel) -> None:
    """Both `generate` and `generate_batch` get their logits processors from this method."""
    override(model, "_get_logits_processor", _get_logits_processor)


def _get_logits_processor(model: Any, /, *args: object, **options: object) -> LogitsProcessorList:
    processors: LogitsProcessorList = type(model)._get_logits_processor(model, *args, **options)
    processors.insert(0, _RequireFinite(model))
    return processors


class _RequireFinite(LogitsProcessor):
    supports_continuous_batching = True

    def __init__(self, model: PreTrainedModel) -> None:
        self._model = weakref.ref(model)

    def __call__(self, input_ids: Tensor, scores: _Scores) -> _Scores:
        # NaN wins a maximum. Minus infinity only bars a token, unless every token has it.
        is_finite = scores.amax(-1).isfinite().all()
        if is_being_recorded(scores):
            torch._assert_async(is_finite, "the model's logits are not finite")
        elif not is_finite:
            raise not_finite_in(self._model())
        return scores
