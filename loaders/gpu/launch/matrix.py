"""The location and layout of a weight matrix in device memory."""

from dataclasses import dataclass, replace

from qpack.format_spec.artifact.transforms import padded_rows_for
from qpack.format_spec.base.sizes import ceil_div
from qpack.format_spec.layouts.moves import plane_strides
from qpack.format_spec.layouts.plain import PLAIN_LAYOUTS
from qpack.format_spec.layouts.shipped import Layout
from qpack.loaders.gpu.engines import tile_height, tile_width
from qpack.loaders.gpu.runtime.device import Array2D


@dataclass(frozen=True)
class Matrix:
    """A matrix of raw blocks or packed tiles, which start at the address `tiles`.

    `side_plane` is the address of the layout's second plane, if any, which has `side_stride` rows
    for each group of columns. In expert weights, the next expert starts `expert_rows` rows later,
    and `tensor` is the index of these weights among those of one matmul.
    """

    layout: Layout
    rows: int
    cols: int
    tiles: int
    side_plane: int = 0
    side_stride: int = 0
    fits_float16: bool = True
    expert_rows: int = 0
    tensor: int = 0

    @staticmethod
    def of_numbers(table: Array2D) -> "Matrix":
        """Wrap unquantized weights. Kernels never round those, so `fits_float16` stays true."""
        return Matrix.at(table.address, PLAIN_LAYOUTS[table.dtype], table.rows, table.cols)

    @staticmethod
    def at(
        address: int,
        layout: Layout,
        rows: int,
        cols: int,
        expert: int = 0,
        experts: int = 1,
        fits_float16: bool = True,
    ) -> "Matrix":
        """The matrix at `address`, or one expert of the expert weights that start there."""
        contract = layout.contract
        padded = padded_rows_for(rows, contract)
        planes = plane_strides(contract, experts * padded // contract.rows, cols // contract.cols)
        side = (address + planes[1].start, experts * padded) if len(planes) > 1 else (0, 0)
        stack = Matrix(layout, experts * padded, cols, address, *side, fits_float16, padded)
        return stack.some_rows(range(expert * padded, expert * padded + rows))

    @property
    def blocks(self) -> int:
        return self.cols // self.layout.contract.cols

    @property
    def row_tiles(self) -> int:
        return self.cols // tile_width(self.layout)

    @property
    def tile_height(self) -> int:
        return tile_height(self.layout)

    @property
    def tile_rows(self) -> int:
        return ceil_div(self.rows, self.tile_height)

    @property
    def expert_bytes(self) -> int:
        """The stride between experts' tiles."""
        return self.some_rows(range(self.expert_rows, self.expert_rows)).tiles - self.tiles

    def some_rows(self, rows: range) -> "Matrix":
        """A view of some rows, which must start at a tile boundary."""
        contract = self.layout.contract
        skipped, within = divmod(rows.start, contract.rows)
        assert within == 0
        main, *side = plane_strides(contract, self.side_stride // contract.rows, self.blocks)
        return replace(
            self,
            rows=len(rows),
            tiles=self.tiles + skipped * main.tile_row,
            side_plane=self.side_plane + skipped * side[0].tile_row if side else 0,
        )

    def fields(
        self, first_output: int = 0, first_thread_block: int = 0, kind: int = 0
    ) -> tuple[int, ...]:
        """The fields of the MATRIX struct, in order."""
        place = (self.tiles, self.side_plane, self.expert_bytes, self.expert_rows, self.side_stride)
        return (*place, self.rows, first_output, first_thread_block, kind, self.tensor)


def as_matrix(weights: Matrix | Array2D) -> Matrix:
    return weights if isinstance(weights, Matrix) else Matrix.of_numbers(weights)
