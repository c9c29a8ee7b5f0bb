"""Fills the parameters and buffers that vLLM keeps unquantized: norms, routers and the like."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from vllm.model_executor.model_loader.weight_utils import default_weight_loader

from qpack.loaders.hf.parameters import Parameters
from qpack.loaders.models.header import Header
from qpack.loaders.models.tensor_map import Source

# vLLM's latent attention (MLA) multiplies by a dense copy of this matrix, however it is stored.
LATENT_EXPANSION = "kv_b_proj"
_QUANTIZED = ("matrix", "table", "experts", "heads")


def dense_sources(header: Header, model: Any, unclaimed: Mapping[str, Source]) -> dict[str, Source]:
    """Those of `unclaimed` that `fill` takes. Refuses a file that does not match the model."""
    places = _places(model)
    for name, source in unclaimed.items():
        # In vLLM's own layout a matrix may be transposed or interleaved, with the same shape.
        if source.kind in _QUANTIZED and not _place_of(name).endswith(
            f".{LATENT_EXPANSION}.weight"
        ):
            header.refuse(f"no layer of vLLM's model takes its matrix {source.tensors[0]!r}")
    found = {name: source for name, source in unclaimed.items() if _place_of(name) in places}
    filled = {places[_place_of(name)] for name in found}
    for name, parameter in model.named_parameters():
        if parameter.numel() and parameter not in filled:
            refuse_mismatch(header, name)
    return found


def refuse_mismatch(header: Header, parameter: str) -> None:
    header.refuse(f"it and vLLM's model do not agree on the parameter {parameter!r}")


@torch.no_grad()
def fill(header: Header, model: Any, parameters: Parameters) -> None:
    """Copy all of `parameters` into the model. vLLM's weight loaders take this rank's shard."""
    places = _places(model)
    while parameters.left:
        name, source = next(iter(parameters.left.items()))
        place = places[_place_of(name)]
        if source.kind == "heads":
            values = _expansion(header, parameters, name.rsplit(".", 2)[0])
        else:
            shape = (-1, *place.shape[1:]) if source.slices else place.shape
            values = parameters.take_values(name, shape)
        getattr(place, "weight_loader", default_weight_loader)(place, values)


def _expansion(header: Header, parameters: Parameters, attention: str) -> Tensor:
    """Rejoin what llama.cpp's converter split by head: `attn_k_b`, transposed, and `attn_v_b`."""
    names = [f"{attention}.{part}_b_proj.weight" for part in "kv"]
    tensors = [header.tensors[parameters.sources[name].tensors[0]] for name in names]
    keys, values = (
        parameters.take_values(name, (-1, tensor.rows, tensor.cols))
        for name, tensor in zip(names, tensors, strict=True)
    )
    return torch.cat([keys.mT, values], 1).flatten(0, 1)


def _place_of(parameter: str) -> str:
    for half in ("k_b_proj", "v_b_proj"):
        parameter = parameter.replace(f".{half}.", f".{LATENT_EXPANSION}.")
    return parameter


def _places(model: Any) -> dict[str, Tensor]:
    # Keep duplicates, since a router is registered under two names.
    buffers = dict(model.named_buffers(remove_duplicate=False))
    return buffers | dict(model.named_parameters(remove_duplicate=False))
