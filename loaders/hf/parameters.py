"""Loads the tensors for a model's parameters, for both `from_pretrained` and the vLLM plugin."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from qpack.loaders.core.parts import Slice
from qpack.loaders.core.weight import FusedWeight, Weight, fuse_as
from qpack.loaders.load import load_slices
from qpack.loaders.models.header import Header
from qpack.loaders.models.tensor_map import Source, bias_of, scale_of
from qpack.loaders.torch.scaled import LoadedMatrix


class Parameters:
    """Loaded parameters, each taken once. `left` holds those not yet taken, `loaded` the Model."""

    def __init__(
        self, header: Header, sources: Mapping[str, Source], device: object, **options: Any
    ) -> None:
        slices = [one for source in sources.values() for one in source.slices]
        slices += map(Slice, header.rope_factors)
        slices += [Slice(scale_of(name)) for source in sources.values() for name in source.scaled]
        stored = {
            one: one._replace(tensor=header.stored_names.get(one.tensor, one.tensor))
            for one in slices
        }
        self.loaded, weights = load_slices(header.path, device, stored.values(), **options)
        self._weights = {one: weights[in_file] for one, in_file in stored.items()}
        self.sources, self._header = sources, header
        self.left = {name: one for name, one in sources.items() if one.kind != "inside"}

    def take_matrix(
        self, parameters: Sequence[str], dtype: torch.dtype, dimensions: int = 2
    ) -> LoadedMatrix:
        """Take these matrices (3 `dimensions` for experts) as one fused weight."""
        sources = [self.left.pop(parameter) for parameter in parameters]
        members = [[self._weights[one] for one in source.slices] for source in sources]
        weight = _joined([one for own in members for one in own], dimensions)
        bias = scales = None
        if any(bias_of(parameter) in self.left for parameter in parameters):
            pairs = zip(parameters, members, strict=True)
            biases = [one for parameter, own in pairs for one in self._bias(parameter, own)]
            bias = torch.cat(biases, -1).reshape(weight.shape[:-1]).to(dtype)
        if any(source.scaled for source in sources):
            scales = torch.cat([self._scales(s, one) for s in sources for one in s.slices], -1)
        return LoadedMatrix(weight, bias, scales)

    def take_values(self, parameter: str, shape: Sequence[int]) -> Tensor:
        """Take a small parameter in float32, undoing any change by llama.cpp's converter."""
        source = self.left[parameter]
        if source.default is not None:
            del self.left[parameter]
            return torch.full(shape, source.default, device=self.loaded.device)
        values = self.take_as_stored(parameter).reshape(shape)
        if source.order:
            values = values[self.order(parameter, len(values))]
        if source.change == "plus_one":
            return values - 1
        return values.neg().log() if source.change == "minus_exp" else values

    def take_as_stored(self, parameter: str) -> Tensor:
        """Take a small parameter in float32, with the values and order that the file stores."""
        source, parts = self.left.pop(parameter), []
        for one in source.slices:
            values = self._weights[one].dequantize(torch.float32)
            parts.append(values * self._scales(source, one)[:, None] if source.scaled else values)
        return torch.cat(parts, -1)

    def order(self, parameter: str, length: int) -> Tensor:
        """For each of `length` rows or columns in transformers' order, its place in the file."""
        source, places = (
            self.sources.get(parameter),
            torch.arange(length, device=self.loaded.device),
        )
        if source and source.order:
            return places.view(-1, len(source.order.places))[:, source.order.places].flatten()
        return places

    def _scales(self, source: Source, one: Slice) -> Tensor:
        """A slice's second scale, or 1, for each of its rows; or a column of every expert's."""
        scales = torch.ones(self._header.tensors[one.tensor].experts, device=self.loaded.device)
        if one.tensor in source.scaled:
            scales = self._weights[Slice(scale_of(one.tensor))].dequantize(torch.float32).flatten()
        rows = len(self._weights[one].span[0])
        return scales[:, None] if source.kind == "experts" else scales.expand(rows)

    def _bias(self, parameter: str, weights: Sequence[Weight]) -> Iterable[Tensor]:
        """Each weight's slice of the parameter's bias, which is loaded whole, or zeros if none."""
        source, first_rows, rows = self.sources[parameter], {}, 0
        for name in source.tensors:
            first_rows[name], rows = rows, rows + self._header.tensors[name].rows
        if bias_of(parameter) in self.left:
            whole = self.take_as_stored(bias_of(parameter)).reshape(-1, rows)
        else:
            experts = self._header.tensors[source.tensors[0]].experts
            whole = torch.zeros((experts, rows), device=self.loaded.device)
        for one, weight in zip(source.slices, weights, strict=True):
            part = weight._selection.placement.part
            own = whole[part.experts.start : part.experts.stop, first_rows[one.tensor] :]
            yield own[:, part.rows.start : part.rows.stop]


def _joined(members: list[Weight], dimensions: int) -> Weight | FusedWeight:
    fused = fuse_as(members, dimensions)
    return fused if members[1:] else fused.weights[0]
