"""Projections that share an input, such as Q, K and V: a Linear each, and one product for all.

The product travels as an attribute of the input, from which each projection picks its columns. So
an adapter sees the input that it would in transformers' own model, and nothing is remembered
between calls, which threads and compilers would trip over.
"""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from qpack.loaders.torch.modules import Linear, Quantized
from qpack.loaders.torch.overrides import Override


def with_product(x: Tensor, fused: nn.Module) -> Any:
    alias: Any = x.view_as(x)
    alias.qpack_product = fused(x)
    return alias


class Projection(nn.Linear):
    """The outputs `start` to `stop` of `fused`. A `head_size` undoes GGUF's interleaving."""

    def __init__(self, fused: Linear, start: int, stop: int, head_size: int | None) -> None:
        # Adapter libraries look for nn.Linear, whose own __init__ would allocate a matrix.
        nn.Module.__init__(self)
        self.in_features, self.out_features = fused.in_features, stop - start
        self.start, self.stop, self.head_size = start, stop, head_size
        # In a tuple, so that it is the child of one module only.
        self._fused = (fused,)

    @property
    def weight(self) -> Tensor:  # type: ignore[override]
        return self._fused[0].weight

    @property
    def bias(self) -> Tensor | None:  # type: ignore[override]
        whole = self._fused[0].bias
        return None if whole is None else self._pick(whole.detach())

    def forward(self, x: Any) -> Tensor:
        """An input that an adapter or a hook has changed needs a product of its own."""
        return self._pick(x.qpack_product if hasattr(x, "qpack_product") else self._fused[0](x))

    def extra_repr(self) -> str:
        return f"{self.start}:{self.stop}{', interleaved' * (self.head_size is not None)}"

    def _pick(self, whole: Tensor) -> Tensor:
        own = whole[..., self.start : self.stop]
        if self.head_size is None:
            return own
        # llama.cpp rotates neighbouring values of a head, and transformers its two halves.
        pairs = torch.unflatten(own, -1, (-1, self.head_size // 2, 2))
        return pairs.transpose(-1, -2).flatten(-3)

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        """Adapters may bring biases, under the names that transformers' own model has."""
        if self.bias is not None:
            destination[f"{prefix}bias"] = self.bias

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *_: Any) -> None:
        whole = self._fused[0].bias
        if whole is not None and f"{prefix}bias" in state_dict:
            rows = self._pick(torch.arange(len(whole), device=whole.device))
            whole.detach()[rows] = state_dict[f"{prefix}bias"].to(whole)


def hide_from_all_linear(fused: Linear) -> None:
    """PEFT's "all-linear" takes each nn.Linear in `named_modules`, so would adapt these rows twice.

    It fetches a target by its name, so an adapter that names the fused module still gets it.
    """
    fused.named_modules = Override(fused, _named_modules)  # type: ignore[method-assign]


def hand_over(parent: nn.Module, old: Linear, new: Linear) -> None:
    """For when `new` takes the place of a module that may be a fused one."""
    for child in parent.children():
        if isinstance(child, Projection) and child._fused[0] is old:
            child._fused = (new,)
            hide_from_all_linear(new)


def _named_modules(
    fused: Linear, memo: object = None, prefix: str = "", remove_duplicate: bool = True
) -> Iterator[tuple[str, nn.Module]]:
    yield prefix, Fused(fused)


class Fused(Quantized):
    """A Linear's very state, hooks included, under a class that is no nn.Linear."""

    __slots__ = ("forward",)

    def __init__(self, linear: Linear) -> None:
        self.__dict__ = linear.__dict__
        self.forward = linear.forward
