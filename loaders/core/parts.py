"""The part of a tensor that one rank loads."""

import dataclasses
import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Literal, NamedTuple

import numpy as np
from msgspec.structs import replace

from qpack.format_spec.artifact.manifest import Tensor
from qpack.format_spec.base.digests import Bytes
from qpack.format_spec.base.errors import UsageError
from qpack.format_spec.base.sizes import ceil_div, round_up, whole_number
from qpack.format_spec.store import Store


@dataclass(frozen=True)
class Shard:
    """Tells `load` to take part `rank` of `ranks` of a tensor, for tensor or expert parallelism.

    The tensor is split `by` "rows", "cols" or "experts", at multiples of `multiple` and never
    inside a quantization block. If the split is uneven, earlier ranks get more. For a vector,
    "rows" and "cols" both mean its only axis.
    """

    by: Literal["rows", "cols", "experts"]
    rank: int
    ranks: int
    multiple: int = 1

    def __post_init__(self) -> None:
        if not isinstance(self.by, str) or self.by not in ("rows", "cols", "experts"):
            raise UsageError(f"a shard is cut by 'rows' or 'cols' or 'experts', not {self.by!r}")
        for field in ("rank", "ranks", "multiple"):
            number = whole_number(f"a shard's {field}", getattr(self, field))
            object.__setattr__(self, field, number)
        if not 0 <= self.rank < self.ranks:
            raise UsageError(f"there is no rank {self.rank} among {self.ranks}")
        if self.multiple < 1:
            raise UsageError(f"a shard's multiple must be positive, not {self.multiple}")

    def span(self, length: int, block: int = 1) -> range:
        """This shard's range on an axis of `length` items, which come in blocks of `block`."""
        unit = math.lcm(self.multiple, block)
        each, extra = divmod(ceil_div(length, unit), self.ranks)
        first_unit = self.rank * each + min(self.rank, extra)
        units = each + 1 if self.rank < extra else each
        start = first_unit * unit
        stop = start + units * unit
        return range(min(start, length), min(stop, length))


@dataclass(frozen=True)
class Cut(Shard):
    """A shard of the `wanted` rows or columns, widened to whole quantization blocks.

    vLLM splits tensors equally, so a boundary may fall inside a block. Both ranks then hold that
    block and multiply the other's columns by zeros, which costs less than the exchange of
    activations that unequal shards would need.
    """

    rank: int = 0
    ranks: int = 1
    wanted: range = range(0)

    def span(self, length: int, block: int = 1) -> range:
        return range(self.wanted.start // block * block, round_up(self.wanted.stop, block))


class Slice(NamedTuple):
    """A tensor's name, and the shard of it to load (None for all of it)."""

    tensor: str
    shard: Shard | None = None


@dataclass(frozen=True)
class Part:
    """The experts, rows and columns of the tensor `source` that a load takes.

    If it takes several parts of one tensor, each after the first is named by its `alias`.
    """

    source: Tensor
    experts: range
    rows: range
    cols: range
    alias: str | None = None

    @staticmethod
    def of(source: Tensor, shard: Shard | None = None) -> "Part":
        whole = Part(source, range(source.experts), range(source.rows), range(source.cols))
        if shard is None:
            return whole
        if not (source.shape and source.type.decodable):
            raise UsageError(f"tensor {source.name!r} is a scalar or of an unknown type: no shards")
        if shard.by == "experts":
            if len(source.shape) != 3:
                raise UsageError(
                    f"tensor {source.name!r} has shape {source.shape}, so it is no tensor of "
                    "experts; a matrix with a row for each expert is cut by 'rows'"
                )
            return dataclasses.replace(whole, experts=shard.span(source.experts))
        if shard.by == "rows" and len(source.shape) > 1:
            return dataclasses.replace(whole, rows=shard.span(source.rows))
        return dataclasses.replace(whole, cols=shard.span(source.cols, source.type.block_weights))

    @property
    def is_whole(self) -> bool:
        held = (len(self.experts), len(self.rows), len(self.cols))
        return held == (self.source.experts, self.source.rows, self.source.cols)

    @cached_property
    def tensor(self) -> Tensor:
        """The part as a tensor of its own. Only its name, type, shape and size are meaningful."""
        named = replace(self.source, name=self.alias) if self.alias else self.source
        if self.is_whole:
            return named
        stack = self.source.shape[:-2] if len(self.source.shape) > 3 else (len(self.experts),)
        shape = (*stack, len(self.rows), len(self.cols))
        nbytes = len(self.experts) * len(self.rows) * len(self._col_bytes)
        return replace(named, shape=shape[-len(self.source.shape) :], nbytes=nbytes)

    @property
    def all_rows(self) -> range:
        """The part's row numbers, counted across all its experts, as `groups` and `read` use."""
        return range(len(self.experts) * len(self.rows) if self.tensor.nbytes else 0)

    def groups(self, store: Store, rows: range) -> Iterator[range]:
        """Split `rows` into groups that each lie in one chunk, or are one row that spans chunks."""
        row = rows.start
        while row < rows.stop:
            start = self._start_of(row)
            chunk = store.chunks_covering(self.source, range(start, start + 1)).start
            count = (store.source_span(self.source, chunk).stop - start) // self.source.row_bytes
            if len(self.rows) < self.source.rows:
                count = min(count, len(self.rows) - row % len(self.rows))
            stop = min(row + max(count, 1), rows.stop)
            yield range(row, stop)
            row = stop

    def read(self, store: Store, group: range) -> Bytes:
        """Read the raw blocks of one range from `groups`, shaped [row, byte]."""
        start = self._start_of(group.start)
        width = self.source.row_bytes
        whole_rows = store.read_source(self.source, range(start, start + len(group) * width))
        wanted = whole_rows.reshape(-1, width)[:, self._col_bytes.start : self._col_bytes.stop]
        return np.ascontiguousarray(wanted)

    def chunks(self, store: Store) -> list[int]:
        """The indices of the file's chunks that hold any of this part."""
        if self.is_whole:
            return list(range(self.source.chunks.count))
        found: set[int] = set()
        for group in self.groups(store, self.all_rows):
            start = self._start_of(group.start)
            span = range(start, start + len(group) * self.source.row_bytes)
            found.update(store.chunks_covering(self.source, span))
        return sorted(found)

    @property
    def _col_bytes(self) -> range:
        kind = self.source.type
        start, stop = (col // kind.block_weights for col in (self.cols.start, self.cols.stop))
        return range(start * kind.block_bytes, stop * kind.block_bytes)

    def _start_of(self, row: int) -> int:
        expert, within = divmod(row, len(self.rows))
        first_row = (self.experts.start + expert) * self.source.rows + self.rows.start
        return (first_row + within) * self.source.row_bytes
