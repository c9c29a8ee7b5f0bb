"""A model's tensors by their GGUF names, in the forms that operators take."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Self, Unpack

import numpy as np
from numpy.typing import NDArray

from qpack.loaders.core.model import Model
from qpack.loaders.core.parts import Slice
from qpack.loaders.core.weight import FusedWeight, Weight, fuse_as
from qpack.loaders.load import LoadOptions, load_slices
from qpack.loaders.lora.weights import AdapterWeights
from qpack.loaders.models.header import Header
from qpack.loaders.operators.base import Floats
from qpack.loaders.operators.elementwise import Norm
from qpack.loaders.operators.matmul import Linear


def host_values(weight: Weight) -> Floats:
    """A tensor's numbers in the host's memory, whichever device holds it."""
    return weight._backend.arrays_for(None).to_float32(weight.dequantize())


@dataclass(frozen=True)
class Tensors:
    """Names are given without `prefix`, which is a layer's `blk.N.`.

    Those of matrices and norms also lack `.weight`, since they may have a `.bias` and a `.scale`.
    Matrices come with what the `adapter` adds to them, which a `Recorder` applies.
    """

    weights: dict[str, Weight]
    norm_epsilon: float
    prefix: str = ""
    adapter: AdapterWeights | None = None

    @classmethod
    def load(
        cls,
        header: Header,
        names: Iterable[str],
        norm_epsilon: float,
        device: object = "cpu",
        **options: Unpack[LoadOptions],
    ) -> tuple[Model, Self]:
        """Load these tensors. `device` and `options` are those of `qpack.load`."""
        slices = {name: Slice(header.stored_names.get(name, name)) for name in names}
        model, loaded = load_slices(header.path, device, slices.values(), **options)
        return model, cls({name: loaded[stored] for name, stored in slices.items()}, norm_epsilon)

    def of_layer(self, index: int) -> Self:
        return replace(self, prefix=f"blk.{index}.")

    def has(self, name: str) -> bool:
        return self.prefix + name in self.weights

    def present(self, *matrices: str) -> list[str]:
        """Those of these matrices or norms that the file has."""
        return [name for name in matrices if self.has(f"{name}.weight")]

    def values(self, name: str) -> Floats:
        """A small tensor, flat, in float32 and in the host's memory."""
        values = host_values(self.weights[self.prefix + name]).ravel()
        return values if self.adapter is None else self.adapter.merged(self.prefix + name, values)

    def optional_values(self, name: str) -> Floats | None:
        return self.values(name) if self.has(name) else None

    def norm(self, name: str) -> Norm:
        bias = self.optional_values(f"{name}.bias")
        return Norm(self.values(f"{name}.weight"), self.norm_epsilon, bias)

    def norm_by_head(self, name: str, heads: int) -> Norm:
        """An RMSNorm that has other weights for each head, or for each residual stream."""
        return Norm(self.values(f"{name}.weight").reshape(heads, -1), self.norm_epsilon)

    def optional_norm(self, name: str) -> Norm | None:
        return self.norm(name) if self.present(name) else None

    def matrix(self, *names: str, dimensions: int = 2) -> FusedWeight:
        """These matrices alone, fused. Experts, and attention's heads, have 3 `dimensions`."""
        full_names = [f"{self.prefix}{name}.weight" for name in names]
        weight = fuse_as([self.weights[name] for name in full_names], dimensions)
        return weight if self.adapter is None else self.adapter.adapted(weight, full_names)

    def tied_output(self) -> FusedWeight:
        """The embedding as the output layer. An adapter changes each of the two by itself."""
        tied = replace(self, weights={"output.weight": self.weights["token_embd.weight"]})
        return tied.matrix("output")

    def linear(self, *names: str, dimensions: int = 2) -> Linear:
        """These matrices, fused, with their biases and their second scales."""
        weight = self.matrix(*names, dimensions=dimensions)
        experts = weight.shape[0] if dimensions == 3 else 1
        bias = self._joined(names, "bias", [np.zeros((experts, rows)) for rows in weight.splits])
        scales = self._joined(names, "scale", [np.ones((experts, 1))] * len(names))
        return Linear(weight, bias, None if scales is None else scales.T.copy())

    def _joined(
        self, names: Sequence[str], suffix: str, absent: Sequence[NDArray[np.float64]]
    ) -> Floats | None:
        """The matrices' tensors with this suffix side by side, or None if none has one."""
        found = [self.optional_values(f"{name}.{suffix}") for name in names]
        if all(values is None for values in found):
            return None
        parts = [
            default if values is None else values.reshape(default.shape)
            for values, default in zip(found, absent, strict=True)
        ]
        return np.concatenate(parts, 1, dtype=np.float32)
