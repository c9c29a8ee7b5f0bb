"""Reduces the number of kernel launches in transformers' layers, without rewriting their code.

Projections that share an input become one matmul, which in a gated MLP also applies the activation.
"""

from collections.abc import Iterator, Sequence
from functools import cache, partial
from typing import Any

from torch import Tensor, nn

from qpack.loaders.models.architectures.record import Architecture, Block
from qpack.loaders.torch.modules import Linear
from qpack.loaders.torch.scaled import joined
from .projections import Projection, hide_from_all_linear, with_product


def blocks_in(model: nn.Module, architecture: Architecture) -> Iterator[tuple[nn.Module, Block]]:
    """Each attention or MLP module of the model, paired with the Block that describes it."""
    for path, parent in list(model.named_modules()):
        for block in architecture.blocks:
            if path.endswith(f".{block.name}") and _inputs_of(parent, block):
                yield parent, block


def _inputs_of(parent: nn.Module, block: Block) -> list[str]:
    """The input projections that exist. A layer that shares another's KV cache lacks K and V."""
    return [name for name in block.inputs if getattr(parent, name, None) is not None]


def fuse_layers(model: nn.Module, architecture: Architecture) -> None:
    for parent, block in blocks_in(model, architecture):
        # Some of transformers' classes are fused already.
        if block.fused not in block.inputs:
            _fuse(parent, block, architecture.interleaved)
            if not block.gate:
                parent.register_forward_pre_hook(partial(_project, block.fused), with_kwargs=True)
        if block.gate:
            original: type = type(parent)
            parent.__class__ = _with_fused_gate(original, block)


def _is_untouched(parent: nn.Module, block: Block) -> bool:
    """Whether no adapter or hook sits between a block's input and its output."""
    between = [child for child in parent.children() if child is not getattr(parent, block.output)]
    projections = (getattr(parent, name) for name in (block.fused, *_inputs_of(parent, block)))
    are_plain = all(isinstance(projection, nn.Linear) for projection in projections)
    has_hooks = any(child._forward_hooks or child._forward_pre_hooks for child in between)
    return are_plain and not has_hooks


def _fuse(parent: Any, block: Block, interleaved: Sequence[str]) -> None:
    """Replace the input projections by slices of one Linear, which the file may have provided."""
    members = {name: getattr(parent, name) for name in _inputs_of(parent, block)}
    if not hasattr(parent, block.fused):
        setattr(parent, block.fused, joined(list(members.values())))
    fused = getattr(parent, block.fused)
    stop = 0
    hide_from_all_linear(fused)
    for name, member in members.items():
        start = stop
        stop = start + member.out_features
        head_size = parent.head_dim if name in interleaved else None
        setattr(parent, name, Projection(fused, start, stop, head_size))


@cache
def _with_fused_gate(original: type[nn.Module], block: Block) -> type:
    """An MLP subclass with a fused activation. Adapters and hooks get the original forward pass."""

    def forward(self: nn.Module, x: Tensor) -> object:
        fused = getattr(self, block.fused)
        if type(fused) is Linear and _is_untouched(self, block):
            return getattr(self, block.output)(fused.fused(x, gate=block.gate))
        is_plain = block.fused in block.inputs or _may_change_input(self, fused)
        return original.forward(self, x if is_plain else with_product(x, fused))

    return type(original.__name__, (original,), {"forward": forward})


def _project(
    name: str, parent: nn.Module, args: tuple[Tensor, ...], kwargs: dict[str, Tensor]
) -> tuple[tuple[Tensor, ...], dict[str, Tensor]]:
    fused = getattr(parent, name)
    if _may_change_input(parent, fused):
        return args, kwargs
    if args:
        return (with_product(args[0], fused), *args[1:]), kwargs
    return args, {**kwargs, "hidden_states": with_product(kwargs["hidden_states"], fused)}


def _may_change_input(parent: nn.Module, fused: nn.Module) -> bool:
    """Whether a pre-hook could change the input in place, so that each Projection must multiply.

    A Projection cannot do that through an adapter on `fused`.
    """
    hooked = (child for child in parent.children() if child._forward_pre_hooks)
    return isinstance(fused, Linear) and (
        len(parent._forward_pre_hooks) > 1
        or any(isinstance(getattr(child, "base_layer", child), Projection) for child in hooked)
    )
