"""Where a loaded tensor lives and in what layout, and the processors that a load can target."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from enum import Enum, StrEnum, auto
from functools import cached_property

import msgspec

from qpack.format_spec.artifact.manifest import Tensor
from qpack.format_spec.artifact.transforms import (
    Tiling,
    tiling_into,
)
from qpack.format_spec.base.sizes import round_up
from qpack.format_spec.layouts.shipped import RAW, Layout
from qpack.format_spec.layouts.targets import families_of
from .dtypes import ITEM_BYTES
from .parts import Part

# cudaMalloc's alignment, so weights that share an allocation are as aligned as separate ones.
ALIGNMENT = 256


class Concern(Enum):
    """Why a load warns about a tensor."""

    MISMATCH = auto()
    FAILED_SELF_TEST = auto()
    SLOWER_FAMILY = auto()
    EXPANDED = auto()
    UNSUPPORTED = auto()
    NO_CPU_KERNELS = auto()
    NO_KERNEL_FOR_TYPE = auto()
    LOW_MEMORY = auto()


class Home(StrEnum):
    """Where a tensor's bytes live, whichever processor multiplies them."""

    GPU = "gpu"
    # Pinned host memory, which the GPU's kernels read across the bus.
    PINNED = "pinned"
    # Memory-mapped from the file, so processes share it through the OS page cache.
    MAPPED = "mapped"
    # A copy in this process's memory.
    MEMORY = "memory"
    # Read from the file, and checked, at each use.
    FILE = "file"


class Cpu(msgspec.Struct, frozen=True, tag=True):
    """The CPU's settings. If `fault` is set, it says why there are no kernels; NumPy is used."""

    threads: int = 1
    activations: str = "exact"
    instruction_set: str | None = None
    fault: str | None = None


class Gpu(msgspec.Struct, frozen=True, tag=True):
    """A GPU to plan for. `failed` names the layout families that failed their self-tests on it."""

    arch: int
    failed: frozenset[str] = frozenset()

    @property
    def families(self) -> list[str]:
        return [family for family in families_of(self.arch) if family not in self.failed]


@dataclass(frozen=True)
class Placement:
    """How one tensor is loaded.

    It is held as quantized blocks in `layout`, as unquantized numbers of `dtype`, or, if both are
    None, just as the file has it. Of a table that stays in the file, nothing is held.
    """

    part: Part
    path: str
    reason: str
    layout: Layout | None = None
    dtype: str | None = None
    concern: Concern | None = None
    home: Home = Home.GPU
    is_table: bool = False

    @property
    def tensor(self) -> Tensor:
        return self.part.tensor

    @property
    def format(self) -> str:
        """The name of its layout, of its dtype, or else of its ggml type."""
        return self.layout.name if self.layout else self.dtype or self.tensor.type.name

    @cached_property
    def tiling(self) -> Tiling | None:
        if self.layout is None or self.layout.variant == RAW:
            return None
        return tiling_into(self.layout, self.tensor)

    @property
    def is_moved(self) -> bool:
        """Whether the GPU rearranges its bytes into tiles, rather than just receiving a copy."""
        tiling = self.tiling
        return tiling is not None and not (self.path == "packed" and tiling.tiled.is_sequential)

    @property
    def is_expanded(self) -> bool:
        return self.concern is Concern.EXPANDED

    @cached_property
    def nbytes(self) -> int:
        if self.path == "unsupported" or self.is_table:
            return 0
        if self.dtype:
            return math.prod(self.tensor.shape) * ITEM_BYTES[self.dtype]
        return tiling.nbytes if (tiling := self.tiling) else self.tensor.nbytes

    @property
    def has_experts(self) -> bool:
        """Whether a token reads only some of its matrices. Attention's heads are all read."""
        return len(self.tensor.shape) > 2 and ".attn_" not in self.tensor.name and self.nbytes > 0

    @property
    def aligned_bytes(self) -> int:
        return round_up(self.nbytes, ALIGNMENT)


def without_tables(placements: Iterable[Placement]) -> list[Placement]:
    """Those that a load reads."""
    return [placement for placement in placements if not placement.is_table]
