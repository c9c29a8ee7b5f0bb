"""Projections that share an input, such as Q, K and V: separate modules, but one fused matmul.

The matmul's result is attached to the input tensor, and each projection picks its columns from it.
So an adapter sees the same input as in transformers' own model, and modules keep no state between
calls, which would break threads and torch.compile.
"""

from collections.abc import Iterator

import torch
from torch import Tensor, nn

from qpack.loaders.torch.modules import Linear, Quantized
from qpack.loaders.torch.overrides import override


def with_product(x: Tensor, fused: nn.Module) -> Tensor:
    """A view of `x` that carries the fused matmul's result."""
    alias = x.view_as(x)
    alias.qpack_product = fused(x)  # type: ignore[attr-defined]
    return alias


class Projection(nn.Linear):
    """The outputs `start` to `stop` of `fused`. A `head_size` undoes RoPE's interleaving."""

    def __init__(self, fused: Linear, start: int, stop: int, head_size: int | None) -> None:
        # Adapter libraries look for nn.Linear, whose own __init__ would allocate a matrix.
        nn.Module.__init__(self)
        self.in_features = fused.in_features
        self.out_features = stop - start
        self.start = start
        self.stop = stop
        self.head_size = head_size
        # In a tuple, so that torch does not register it as a submodule here too.
        self._fused = (fused,)

    @property
    def weight(self) -> Tensor:  # type: ignore[override]
        return self._fused[0].weight

    @property
    def bias(self) -> Tensor | None:  # type: ignore[override]
        whole = self._fused[0].bias
        return None if whole is None else self._pick(whole.detach())

    def forward(self, x: Tensor) -> Tensor:
        """Slice the fused result, recomputing it if an adapter or a hook replaced the input."""
        return self._pick(x.qpack_product if hasattr(x, "qpack_product") else self._fused[0](x))

    def extra_repr(self) -> str:
        span = f"{self.start}:{self.stop}"
        return span if self.head_size is None else f"{span}, interleaved"

    def _pick(self, whole: Tensor) -> Tensor:
        own = whole[..., self.start : self.stop]
        if self.head_size is None:
            return own
        # llama.cpp's RoPE rotates adjacent pairs of a head, and transformers' its two halves.
        pairs = torch.unflatten(own, -1, (-1, self.head_size // 2, 2))
        return pairs.transpose(-1, -2).flatten(-3)

    def _save_to_state_dict(
        self, destination: dict[str, Tensor], prefix: str, keep_vars: bool
    ) -> None:
        """Save the bias under transformers' own name, since an adapter may include biases."""
        if self.bias is not None:
            destination[f"{prefix}bias"] = self.bias

    def _load_from_state_dict(self, state_dict: dict[str, Tensor], prefix: str, *_: object) -> None:
        whole = self._fused[0].bias
        if whole is not None and f"{prefix}bias" in state_dict:
            rows = self._pick(torch.arange(len(whole), device=whole.device))
            whole.detach()[rows] = state_dict[f"{prefix}bias"].to(whole)


def hide_from_all_linear(fused: Linear) -> None:
    """Hide a fused Linear from PEFT's "all-linear", which would otherwise adapt its rows twice.

    Only `named_modules` changes, so an adapter that targets the fused module by name still gets it.
    """
    override(fused, "named_modules", _named_modules)


def hand_over(parent: nn.Module, old: Linear, new: Linear) -> None:
    """Point the Projections that slice `old`, if any, at its replacement `new`."""
    for child in parent.children():
        if isinstance(child, Projection) and child._fused[0] is old:
            child._fused = (new,)
            hide_from_all_linear(new)


def _named_modules(
    fused: Linear, memo: object = None, prefix: str = "", remove_duplicate: bool = True
) -> Iterator[tuple[str, nn.Module]]:
    yield prefix, LinearView(fused)


class LinearView(Quantized):
    """A view of a Linear that shares its state and hooks, but is not an nn.Linear."""

    __slots__ = ("forward",)

    def __init__(self, linear: Linear) -> None:
        self.__dict__ = linear.__dict__
        self.forward = linear.forward
