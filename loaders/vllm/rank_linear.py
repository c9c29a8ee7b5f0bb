"""One rank's shard of a matrix, with the shapes that vLLM's layer expects. Imports no vLLM."""

from collections.abc import Sequence
from itertools import pairwise

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from qpack.loaders.core.weight import members_of
from qpack.loaders.models.tensor_map import Permutation
from qpack.loaders.torch.scaled import LoadedMatrix, linear

Places = NDArray[np.int64]


class RankLinear(nn.Module):
    """Multiplies by the columns `cols` of `matrix`, and pads its outputs to `rows`.

    The weight may hold more columns, to complete its quantization blocks; their inputs are
    zero-padded. `order` permutes the outputs.
    """

    order: Tensor | None

    def __init__(
        self, matrix: LoadedMatrix, cols: range, rows: int, order: Tensor | None = None
    ) -> None:
        super().__init__()
        self.linear = linear(matrix)
        held = members_of(matrix.weight)[0].span[1]
        self._margins = (cols.start - held.start, held.stop - cols.stop)
        self.width = len(cols)
        self._padding = rows - matrix.weight.shape[0]
        self.register_buffer("order", order, persistent=False)

    def forward(self, x: Tensor) -> Tensor:
        if self._margins != (0, 0):
            x = nn.functional.pad(x, self._margins)
        y: Tensor = self.linear(x)
        if self.order is not None:
            y = y.index_select(-1, self.order)
        return nn.functional.pad(y, (0, self._padding)) if self._padding else y


class ScatteredColumns(nn.Module):
    """A linear layer whose columns lie in several ranges of a matrix, one for each of `parts`.

    `order` permutes the inputs into the file's order.
    """

    order: Tensor

    def __init__(self, parts: Sequence[RankLinear], order: Tensor) -> None:
        super().__init__()
        self.parts = nn.ModuleList(parts)
        self._widths = [part.width for part in parts]
        self.register_buffer("order", order, persistent=False)

    def forward(self, x: Tensor) -> Tensor:
        inputs = torch.split(x.index_select(-1, self.order), self._widths, -1)
        first, *others = (
            part(columns.contiguous()) for part, columns in zip(self.parts, inputs, strict=True)
        )
        total: Tensor = sum(others, first)
        return total


def in_file(order: Permutation | None, length: int) -> Places:
    """For each of `length` rows or columns in transformers' order, its place in the file."""
    places = np.arange(length)
    return places.reshape(-1, len(order.places))[:, order.places].flatten() if order else places


def as_ranges(places: Places) -> tuple[list[range], Places | None]:
    """`places` as ascending ranges, and the index of each in those. None if they are in order."""
    ascending = np.sort(places)
    starts = [0, *(np.flatnonzero(np.diff(ascending) != 1) + 1), len(places)]
    order = None if np.array_equal(ascending, places) else ascending.searchsorted(places)
    ranges = [range(ascending[start], ascending[stop - 1] + 1) for start, stop in pairwise(starts)]
    return ranges, order
