"""The matmul engines: the layouts that each supports, its pipelines, and its occupancy."""

from collections.abc import Sequence
from dataclasses import dataclass

from qpack.format_spec.layouts.shipped import RAW, Layout
from qpack.format_spec.layouts.targets import FAMILIES, OLDEST_ARCH

# Up to this batch size, weights are never rounded to 16 bits.
EXACT_TOKENS = 16
# The pipelines that load a matmul's weights. REGISTERS double-buffers in registers, on any GPU. The
# others use cp.async into shared memory. With RING each warp reads its own activations; with
# STAGED, the given number of tile rows share one copy of them.
REGISTERS = "registers"
RING = "ring"
STAGED = {"staged2": 2, "staged4": 4}
ASYNC_ARCH = 80
STEP_COLS = 256
_LEAN_BLOCK_BYTES = 144


@dataclass(frozen=True)
class Engine:
    """A way to multiply a tile. `passes` lists the token counts that it has kernels for."""

    name: str
    source: str
    oldest_arch: int
    passes: tuple[int, ...]
    largest_batch: int

    def tokens_for(self, batch: int) -> int:
        return next((tokens for tokens in self.passes if tokens >= batch), self.passes[-1])

    def warps(self, layouts: Sequence[Layout], dtype: str, tokens: int, pipeline: str) -> int:
        """The warps that fit on an SM without spills, at 128, 168 or 255 registers a thread."""
        if pipeline == RING and tokens == EXACT_TOKENS:
            return 12
        if pipeline != REGISTERS:
            return 16 if tokens <= EXACT_TOKENS else 8
        block_bytes = max(layout.contract.tile_bytes // layout.contract.rows for layout in layouts)
        is_lean = dtype == "float16" and block_bytes <= _LEAN_BLOCK_BYTES
        if tokens == self.passes[0]:
            return 16 if is_lean else 12
        return 8

    def ring(self, layout: Layout, tokens: int) -> int:
        """How many tiles the REGISTERS pipeline buffers."""
        if layout.contract.cols < STEP_COLS:
            return 4
        # At its largest token count an engine is compute-bound, and needs the registers.
        return 1 if tokens == self.passes[-1] else 2


TENSOR_CORE = Engine("TensorCore", "tensor_core_engine", FAMILIES["mma16"], (8, 16, 32, 64), 256)
ROW32 = Engine("Row32", "fma_engines", FAMILIES["row32"], (1, 4), 16)
PORTABLE = Engine("Portable", "fma_engines", OLDEST_ARCH, (1, 4), 16)


def engines_for(layout: Layout) -> tuple[Engine, ...]:
    """The engines that can multiply this layout, fastest first."""
    if layout.is_plain:
        return (TENSOR_CORE,) if layout.contract.tile_bytes <= 2 else ()
    return {"mma16": (TENSOR_CORE,), "row32": (ROW32,), RAW: (TENSOR_CORE, PORTABLE)}[layout.family]


def pipelines_for(layout: Layout, tokens: int, arch: int) -> list[str]:
    """The usable pipelines, likely best first. Raw blocks lack the alignment for cp.async."""
    if layout.family != "mma16" or arch < ASYNC_ARCH:
        return [REGISTERS]
    return [*(STAGED if tokens >= EXACT_TOKENS else ()), RING, REGISTERS]


def tile_height(layout: Layout) -> int:
    """How many rows a warp takes. Raw blocks are read 16 rows at a time."""
    return max(layout.contract.rows, 16)


def tile_width(layout: Layout) -> int:
    """How many columns a warp takes. Unquantized weights are read 32 at a time."""
    return max(layout.contract.cols, 32)
