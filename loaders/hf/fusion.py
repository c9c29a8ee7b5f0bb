"""Fewer launches in transformers' own layers.

A hook hands attention the fused product in place of its input, and `q_proj`, `k_proj` and `v_proj`
only pick their columns from it. So transformers' code runs unchanged, and nothing is remembered
between calls, which threads and compilers would trip over.
A gated MLP's matmul applies its own gate.
"""

from collections.abc import Sequence
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor, nn

from ..torch.modules import Linear
from ..weight import fuse
from .architectures.record import Architecture, Block


class Columns(nn.Module):
    """One projection's share of a fused product. A `head_size` undoes GGUF's interleaving."""

    def __init__(self, start: int, stop: int, head_size: int | None = None) -> None:
        super().__init__()
        self.start, self.stop, self.head_size = start, stop, head_size

    def forward(self, fused: Tensor) -> Tensor:
        own = fused[..., self.start : self.stop]
        if self.head_size is None:
            return own
        # llama.cpp rotates neighbouring values of a head, and transformers its two halves.
        pairs = torch.unflatten(own, -1, (-1, self.head_size // 2, 2))
        return pairs.transpose(-1, -2).flatten(-3)

    def extra_repr(self) -> str:
        return f"{self.start}:{self.stop}{', interleaved' * (self.head_size is not None)}"


def fuse_layers(model: Any, architecture: Architecture) -> None:
    for layer in model.model.layers:
        for block in architecture.blocks:
            parent = getattr(layer, block.name)
            setattr(parent, block.fused, _fuse(parent, block.inputs))
            for name in set(block.inputs) & set(architecture.interleaved):
                getattr(parent, name).head_size = model.config.head_dim
            if block.gate:
                parent.__class__ = _with_fused_gate(parent.__class__, block)
            else:
                parent.register_forward_pre_hook(partial(_project, block.fused), with_kwargs=True)


def fuse_norms(model: Any) -> None:
    """torch's RMSNorm is one kernel on a GPU, where transformers' is eight."""
    own_kind = type(model.model.norm)
    for name, old in list(model.named_modules()):
        if isinstance(old, own_kind):
            norm = nn.RMSNorm(old.weight.shape, model.config.rms_norm_eps, device="meta")
            norm.weight = old.weight
            model.set_submodule(name, norm)


@cache
def _with_fused_gate(original: Any, block: Block) -> type:
    """An adapter or a hook on the modules in between gets transformers' own forward pass."""

    def forward(self: Any, x: Tensor) -> Any:
        fused, output = getattr(self, block.fused), getattr(self, block.output)
        between = (child for child in self.children() if child is not output)
        if type(fused) is not Linear or any(
            m._forward_hooks or m._forward_pre_hooks for m in between
        ):
            return original.forward(self, fused(x))
        return output(fused.fused(x, gate=block.gate))

    return type(original.__name__, (original,), {"forward": forward})


def _fuse(parent: nn.Module, names: Sequence[str]) -> Linear:
    members = [getattr(parent, name) for name in names]
    start = 0
    for name, member in zip(names, members, strict=True):
        setattr(parent, name, Columns(start, start + member.out_features))
        start += member.out_features
    bias = None if members[0].bias is None else torch.cat([member.bias for member in members])
    return Linear(fuse(member.qpack for member in members), bias)


def _project(
    name: str, parent: Any, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    if args:
        return (getattr(parent, name)(args[0]), *args[1:]), kwargs
    return args, {**kwargs, "hidden_states": getattr(parent, name)(kwargs["hidden_states"])}
