"""Overrides for the transformers model methods that would overlook quantized weights."""

import math
from typing import NoReturn

from torch import nn
from transformers import PreTrainedModel

from qpack.format_spec.base.errors import QpackError
from qpack.loaders.core.weight import members_of
from qpack.loaders.torch.modules import Embedding, Quantized
from qpack.loaders.torch.overrides import override
from .placeholders import Placeholders


def override_methods(model: PreTrainedModel) -> None:
    override(model, "num_parameters", num_parameters)
    override(model, "resize_token_embeddings", resize_token_embeddings)
    override(model, "save_pretrained", save_pretrained)


def num_parameters(
    model: PreTrainedModel, only_trainable: bool = False, exclude_embeddings: bool = False
) -> int:
    count = type(model).num_parameters(model, only_trainable, exclude_embeddings)
    if only_trainable:
        return count
    modules = [module for module in model.modules() if isinstance(module, Quantized)]
    weights = {weight for module in modules for weight in members_of(module.qpack)}
    if exclude_embeddings:
        weights -= {module.qpack for module in modules if isinstance(module, Embedding)}
    quantized = sum(math.prod(weight.shape) for weight in weights)
    placeholders = [module for module in model.modules() if isinstance(module, Placeholders)]
    return count + quantized - sum(module.counted() for module in placeholders)


def resize_token_embeddings(
    model: PreTrainedModel,
    /,
    new_num_tokens: int | None = None,
    pad_to_multiple_of: int | None = None,
    *_: object,
    **__: object,
) -> nn.Module:
    size = model.config.vocab_size
    if new_num_tokens not in (None, size) or size % (pad_to_multiple_of or 1):
        raise QpackError(f"the embedding is quantized, so it keeps its {size:,} rows")
    table: nn.Module = model.get_input_embeddings()
    return table


def save_pretrained(*_: object, **__: object) -> NoReturn:
    raise QpackError("save_pretrained would leave out the quantized weights; keep the file instead")
