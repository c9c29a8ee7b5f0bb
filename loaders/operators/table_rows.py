"""Lookups in a table that stays in the file. The host reads a step's rows, as one of its inputs."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np

from qpack.format_spec.base.errors import FormatError
from qpack.loaders.core.weight import Weight
from .base import Floats, Ids
from .dequantize import Dequantize

# Takes the tokens that a sequence has, and those that a step adds to it. It gives the ids of the
# rows that each of the new tokens looks up, shaped [token, row].
RowIds: TypeAlias = Callable[[list[int], list[int]], Ids]


def own_row(earlier: list[int], tokens: list[int]) -> Ids:
    """Each token looks up the row with its own id."""
    return np.array(tokens, np.int64)[:, None]


@dataclass(frozen=True)
class Table:
    weight: Weight
    row_ids: RowIds = own_row
    rows_per_token: int = 1

    @property
    def output_size(self) -> int:
        return self.rows_per_token * self.weight.shape[-1]


class TableRows:
    """The raw blocks of the rows that a step of `tokens` looks up. The processor decodes them."""

    def __init__(self, table: Table, tokens: int) -> None:
        self._table = table
        self._tensor = table.weight._selection.placement.tensor
        self.blocks = np.zeros((tokens * table.rows_per_token, self._tensor.row_bytes), np.uint8)

    def decode_into(self, out: Floats) -> Dequantize:
        """The operator that puts each token's rows side by side, in a contiguous buffer."""
        return Dequantize(self._tensor.type, self.blocks, out.reshape(len(self.blocks), -1))

    def fill(self, runs: Iterable[tuple[list[int], list[int]]]) -> None:
        """`runs` has the arguments of `row_ids`, for each sequence of the batch."""
        ids = np.concatenate([self._table.row_ids(*run).ravel() for run in runs]).astype(np.int64)
        tensor = self._tensor
        if (outside := ids[(ids < 0) | (ids >= tensor.rows)]).size:
            raise FormatError(f"{tensor.name!r} has {tensor.rows:,} rows, so no row {outside[0]}")
        weight = self._table.weight
        weight._backend.file_table(weight._selection.placement).read(ids, self.blocks)
