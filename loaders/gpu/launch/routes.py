"""Assign the (token, expert) pairs of an MoE matmul to thread blocks."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from qpack.format_spec.base.sizes import ceil_div, round_up
from qpack.loaders.gpu.catalog import SORT_PAIRS, WARP
from qpack.loaders.gpu.runtime.device import Array2D, Stream
from .arguments import DTYPE_CODES, GATE_CODES, ROUTES, StructArgument, id_fields, struct
from .quantized import MAX_GRID_Y, ProductLaunch

_MOST_THREADS = 1024


@dataclass(frozen=True)
class Routes:
    """MoE routing, as `Routes` in product.cu. `ids` and `factors` have an element for each pair."""

    ids: Array2D
    held: range
    all_experts: int
    factors: Array2D | None = None
    runs: Array2D | None = None
    moves: int = 0
    # Indices among the held experts. By default, all of them.
    wanted: range | None = None
    # The address of a float32 for each held expert, which scales its result.
    scales: int = 0

    @property
    def tokens(self) -> int:
        return self.ids.rows

    @property
    def pairs(self) -> int:
        return self.ids.rows * self.ids.cols

    def sorted(self, stream: Stream, slots: int, scratch: Callable[[int], int]) -> "Routes":
        """Group the pairs by expert into runs of `slots`, with enough spare runs for any ids."""
        rows = math.prod(_grid_of(self.pairs // slots + min(len(self.held) + 1, self.pairs)))
        nbytes = 4 * (rows * slots + 2 + len(self.held))
        runs = Array2D.dense(scratch(nbytes), "int32", rows, slots)
        stream.device.zero(stream.handle, runs.address, nbytes)
        sizes = (np.int32(self.pairs), np.int32(slots))
        addresses = (np.uint64(runs.address), np.uint64(runs.end))
        block = (min(round_up(self.pairs, WARP), _MOST_THREADS), 1, 1)
        stream.launch(SORT_PAIRS, (1, 1, 1), block, self.as_struct(), *sizes, *addresses)
        return replace(self, runs=runs)

    def multiply(
        self,
        stream: Stream,
        launch: ProductLaunch,
        x: Array2D,
        bias: Array2D | None,
        y: Array2D,
        gate_of_y: str | None = None,
    ) -> None:
        routes = self.as_struct(self.pairs // x.rows, bias.stride if bias else 0, gate_of_y)
        runs = _grid_of(self.runs.rows) if self.runs else (self.pairs, 1)
        launch.multiply(stream, x, bias, y, routes=routes.tobytes(), runs=runs)

    def as_struct(
        self, pairs_in_input: int = 1, bias_stride: int = 0, gate_of_y: str | None = None
    ) -> StructArgument:
        wanted = self.wanted or range(len(self.held))
        return struct(
            ROUTES,
            ids=id_fields(self.ids),
            runs=self.runs.address if self.runs else 0,
            factors=self.factors.address if self.factors else 0,
            scales=self.scales,
            moves=self.moves,
            first_wanted=wanted.start,
            wanted=len(wanted),
            first_expert=self.held.start,
            experts=len(self.held),
            all_experts=self.all_experts,
            pairs_in_input=pairs_in_input,
            bias_stride=bias_stride,
            factor_dtype=DTYPE_CODES[self.factors.dtype] if self.factors else 0,
            gate_of_y=GATE_CODES[gate_of_y],
        )


def _grid_of(runs: int) -> tuple[int, int]:
    depth = ceil_div(runs, MAX_GRID_Y)
    return ceil_div(runs, depth), depth
