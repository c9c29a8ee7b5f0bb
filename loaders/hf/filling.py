"""Put a file's weights into a transformers model that was built on the meta device."""

from collections.abc import Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ..torch.modules import Embedding, Linear, frozen
from ..weight import FusedWeight, Weight, fuse
from .architectures.facts import Facts
from .experts import AdaptableExperts
from .header import Header
from .inventory import Source, bias_of
from .latent_attention import attend_in_latent_space
from .router import router_like


class ScaledEmbedding(Embedding):
    def __init__(self, weight: Weight, dtype: torch.dtype, scale: float) -> None:
        super().__init__(weight, dtype)
        self.scale = scale

    def forward(self, ids: Tensor) -> Tensor:
        return super().forward(ids) * self.scale


def restored(source: Source, weights: Mapping[str, Weight]) -> Tensor:
    """transformers' values for a small parameter, as float32 in the file's shape and order."""
    values = _joined_values(source, weights)
    if source.change == "plus_one":
        return values - 1
    return values.neg().log() if source.change == "minus_exp" else values


def fill(
    model: Any, header: Header, sources: Mapping[str, Source], weights: Mapping[str, Weight]
) -> None:
    """Shapes go unchecked, so that a rank's part can take the place of a whole matrix."""
    dtype, device = model.dtype, next(iter(weights.values())).device
    left, zero = dict(sources), torch.zeros((), dtype=dtype, device=device)

    def take(parameter: str, dimensions: int = 2) -> tuple[Any, nn.Parameter | None]:
        """A matrix or a stack, and its bias."""
        weight = joined([weights[name] for name in left.pop(parameter).tensors], dimensions)
        if (bias := left.pop(bias_of(parameter), None)) is None:
            return weight, None
        return weight, frozen(restored(bias, weights).reshape(weight.shape[:-1]).to(dtype))

    for parameter, source in sources.items():
        if source.kind == "values" or parameter not in left:
            continue
        path, module = parameter.rpartition(".")[0], nn.Module()
        if source.kind == "matrix":
            module = Linear(*take(parameter))
        elif source.kind == "table":
            scale = getattr(model.get_submodule(path), "scalar_embed_scale", None)
            table = take(parameter)[0]
            module = ScaledEmbedding(table, dtype, scale) if scale else Embedding(table, dtype)
        elif source.kind == "norm":
            # One kernel on a GPU, where transformers' own is eight. It takes the file's weights.
            values = _joined_values(left.pop(parameter), weights).flatten()
            module = nn.RMSNorm(len(values), model.config.rms_norm_eps, device="meta")
            module.weight = frozen(values.to(dtype))
        elif source.kind == "router":
            module = router_like(model.get_submodule(path), model.config, zero, *take(parameter))
        elif source.kind == "experts":
            gate_up, gate_up_bias = take(f"{path}.gate_up_proj", 3)
            down, down_bias = take(f"{path}.down_proj", 3)
            gate = str(header.architecture.expert_gate)
            options = {"gate": gate, "gate_up_bias": gate_up_bias, "down_bias": down_bias}
            module = AdaptableExperts(model.get_submodule(path), zero, gate_up, down, **options)
        else:
            path = path.rpartition(".")[0]
            keys, values = (take(f"{path}.{x}_b_proj.weight", 3)[0] for x in "kv")
            module = attend_in_latent_space(model.get_submodule(path), keys, values)
        parent, _, name = path.rpartition(".")
        setattr(model.get_submodule(parent), name, module)
    for parameter, source in left.items():
        path, _, name = parameter.rpartition(".")
        old = getattr(owner := model.get_submodule(path), name)
        if source.default is None:
            values = restored(source, weights).reshape(old.shape).to(old.dtype)
        else:
            values = torch.full_like(old, source.default, device=device)
        setattr(owner, name, frozen(values) if isinstance(old, nn.Parameter) else values)


def undo_reorders(model: Any, facts: Facts) -> None:
    """A small parameter is put in order once. A matrix stays, and its activations move."""
    record = facts.header.architecture
    for index, layer in enumerate(model.get_submodule(record.layers_path)):
        for reorder in record.reorders:
            if (places := reorder.order(facts.at(index))) is None:
                continue
            order = torch.tensor(places, device=model.device)
            path, _, name = reorder.target.rpartition(".")
            target = getattr(owner := layer.get_submodule(path), name)
            if isinstance(target, Tensor):
                setattr(owner, name, frozen(target[order]))
            elif reorder.axis == "rows":
                target.register_forward_hook(partial(_reorder_output, order))
            else:
                target.register_forward_pre_hook(partial(_reorder_input, order.argsort()))


def _reorder_output(order: Tensor, _: nn.Module, __: object, y: Tensor) -> Tensor:
    return y.index_select(-1, order)


def _reorder_input(order: Tensor, _: nn.Module, inputs: tuple[Tensor]) -> Tensor:
    return inputs[0].index_select(-1, order)


def _joined_values(source: Source, weights: Mapping[str, Weight]) -> Tensor:
    return torch.cat([weights[name].dequantize(torch.float32) for name in source.tensors], -1)


def joined(members: list[Weight], dimensions: int) -> Weight | FusedWeight:
    """A file may add leading dimensions of size one, or leave them out."""
    shapes = [((1,) * dimensions + member.shape)[-dimensions:] for member in members]
    members = [
        one if one.shape == shape else Weight(one._backend, one._selection, shape)
        for one, shape in zip(members, shapes, strict=True)
    ]
    return fuse(members) if members[1:] else members[0]
