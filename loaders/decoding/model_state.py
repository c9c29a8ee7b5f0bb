"""All that a torch model's results depend on, to tell whether its KV cache is still right."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import xxhash
from torch import Tensor, nn
from torch.nn.modules import module as torch_modules

# The code of these packages keeps its state in modules' attributes and tensors.
_KNOWN_PACKAGES = {"torch", "transformers", "kernels", "peft", "qpack"}
# The attributes of every module that have no bearing on a forward pass, or are seen otherwise.
_SKIPPED = vars(nn.Module()).keys() - {"training", "_parameters", "_buffers", "_modules"} | {
    "generation_config"
}


@dataclass(frozen=True)
class ModelState:
    """`modules` has every attribute of every module, and `digest` is of the tensors' values.

    A tensor's version counter would not do: optimizers and PEFT write past it.
    """

    modules: object
    digest: int

    @staticmethod
    def of(model: Any) -> "ModelState | None":
        """None if it has a hook or a forward pass of the user's, which could depend on anything."""
        modules = _describe_modules(model)
        return None if modules is None else ModelState(modules, _digest(model))

    def has_same_modules(self, model: Any) -> bool:
        """A quick check, which does not read the tensors."""
        return _describe_modules(model) == self.modules


class _Identity:
    """Compares by identity. It holds its object, so that no other can take the address."""

    __slots__ = ("_value",)

    def __init__(self, value: object) -> None:
        self._value = value

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Identity) and other._value is self._value


def _describe_modules(model: Any) -> object:
    modules = list(model.modules())
    if not all(_is_known(function) for function in _functions_run_by(modules)):
        return None
    device = model.device.type
    autocast = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else None
    return [autocast, _snapshot(vars(model.config)), *map(_describe_module, modules)]


def _functions_run_by(modules: list[nn.Module]) -> Iterator[Any]:
    yield from torch_modules._global_forward_pre_hooks.values()
    yield from torch_modules._global_forward_hooks.values()
    for module in modules:
        yield module.forward
        yield from module._forward_pre_hooks.values()
        yield from module._forward_hooks.values()


def _is_known(function: Any) -> bool:
    if isinstance(function, partial):
        return _is_known(function.func)
    # Unlike `__module__`, its globals are not copied to a wrapper.
    package = getattr(function, "__globals__", {}).get("__name__", "").partition(".")[0]
    return package in _KNOWN_PACKAGES


def _describe_module(module: nn.Module) -> object:
    attributes = {name: value for name, value in vars(module).items() if name not in _SKIPPED}
    hooks = [*module._forward_pre_hooks, *module._forward_hooks]
    return module.forward, hooks, _snapshot(attributes)


def _snapshot(value: object) -> object:
    """A copy that later changes to `value` do not reach, though its tensors are not copied."""
    if value is None or isinstance(value, str | int | float):
        return value
    if isinstance(value, dict):
        return {key: _snapshot(item) for key, item in value.items()}
    if isinstance(value, list | tuple | set):
        return [_snapshot(item) for item in value]
    if isinstance(value, Tensor):
        return _Identity(value), None if value.is_inference() else value._version
    return _Identity(value)


def _digest(model: Any) -> int:
    """Of all floating-point tensors. The others are quantized weights, which cannot change."""
    digest = xxhash.xxh3_128()
    for tensor in [*model.parameters(), *model.buffers()]:
        if tensor.is_floating_point() and tensor.numel():
            digest.update(tensor.detach().cpu().contiguous().flatten().view(torch.uint8).numpy())
    return digest.intdigest()
