"""The methods of a transformers model that would otherwise overlook its quantized weights."""

import math
from functools import partial
from typing import Any, NoReturn

from torch import nn

from qpack.format_spec.base.errors import QpackError
from ..torch.experts import Experts
from ..torch.modules import Embedding, Quantized
from ..torch.overrides import Override
from ..weight import members_of
from .router import Router


def override_methods(model: Any) -> None:
    for method in (num_parameters, resize_token_embeddings, save_pretrained):
        setattr(model, method.__name__, Override(model, method))
    for module in model.modules():
        if isinstance(module, Experts | Router):
            module.register_load_state_dict_pre_hook(partial(_refuse_adapters, ""))  # type: ignore[no-untyped-call]
        elif hasattr(module, "k_b_proj"):
            module.register_load_state_dict_pre_hook(partial(_refuse_adapters, "kv_b_proj."))


def _refuse_adapters(child: str, _: nn.Module, state: Any, prefix: str, *__: Any) -> None:
    """PEFT finds nothing to adapt there, and would load the rest of the adapter without it."""
    if any(key.startswith(prefix + child) and ".lora_" in key for key in state):
        raise QpackError(
            f"the adapter changes {(prefix + child).rstrip('.')!r}, but quantized experts, routers "
            "and kv_b_proj take no adapters"
        )


def num_parameters(
    model: Any, only_trainable: bool = False, exclude_embeddings: bool = False
) -> int:
    modules = [module for module in model.modules() if isinstance(module, Quantized)]
    weights = {weight for module in modules for weight in members_of(module.qpack)}
    if exclude_embeddings:
        weights -= {module.qpack for module in modules if isinstance(module, Embedding)}
    quantized = 0 if only_trainable else sum(math.prod(weight.shape) for weight in weights)
    return int(quantized + type(model).num_parameters(model, only_trainable, exclude_embeddings))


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
