"""Transforms, the steps from GGUF blocks to tiles: choosing them, and running them in NumPy."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np

from qpack.format_spec.base import limits
from qpack.format_spec.base.digests import Bytes
from qpack.format_spec.base.sizes import round_up
from qpack.format_spec.layouts import moves
from qpack.format_spec.layouts.contracts import Contract
from qpack.format_spec.layouts.shipped import LAYOUTS, RAW, Layout, find_layout
from .manifest import ChangeLayout, PadRows, Tensor, Transform

SHIPPED_CONTRACTS = {name: layout.contract for name, layout in LAYOUTS.items()}


@dataclass(frozen=True)
class Tiling:
    """The geometry of a packed tensor. An ordinary matrix counts as one expert.

    Rows are numbered through all experts, without padding. A tile row is the tiles that cover
    `tiled.rows` whole rows; tile rows are numbered likewise, but include the padding.
    """

    raw: Contract
    tiled: Contract
    experts: int
    rows: int
    padded_rows: int
    blocks: int

    @property
    def row_bytes(self) -> int:
        return self.blocks * self.raw.tile_bytes

    @property
    def expert_tile_rows(self) -> int:
        return self.padded_rows // self.tiled.rows

    @property
    def tile_rows(self) -> int:
        return self.experts * self.expert_tile_rows

    @property
    def tile_row_bytes(self) -> int:
        return self.blocks * self.tiled.tile_bytes

    @property
    def nbytes(self) -> int:
        return self.tile_rows * self.tile_row_bytes

    def tile_rows_in(self, span: range) -> range:
        """The tile rows in a byte range of the packed tensor."""
        return range(span.start // self.tile_row_bytes, span.stop // self.tile_row_bytes)

    def rows_in(self, tile_rows: range) -> range:
        return range(self._rows_before(tile_rows.start), self._rows_before(tile_rows.stop))

    def tile_rows_of(self, rows: range) -> range:
        return range(self._tile_row_of(rows.start), self._tile_row_of(rows.stop - 1) + 1)

    def _rows_before(self, tile_row: int) -> int:
        expert, within = divmod(tile_row, self.expert_tile_rows)
        return expert * self.rows + min(within * self.tiled.rows, self.rows)

    def _tile_row_of(self, row: int) -> int:
        expert, within = divmod(row, self.rows)
        return expert * self.expert_tile_rows + within // self.tiled.rows

    def _real_rows(self, tile_rows: range) -> np.typing.NDArray[np.bool_]:
        padded = np.arange(tile_rows.start * self.tiled.rows, tile_rows.stop * self.tiled.rows)
        return padded % self.padded_rows < self.rows

    def apply(self, source: Bytes, tile_rows: range, buffer: Bytes | None = None) -> Bytes:
        """Pack the GGUF bytes of `rows_in(tile_rows)` into a chunk of tiles."""
        rows = source.reshape(-1, self.row_bytes)
        if len(rows) < len(tile_rows) * self.tiled.rows:
            padded = np.zeros((len(tile_rows) * self.tiled.rows, self.row_bytes), np.uint8)
            padded[self._real_rows(tile_rows)] = rows
            rows = padded
        return moves.pack(self.raw, self.tiled, rows, buffer)

    def undo(self, chunk: Bytes, tile_rows: range) -> Bytes:
        rows = moves.unpack(self.raw, self.tiled, chunk, self.blocks)
        if len(rows) > len(self.rows_in(tile_rows)):
            rows = rows[self._real_rows(tile_rows)]
        return rows.reshape(-1)


def trace(
    tensor: Tensor, transforms: tuple[Transform, ...], contracts: Mapping[str, Contract]
) -> Tiling | None:
    """The tiling that a list of transforms produces, or None for an empty list."""
    tiling = None
    padded_rows = tensor.rows
    for step in transforms:
        if isinstance(step, PadRows):
            padded_rows = step.rows
        else:
            raw = contracts[step.source]
            tiled = contracts[step.target]
            tiling = Tiling(raw, tiled, tensor.experts, tensor.rows, padded_rows, tensor.blocks)
    return tiling


def padded_rows_for(rows: int, contract: Contract) -> int:
    return round_up(rows, contract.row_multiple)


def transforms_into(layout: Layout, tensor: Tensor) -> tuple[Transform, ...]:
    padded_rows = padded_rows_for(tensor.rows, layout.contract)
    change = ChangeLayout(replace(layout, variant=RAW).name, layout.name)
    return (change,) if padded_rows == tensor.rows else (PadRows(padded_rows), change)


def tiling_of(layout: Layout, rows: int, cols: int, experts: int = 1) -> Tiling:
    raw = SHIPPED_CONTRACTS[replace(layout, variant=RAW).name]
    tiled = layout.contract
    return Tiling(raw, tiled, experts, rows, padded_rows_for(rows, tiled), cols // tiled.cols)


def tiling_into(layout: Layout, tensor: Tensor) -> Tiling:
    return tiling_of(layout, tensor.rows, tensor.cols, tensor.experts)


def has_short_rows(tensor: Tensor) -> bool:
    """Whether the tensor's raw chunks hold whole rows."""
    return 0 < tensor.row_bytes <= limits.MAX_PACKED_ROW_BYTES


def raw_chunk_unit(tensor: Tensor) -> int:
    """The size that a chunk of GGUF bytes is a multiple of: a row, or a block for long rows."""
    return tensor.row_bytes if has_short_rows(tensor) else tensor.type.block_bytes or 1


def no_layout_reason(tensor: Tensor, family: str) -> str:
    """Why a tensor was not packed. Never reword it: loaders match this text in older artifacts."""
    return f"{tensor.type.name} has no {family} layout"


def choose_layout(tensor: Tensor, family: str) -> Layout | str:
    """The tensor's layout in a family, or the reason that it has none."""
    kind = tensor.type
    if not kind.known:
        return f"{kind.name} is unknown"
    if kind.block_weights == 1:
        return f"{kind.name} is not quantized"
    layout = find_layout(kind.name, family)
    if layout is None:
        return no_layout_reason(tensor, family)
    if tensor.nbytes == 0:
        return "it is empty"
    if len(tensor.shape) < 2:
        return "it is not a matrix"
    if not has_short_rows(tensor):
        return f"its rows are over {limits.MAX_PACKED_ROW_BYTES:,} bytes"
    return layout
