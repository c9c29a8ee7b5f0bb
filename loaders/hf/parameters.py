"""Loads the tensors for a model's parameters, for both `from_pretrained` and the vLLM plugin."""

from collections.abc import Iterable, Mapping, Sequence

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
        self, header: Header, sources: Mapping[str, Source], device: object, **options: object
    ) -> None:
        slices = [slice_ for source in sources.values() for slice_ in source.slices]
        slices += map(Slice, header.rope_factors)
        slices += [Slice(scale_of(name)) for source in sources.values() for name in source.scaled]
        stored = {
            slice_: slice_._replace(tensor=header.stored_names.get(slice_.tensor, slice_.tensor))
            for slice_ in slices
        }
        # torch's graphs and compiled code cannot stop to read rows from a file.
        self.loaded, weights = load_slices(
            header.path, device, stored.values(), tables_in_file=False, **options
        )
        self._weights = {slice_: weights[in_file] for slice_, in_file in stored.items()}
        self.sources = sources
        self._header = header
        self.left = {name: source for name, source in sources.items() if source.kind != "inside"}

    def take_matrix(
        self, parameters: Sequence[str], dtype: torch.dtype, dimensions: int = 2
    ) -> LoadedMatrix:
        """Take these matrices (3 `dimensions` for experts) as one fused weight."""
        sources = [self.left.pop(parameter) for parameter in parameters]
        members = [[self._weights[slice_] for slice_ in source.slices] for source in sources]
        weight = _joined([member for weights in members for member in weights], dimensions)
        bias = scales = None
        if any(bias_of(parameter) in self.left for parameter in parameters):
            biases: list[Tensor] = []
            for parameter, weights in zip(parameters, members, strict=True):
                biases += self._bias(parameter, weights)
            bias = torch.cat(biases, -1).reshape(weight.shape[:-1]).to(dtype)
        if any(source.scaled for source in sources):
            parts = [self._scales(source, slice_) for source in sources for slice_ in source.slices]
            scales = torch.cat(parts, -1)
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
        source = self.left.pop(parameter)
        parts = []
        for slice_ in source.slices:
            values = self._weights[slice_].dequantize(torch.float32)
            parts.append(
                values * self._scales(source, slice_)[:, None] if source.scaled else values
            )
        return torch.cat(parts, -1)

    def order(self, parameter: str, length: int) -> Tensor:
        """For each of `length` rows or columns in transformers' order, its place in the file."""
        source = self.sources.get(parameter)
        places = torch.arange(length, device=self.loaded.device)
        if source and source.order:
            return places.view(-1, len(source.order.places))[:, source.order.places].flatten()
        return places

    def _scales(self, source: Source, slice_: Slice) -> Tensor:
        """A slice's second scale, or 1, for each of its rows; or a column of every expert's."""
        scales = torch.ones(self._header.tensors[slice_.tensor].experts, device=self.loaded.device)
        if slice_.tensor in source.scaled:
            scales = (
                self._weights[Slice(scale_of(slice_.tensor))].dequantize(torch.float32).flatten()
            )
        rows = len(self._weights[slice_].span[0])
        return scales[:, None] if source.kind == "experts" else scales.expand(rows)

    def _bias(self, parameter: str, weights: Sequence[Weight]) -> Iterable[Tensor]:
        """Each weight's slice of the parameter's bias, which is loaded whole, or zeros if none."""
        source = self.sources[parameter]
        first_rows = {}
        rows = 0
        for name in source.tensors:
            first_rows[name] = rows
            rows += self._header.tensors[name].rows
        if bias_of(parameter) in self.left:
            whole = self.take_as_stored(bias_of(parameter)).reshape(-1, rows)
        else:
            experts = self._header.tensors[source.tensors[0]].experts
            whole = torch.zeros((experts, rows), device=self.loaded.device)
        for slice_, weight in zip(source.slices, weights, strict=True):
            part = weight._selection.placement.part
            own = whole[part.experts.start : part.experts.stop, first_rows[slice_.tensor] :]
            yield own[:, part.rows.start : part.rows.stop]


def _joined(members: list[Weight], dimensions: int) -> Weight | FusedWeight:
    fused = fuse_as(members, dimensions)
    return fused if len(members) > 1 else fused.weights[0]
