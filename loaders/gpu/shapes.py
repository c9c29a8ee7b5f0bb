"""How a matmul is spread over a GPU."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import msgspec

from .catalog import DEFAULT_CACHE_MODE, Engine, Kernel, cache_modes_for, matmul_kernel
from .matrix import Matrix

# At 128 registers a thread. With a tile on the way for each, an H100 has 5 MB in flight.
_RESIDENT_WARPS = 16
# A last multiprocessor or two left idle costs less than halving each warp's work.
_FULL = 0.9


class LaunchShape(msgspec.Struct, frozen=True):
    """A thread block takes `row_warps` tile rows, and `split` warps share each one's columns."""

    split: int
    row_warps: int
    cache_mode: str = DEFAULT_CACHE_MODE


@dataclass(frozen=True)
class Problem:
    """One launch: matrices of one layout that share an input, and the tokens of one pass."""

    matrices: Sequence[Matrix]
    engine: Engine
    dtype: str
    tokens: int

    def kernel(self, cache_mode: str = DEFAULT_CACHE_MODE) -> Kernel:
        layout = self.matrices[0].layout
        return matmul_kernel(layout.name, self.engine, self.dtype, self.tokens, cache_mode)

    @cached_property
    def key(self) -> str:
        rows = "+".join(str(matrix.rows) for matrix in self.matrices)
        return f"{self.kernel().name} {rows}x{self.matrices[0].cols}"

    def candidates(self, arch: int) -> list[LaunchShape]:
        most, first = self.engine.max_warps(self.tokens), self.matrices[0]
        modes = cache_modes_for(first.layout, self.dtype, self.tokens)
        return [
            LaunchShape(split, row_warps, mode)
            for split in range(1, min(most, first.blocks) + 1)
            if split.bit_count() == 1 or first.blocks % split == 0
            for row_warps in (1, 2, 4, 8)
            if split * row_warps <= most
            for mode in modes
            if self.kernel(mode).oldest_arch <= arch
        ]

    def default_shape(self, multiprocessors: int) -> LaunchShape:
        most, blocks = self.engine.max_warps(self.tokens), self.matrices[0].blocks
        tile_rows = sum(matrix.tile_rows for matrix in self.matrices)
        wanted_warps = _FULL * multiprocessors * min(_RESIDENT_WARPS, 256 // min(self.tokens, 32))
        split = 1
        while tile_rows * split < wanted_warps and 2 * split <= min(most, blocks):
            split *= 2
        # Tile rows of one thread block share their activations in L1, which from 16 tokens on
        # outweigh the weights. Below that, small blocks spread more evenly.
        wanted_rows = 4 if self.tokens >= 16 else max(1, 4 // split)
        row_warps = 1
        while 2 * row_warps <= min(wanted_rows, most // split):
            if tile_rows / (2 * row_warps) < _FULL * multiprocessors:
                break
            row_warps *= 2
        return LaunchShape(split, row_warps)
