"""All-zero placeholder parameters, which let PEFT adapt quantized experts and routers.

PEFT adapts these by adding a delta to the parameter itself during a call. Added to zeros, that
leaves just the delta, whose output the module adds to that of its quantized matmul.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Self

import torch
from torch import Tensor, nn

from qpack.loaders.torch.modules import NoValues, frozen


class Placeholders(nn.Module):
    """A module whose placeholders are one broadcast zero, expanded to the original shapes.

    They use no memory but would count towards the model's size, so each is created only once it has
    been listed by `named_parameters(recurse=False)` and then accessed, as PEFT does.
    """

    def hold_places_of(self, original: nn.Module, names: Sequence[str], zero: Tensor) -> None:
        # In the original's order, which decides the names that an adapter is saved under.
        self._shapes = {
            name: parameter.shape
            for name, parameter in original.named_parameters()
            if name in names
        }
        self._zero = zero
        self._listed: set[str] = set()
        self._fetched: set[str] = set()

    def change_to(self, name: str) -> Tensor | None:
        if name not in self._fetched:
            return None
        values: Tensor = getattr(self, name)
        return values if any(values.stride()) else None

    def counted(self) -> int:
        """How many elements the placeholders add to a count of parameters."""
        return sum(self._shapes[name].numel() for name in self._fetched)

    def named_parameters(
        self, prefix: str = "", recurse: bool = True, remove_duplicate: bool = True
    ) -> Iterator[tuple[str, nn.Parameter]]:
        yield from super().named_parameters(prefix, recurse, remove_duplicate)
        if not recurse:
            self._listed = self._shapes.keys() - self._fetched
            for name in [name for name in self._shapes if name in self._listed]:
                yield f"{prefix}.{name}" if prefix else name, frozen(self._zero.new_empty(0))

    def __getattr__(self, name: str) -> Tensor | nn.Module:
        if name in self.__dict__.get("_listed", ()):
            self._listed.remove(name)
            self._fetched.add(name)
            self._buffers.pop(name, None)
            self._parameters[name] = frozen(self._zero.expand(self._shapes[name]))
        return super().__getattr__(name)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """Drop the placeholders before a conversion, which would materialize all their zeros."""
        for name in [name for name in self._fetched if self.change_to(name) is None]:
            del self._parameters[name]
            self._fetched.remove(name)
            self._listed.add(name)
        super()._apply(fn, recurse)  # type: ignore[no-untyped-call]
        self._zero = fn(self._zero)
        return self


class ZeroLinear(nn.Linear):
    """A placeholder Linear that outputs zeros, so an adapter around it outputs only its delta."""

    def __init__(self, in_features: int, out_features: int, device: str) -> None:
        nn.Module.__init__(self)
        self.in_features = in_features
        self.out_features = out_features
        empty = torch.empty(0, dtype=torch.int8, device=device)
        self.register_buffer("weight", empty.as_subclass(NoValues), persistent=False)
        self.register_parameter("bias", None)

    def forward(self, x: Tensor) -> Tensor:
        return x.new_zeros(*x.shape[:-1], self.out_features)
