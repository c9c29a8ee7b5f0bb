"""Put a file's weights into a transformers model that was built on the meta device."""

from functools import partial

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from qpack.loaders.core.weight import FusedWeight, Weight
from qpack.loaders.models.architectures.record import Architecture
from qpack.loaders.torch.modules import Embedding, frozen
from qpack.loaders.torch.scaled import LoadedMatrix, linear
from .experts import adaptable_experts
from .latent_attention import attend_in_latent_space
from .parameters import Parameters
from .router import fuse_scaling_routers, router_like


class ScaledEmbedding(Embedding):
    def __init__(self, weight: Weight | FusedWeight, dtype: torch.dtype, scale: float) -> None:
        super().__init__(weight, dtype)
        self.scale = scale

    def forward(self, ids: Tensor) -> Tensor:
        return super().forward(ids) * self.scale


def fill(model: PreTrainedModel, architecture: Architecture, parameters: Parameters) -> None:
    """Fill every parameter. Shapes are not checked, so that a shard can replace a whole matrix."""
    dtype = model.dtype
    zero = torch.zeros((), dtype=dtype, device=parameters.loaded.device)

    def take(parameter: str, dimensions: int = 2) -> LoadedMatrix:
        return parameters.take_matrix([parameter], dtype, dimensions)

    for parameter, source in parameters.sources.items():
        if source.kind == "values" or parameter not in parameters.left:
            continue
        path = parameter.rpartition(".")[0]
        module: nn.Module
        if source.kind == "matrix":
            module = linear(take(parameter))
        elif source.kind == "table":
            scale = getattr(model.get_submodule(path), "scalar_embed_scale", None)
            table = take(parameter).weight
            module = ScaledEmbedding(table, dtype, scale) if scale else Embedding(table, dtype)
        elif source.kind == "norm":
            # nn.RMSNorm is one GPU kernel, where transformers' own is eight. It uses the weights as
            # the GGUF stores them, including any added 1.
            values = parameters.take_as_stored(parameter).flatten()
            module = nn.RMSNorm(len(values), model.config.rms_norm_eps, device="meta")
            module.weight = frozen(values.to(dtype))
        elif source.kind == "router":
            weight, bias, _ = take(parameter)
            module = router_like(model.get_submodule(path), model.config, zero, weight, bias)
        elif source.kind == "experts":
            gate_up, down = (take(f"{path}.{name}_proj", 3) for name in ("gate_up", "down"))
            gate = str(architecture.expert_gate)
            module = adaptable_experts(model.get_submodule(path), zero, gate_up, down, gate)
        else:
            path = path.rpartition(".")[0]
            key_weight = take(f"{path}.k_b_proj.weight", 3).weight
            value_weight = take(f"{path}.v_b_proj.weight", 3).weight
            module = attend_in_latent_space(model.get_submodule(path), key_weight, value_weight)
        parent, _, name = path.rpartition(".")
        setattr(model.get_submodule(parent), name, module)
    for parameter in list(parameters.left):
        path, _, name = parameter.rpartition(".")
        owner = model.get_submodule(path)
        old = getattr(owner, name)
        values = parameters.take_values(parameter, old.shape).to(old.dtype)
        setattr(owner, name, frozen(values) if isinstance(old, nn.Parameter) else values)
    fuse_scaling_routers(model)


def undo_reorders(model: PreTrainedModel, parameters: Parameters) -> None:
    """Undo the converter's permutations with hooks on activations, leaving the weights as stored.

    RoPE's interleaving is not handled here: a Projection or the RoPE kernel undoes it.
    """
    for parameter, source in parameters.sources.items():
        if source.order and not source.order.is_for_rope and source.kind in ("matrix", "inside"):
            module = model.get_submodule(parameter.rpartition(".")[0])
            order = parameters.order(parameter, len(source.order.places))
            if source.order.axis == "rows":
                module.register_forward_hook(partial(_reorder_output, order))
            else:
                module.register_forward_pre_hook(partial(_reorder_input, order.argsort()))


def _reorder_output(order: Tensor, _: nn.Module, __: object, y: Tensor) -> Tensor:
    return y.index_select(-1, order)


def _reorder_input(order: Tensor, _: nn.Module, inputs: tuple[Tensor]) -> Tensor:
    return inputs[0].index_select(-1, order)
