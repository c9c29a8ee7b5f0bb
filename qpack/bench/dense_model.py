"""Dequantize a model into ordinary dense matrices, as a baseline."""

from typing import Any

import torch
from torch import nn

from qpack.loaders.core.weight import FusedWeight, Weight
from qpack.loaders.torch.modules import Embedding, Linear, frozen


def expand_in_place(model: Any) -> None:
    """Replace the quantized modules with dense ones and free them, keeping fusion and tying."""
    matrices: dict[str, nn.Parameter] = {}
    for name, _ in list(model.named_modules()):
        module = model.get_submodule(name)
        if isinstance(module, Linear | Embedding):
            weight = module.qpack
            if weight.name not in matrices:
                matrices[weight.name] = frozen(_values(weight, model.dtype))
            dense: nn.Module
            if isinstance(module, Linear):
                dense = nn.Linear(module.in_features, module.out_features, device="meta")
                dense.register_parameter("bias", module.bias)
            else:
                dense = nn.Embedding(module.num_embeddings, module.embedding_dim, device="meta")
            dense.weight = matrices[weight.name]
            model.set_submodule(name, dense)
    model.qpack.close()


def _values(weight: Weight | FusedWeight, dtype: torch.dtype) -> Any:
    if isinstance(weight, Weight):
        return weight.dequantize(dtype)
    return torch.cat([member.dequantize(dtype) for member in weight.weights])
