"""Put loaded weights into an existing torch model."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import nn

from qpack.format_spec.base.errors import UsageError
from qpack.format_spec.layouts.ggml_types import WEIGHT_DTYPES
from qpack.loaders.core.arrays import describe
from qpack.loaders.core.weight import FusedWeight, Weight
from .modules import Embedding, Linear, Quantized, check_torch_reaches, frozen
from .overrides import override


def swap_weights(model: nn.Module, weights: Mapping[str, Weight | FusedWeight]) -> None:
    """Like `load_state_dict`: the keys name parameters of `model`, which may be on "meta".

    A Linear, Conv1D or Embedding whose weight is named is replaced by qpack's module. Any other
    parameter, such as a bias or a norm, becomes a frozen copy in the dtype that it had.
    """
    for name, weight in weights.items():
        _check_fit(model, name, weight)
    install(model, weights)
    override(model, "_apply", _apply_unless_it_moves)


def _apply_unless_it_moves(
    model: nn.Module, fn: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True
) -> nn.Module:
    """Check every module first, so that a refused `to` cannot leave the model half converted."""
    for module in model.modules():
        if isinstance(module, Quantized):
            module._refuse_to_move(fn)
    type(model)._apply(model, fn, recurse)  # type: ignore[no-untyped-call]
    return model


def install(model: nn.Module, weights: Mapping[str, Weight | FusedWeight]) -> None:
    """Swap the weights in without checking shapes, so that a shard can replace a whole matrix."""
    copies = {
        name: frozen(weight.dequantize(torch.float32).to(model.get_parameter(name).dtype))
        for name, weight in weights.items()
        if isinstance(weight, Weight) and not _replaces_module(model, name)
    }
    modules: dict[str, nn.Module] = {}
    for name, weight in weights.items():
        if name not in copies:
            path = name.removesuffix(".weight")
            old: Any = model.get_submodule(path)
            if isinstance(old, nn.Embedding):
                modules[path] = Embedding(weight, old.weight.dtype)
            else:
                modules[path] = Linear(weight, copies.get(f"{path}.bias", old.bias))
            modules[path].train(old.training)
    # Nothing has changed so far, so an error leaves the model as it was.
    for name, parameter in copies.items():
        path, _, attribute = name.rpartition(".")
        setattr(model.get_submodule(path), attribute, parameter)
    for path, module in modules.items():
        model.set_submodule(path, module)


def expected_shape(model: nn.Module, name: str) -> tuple[int, ...]:
    """The shape that a file must give for this parameter. Conv1D holds its matrix transposed."""
    shape = tuple(model.get_parameter(name).shape)
    return shape[::-1] if _is_conv1d(model.get_submodule(name.rpartition(".")[0])) else shape


def _check_fit(model: nn.Module, name: str, weight: object) -> None:
    if not isinstance(weight, Weight | FusedWeight):
        raise UsageError(f"{name!r} is given {describe(weight)}, not a weight that qpack loaded")
    check_torch_reaches(weight.device)
    try:
        shape = expected_shape(model, name)
    except AttributeError:
        raise UsageError(f"the model has no parameter {name!r}") from None
    if weight.shape != shape:
        raise UsageError(f"{name!r} needs shape {shape}, but {weight.name!r} has {weight.shape}")
    is_copyable = isinstance(weight, Weight) and (len(shape) < 2 or weight.type in WEIGHT_DTYPES)
    if not (is_copyable or _replaces_module(model, name)):
        raise UsageError(
            f"{name!r} is not the weight of a plain Linear, Conv1D or Embedding inside the model, "
            f"so {weight.name!r} would have to be expanded"
        )


def _replaces_module(model: nn.Module, name: str) -> bool:
    """Whether qpack's module can replace the owner of `name`. A subclass may behave differently."""
    if not name.endswith(".weight"):
        return False
    module = model.get_submodule(name.removesuffix(".weight"))
    if type(module) is nn.Embedding:
        return module.max_norm is None
    return type(module) is nn.Linear or _is_conv1d(module)


def _is_conv1d(module: nn.Module) -> bool:
    """Recognize transformers' Conv1D by name, since `qpack.torch` works without transformers."""
    kind = type(module)
    return kind.__name__ == "Conv1D" and kind.__module__.startswith("transformers.")
