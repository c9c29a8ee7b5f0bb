"""Overrides for the transformers model methods that would overlook quantized weights."""

import math
from typing import Any, NoReturn

from torch import nn

from qpack.format_spec.base.errors import QpackError
from qpack.loaders.core.weight import members_of
from qpack.loaders.torch.modules import Embedding, Quantized
from qpack.loaders.torch.overrides import Override
from .placeholders import Placeholders


def override_methods(model: Any) -> None:
    for method in (num_parameters, resize_token_embeddings, save_pretrained):
        setattr(model, method.__name__, Override(model, method))


def num_parameters(
    model: Any, only_trainable: bool = False, exclude_embeddings: bool = False
) -> int:
    modules = [module for module in model.modules() if isinstance(module, Quantized)]
    weights = {weight for module in modules for weight in members_of(module.qpack)}
    if exclude_embeddings:
        weights -= {module.qpack for module in modules if isinstance(module, Embedding)}
    quantized = 0 if only_trainable else sum(math.prod(weight.shape) for weight in weights)
    placeholders = (
        0
        if only_trainable
        else sum(module.counted() for module in model.modules() if isinstance(module, Placeholders))
    )
    return int(
        quantized
        - placeholders
        + type(model).num_parameters(model, only_trainable, exclude_embeddings)
    )


def resize_token_embeddings(
    model: Any,
    new_num_tokens: int | None = None,
    pad_to_multiple_of: int | None = None,
    *_: Any,
    **__: Any,
) -> nn.Module:
    size = model.config.vocab_size
    if new_num_tokens not in (None, size) or size % (pad_to_multiple_of or 1):
        raise QpackError(f"the embedding is quantized, so it keeps its {size:,} rows")
    table: nn.Module = model.get_input_embeddings()
    return table


def save_pretrained(*_: object, **__: object) -> NoReturn:
    raise QpackError("save_pretrained would leave out the quantized weights; keep the file instead")
