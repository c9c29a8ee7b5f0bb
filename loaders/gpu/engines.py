"""The ways that a GPU multiplies a tile, which layouts each takes, and its occupancy."""

from collections.abc import Sequence
from dataclasses import dataclass

from qpack.format_spec.layouts.shipped import RAW, Layout
from qpack.format_spec.layouts.targets import FAMILIES, OLDEST_ARCH

# Up to this batch, no weight is rounded.
EXACT_TOKENS = 16
# How a matmul is fed. The ring of registers runs on any GPU; the others are a ring in shared
# memory, with activations that each warp reads for itself, or that so many tile rows share.
REGISTERS, RING = "registers", "ring"
STAGED = {"staged2": 2, "staged4": 4}
ASYNC_ARCH = 80
STEP_COLS = 256
_LEAN_BLOCK_BYTES = 144


@dataclass(frozen=True)
class Engine:
    """A way to multiply a tile, with a kernel for each number of tokens in `passes`."""

    name: str
    source: str
    oldest_arch: int
    passes: tuple[int, ...]
    largest_batch: int

    def tokens_for(self, batch: int) -> int:
        return next((tokens for tokens in self.passes if tokens >= batch), self.passes[-1])

    def warps(self, layouts: Sequence[Layout], dtype: str, tokens: int, pipeline: str) -> int:
        """How many fit a multiprocessor without spills, at 128, 168 or 255 registers a thread."""
        if pipeline == RING and tokens == EXACT_TOKENS:
            return 12
        if pipeline != REGISTERS:
            return 16 if tokens <= EXACT_TOKENS else 8
        block_bytes = max(one.contract.tile_bytes // one.contract.rows for one in layouts)
        is_lean = dtype == "float16" and block_bytes <= _LEAN_BLOCK_BYTES
        if tokens == self.passes[0]:
            return 16 if is_lean else 12
        return 8

    def ring(self, layout: Layout, tokens: int) -> int:
        """How many tiles a ring of registers holds."""
        if layout.contract.cols < STEP_COLS:
            return 4
        # At its most tokens an engine is bound by arithmetic, and needs the registers for that.
        return 1 if tokens == self.passes[-1] else 2


TENSOR_CORE = Engine("TensorCore", "tensor_core_engine", FAMILIES["mma16"], (8, 16, 32, 64), 256)
ROW32 = Engine("Row32", "fma_engines", FAMILIES["row32"], (1, 4), 16)
PORTABLE = Engine("Portable", "fma_engines", OLDEST_ARCH, (1, 4), 16)


def engines_for(layout: Layout) -> tuple[Engine, ...]:
    """Fastest first."""
    if layout.is_plain:
        return (TENSOR_CORE,) if layout.contract.tile_bytes == 2 else ()
    return {"mma16": (TENSOR_CORE,), "row32": (ROW32,), RAW: (TENSOR_CORE, PORTABLE)}[layout.family]


def pipelines_for(layout: Layout, tokens: int, arch: int) -> list[str]:
    """The likely best come first. Raw blocks are not aligned as cp.async needs."""
    if layout.family != "mma16" or arch < ASYNC_ARCH:
        return [REGISTERS]
    return [*(STAGED if tokens >= EXACT_TOKENS else ()), RING, REGISTERS]


def tile_height(layout: Layout) -> int:
    """How many rows a warp takes. Raw blocks are read 16 rows at a time."""
    return max(layout.contract.rows, 16)


def tile_width(layout: Layout) -> int:
    """How many columns a warp takes. Plain numbers are read 32 at a time."""
    return max(layout.contract.cols, 32)
