"""What a load does with each tensor: a pure function of a manifest and a few device facts."""

import math
import shlex
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from enum import Enum, StrEnum, auto
from functools import partial
from pathlib import Path

import msgspec

from ..format_spec.artifact.manifest import REQUIRES_ZSTD, Manifest, Tensor
from ..format_spec.artifact.transforms import (
    Tiling,
    choose_layout,
    no_layout_reason,
    tiling_into,
    trace,
)
from ..format_spec.base.errors import UsageError, first_and_more
from ..format_spec.base.sizes import round_up
from ..format_spec.gguf.shards import retargeted_name
from ..format_spec.layouts.ggml_types import FLOAT_DTYPES, NUMBER_DTYPES
from ..format_spec.layouts.shipped import RAW, Layout, find_layout, recognise
from ..format_spec.layouts.targets import FAMILIES, families_of
from .dtypes import ITEM_BYTES
from .parts import Part

MISMATCH_POLICIES = ("raw", "repack", "error")
ACTIVATIONS = ("exact", "int8")
# The tiles that the CPU multiplies.
CPU_FAMILY = "mma16"
_REPACK_ADVICE = "; on_mismatch='repack' packs it"
# What cudaMalloc gives, so a weight that shares an allocation is as well placed as one alone.
ALIGNMENT = 256
# Kernels count rows and columns in 32 bits; the margin is for padding.
MAX_EXTENT = 2**31 - 2**16


class Concern(Enum):
    """Why a load warns about a tensor."""

    MISMATCH = auto()
    FAILED_CHECK = auto()
    SLOWER_FAMILY = auto()
    EXPANDED = auto()
    UNSUPPORTED = auto()
    NO_CPU_KERNELS = auto()
    NO_KERNEL_FOR_TYPE = auto()


class Home(StrEnum):
    """Where a tensor's bytes live, whichever processor multiplies them."""

    GPU = "gpu"
    # The artifact's own pages, which the kernel's page cache shares among processes.
    MAPPED = "mapped"
    # A copy in this process's memory.
    MEMORY = "memory"
    # Read from the file, and checked, at each use.
    FILE = "file"


class Cpu(msgspec.Struct, frozen=True, tag=True):
    """How the CPU multiplies. With a `fault`, the reason that it has no kernels, it uses NumPy."""

    threads: int = 1
    activations: str = "exact"
    instruction_set: str | None = None
    fault: str | None = None


class Gpu(msgspec.Struct, frozen=True, tag=True):
    """`failed` holds the families whose kernels gave a wrong answer on it."""

    arch: int
    failed: frozenset[str] = frozenset()

    @property
    def families(self) -> list[str]:
        return [family for family in families_of(self.arch) if family not in self.failed]


@dataclass(frozen=True)
class Placement:
    """A loaded tensor: in `layout`, as numbers of `dtype`, or with neither, as the file has it."""

    part: Part
    path: str
    reason: str
    layout: Layout | None = None
    dtype: str | None = None
    concern: Concern | None = None
    home: Home = Home.GPU

    @property
    def tensor(self) -> Tensor:
        return self.part.tensor

    @property
    def format(self) -> str:
        """The name of its layout, of its dtype, or else of its ggml type."""
        return self.layout.name if self.layout else self.dtype or self.tensor.type.name

    @property
    def tiling(self) -> Tiling | None:
        if self.layout is None or self.layout.variant == RAW:
            return None
        return tiling_into(self.layout, self.tensor)

    @property
    def is_moved(self) -> bool:
        """Whether its tiles are made on the device, and not just copied there."""
        tiling = self.tiling
        return tiling is not None and not (self.path == "packed" and tiling.tiled.is_sequential)

    @property
    def is_expanded(self) -> bool:
        return self.concern is Concern.EXPANDED

    @property
    def nbytes(self) -> int:
        if self.path == "unsupported":
            return 0
        if self.dtype:
            return math.prod(self.tensor.shape) * ITEM_BYTES[self.dtype]
        return tiling.nbytes if (tiling := self.tiling) else self.tensor.nbytes

    @property
    def aligned_bytes(self) -> int:
        return round_up(self.nbytes, ALIGNMENT)


@dataclass(frozen=True)
class Planner:
    """Plans for a GPU or for the CPU. A plain GGUF's manifest has no target.

    `path` and `source` are the files that the user named, for the command in a warning.
    """

    manifest: Manifest
    processor: Gpu | Cpu
    on_mismatch: str = "raw"
    beyond_float16: frozenset[str] = frozenset()
    path: Path = Path("MODEL.qpack")
    source: Path | None = None

    def __post_init__(self) -> None:
        if str(self.on_mismatch) not in MISMATCH_POLICIES:
            raise UsageError(
                f"on_mismatch is {self.on_mismatch!r}; it must be 'raw', 'repack' or 'error'"
            )

    @property
    def gpu(self) -> Gpu | None:
        return self.processor if isinstance(self.processor, Gpu) else None

    def place(self, part: Part) -> Placement:
        kind = part.tensor.type
        if not kind.decodable:
            reason = f"{kind.name} is unknown" if not kind.known else f"{kind.name} has no decoder"
            return _unsupported(part, reason)
        if isinstance(self.processor, Cpu):
            return self._place_on_cpu(part, self.processor)
        if max(len(part.all_rows), len(part.cols)) > MAX_EXTENT:
            return _unsupported(part, f"it has over {MAX_EXTENT:,} rows or columns")
        if kind.name in FLOAT_DTYPES:
            dtype = FLOAT_DTYPES[kind.name]
            return Placement(part, "dense", f"{kind.name} is not quantized", dtype=dtype)
        if find_layout(kind.name, RAW) is None:
            is_wide = part.tensor.name in self.beyond_float16
            dtype = "float32" if is_wide or kind.name in NUMBER_DTYPES else "float16"
            reason = f"{kind.name} has no kernels, so it is expanded to {dtype}"
            reason += ", since its values are outside float16's range" * is_wide
            return Placement(part, "dense", reason, dtype=dtype, concern=Concern.EXPANDED)
        return self._place_quantized(part, self.processor)

    def _place_on_cpu(self, part: Part, cpu: Cpu) -> Placement:
        kind, dtype = part.tensor.type.name, FLOAT_DTYPES.get(part.tensor.type.name)
        path, reason = ("dense", f"{kind} is not quantized") if dtype else ("raw", "")
        in_file = partial(Placement, part, path, dtype=dtype, home=Home.FILE)
        if len(part.tensor.shape) < 2 or part.tensor.nbytes == 0 or kind in NUMBER_DTYPES:
            return in_file(reason or "it is read from the file when it is used")
        if cpu.fault:
            return in_file(cpu.fault, concern=Concern.NO_CPU_KERNELS)
        if not dtype and find_layout(kind, RAW) is None:
            return in_file(f"{kind} has no kernels", concern=Concern.NO_KERNEL_FOR_TYPE)

        is_copied = not self.manifest.weightless and part.is_whole
        can_map = is_copied and not part.source.chunks.frames
        stored = trace(part.source, part.source.transforms, self.manifest.layouts)
        home = Home.MAPPED if can_map and stored is None else Home.MEMORY
        if dtype:
            return Placement(part, path, reason, dtype=dtype, home=home)
        layout = choose_layout(part.tensor, CPU_FAMILY)
        if isinstance(layout, str):
            return replace(_raw(part, layout), home=home)
        if not self.manifest.target.family:
            reason = "a plain GGUF holds raw blocks"
        elif stored is None:
            reason, is_outdated = _why_stored_raw(part, self.manifest.target.family)
            if not (is_outdated and self.on_mismatch == "repack"):
                return replace(_raw(part, reason + _REPACK_ADVICE * is_outdated), home=home)
        elif _shipped_layout(stored) != layout:
            reason = f"the artifact holds {part.source.layout}, and the CPU runs {layout.family}"
        elif is_copied:
            home = Home.MAPPED if can_map else Home.MEMORY
            return Placement(part, "packed", f"the CPU runs {layout.family}", layout, home=home)
        else:
            reason = self._why_replayed(layout)
        return Placement(part, "replayed", reason, layout, home=Home.MEMORY)

    def _why_replayed(self, layout: Layout) -> str:
        if self.manifest.weightless:
            return f"the source's blocks are replayed into {layout.family}"
        return f"a shard gets {layout.family} tiles of its own"

    def _place_quantized(self, part: Part, gpu: Gpu) -> Placement:
        family, repack = self.manifest.target.family, self.on_mismatch == "repack"
        if not family:
            return _own_layout(part, gpu, "a plain GGUF holds raw blocks")
        stored = trace(part.source, part.source.transforms, self.manifest.layouts)
        if stored is None:
            if repack and [family] != gpu.families[:1]:
                return _own_layout(part, gpu, f"the artifact is for {family}")
            reason, is_outdated = _why_stored_raw(part, family)
            if is_outdated and repack:
                return _own_layout(part, gpu, reason)
            return _raw(part, reason + _REPACK_ADVICE * is_outdated)

        layout = _shipped_layout(stored)
        if layout is None:
            mismatch = f"this release has no kernel for the layout {part.source.layout!r}"
        elif gpu.arch < FAMILIES[layout.family]:
            mismatch = f"{layout.family} needs sm_{FAMILIES[layout.family]}, not sm_{gpu.arch}"
        elif layout.family in gpu.failed:
            mismatch = _failed_check(layout.family)
        else:
            return self._place_runnable(part, gpu, layout)
        return (
            _own_layout(part, gpu, mismatch) if repack else _raw(part, mismatch, Concern.MISMATCH)
        )

    def _place_runnable(self, part: Part, gpu: Gpu, layout: Layout) -> Placement:
        if part.tensor.nbytes == 0:
            return _raw(part, "it is empty")
        if self.manifest.weightless or not part.is_whole:
            path, reason = "replayed", self._why_replayed(layout)
        else:
            path, reason = "packed", f"sm_{gpu.arch} runs {layout.family}"
        if layout.family == gpu.families[0]:
            return Placement(part, path, reason, layout)
        slower = f"sm_{gpu.arch} runs {layout.family}, but {gpu.families[0]} is faster"
        if self.on_mismatch == "repack":
            return _own_layout(part, gpu, slower)
        return Placement(part, path, slower, layout, concern=Concern.SLOWER_FAMILY)

    def concerns(self, placements: Sequence[Placement]) -> dict[Concern, str]:
        """A sentence or two for each kind of concern: which tensors, why, and what to do."""
        found: dict[Concern, dict[str, list[str]]] = defaultdict(lambda: defaultdict(list))
        for placement in placements:
            if placement.concern:
                found[placement.concern][placement.reason].append(repr(placement.tensor.name))
        return {
            concern: "; ".join(
                f"{first_and_more(names)}: {why}" for why, names in by_reason.items()
            )
            + f". {self._advice(concern)}"
            for concern, by_reason in found.items()
        }

    def _advice(self, concern: Concern) -> str:
        if concern is Concern.UNSUPPORTED:
            return "Using these raises an error; the rest of the model loads."
        if concern is Concern.EXPANDED:
            return "To save that memory, use a file of another type."
        if concern is Concern.NO_CPU_KERNELS:
            return "Until then NumPy multiplies them, about a hundred times slower."
        if concern is Concern.NO_KERNEL_FOR_TYPE:
            return (
                "NumPy multiplies them, about a hundred times slower; use a file of another type."
            )
        assert self.gpu is not None
        if self.gpu.failed:
            return "They run on slower kernels. Please report this, with what `qpack doctor` says."
        arch = f"sm_{self.gpu.arch}"
        command = ["qpack", "convert", str(self.path), "--arch", arch]
        command += ["--source", str(self.source)] if self.source else []
        command += ["--weightless"] * self.manifest.weightless
        command += ["--compress"] * (REQUIRES_ZSTD in self.manifest.requires)
        command += ["-o", str(self.path.with_name(retargeted_name(self.path, arch)))]
        state = "They need the raw-block kernels. " if concern is Concern.MISMATCH else ""
        return f"{state}Run `{shlex.join(command)}`, or load with on_mismatch='repack'."


def _shipped_layout(stored: Tiling) -> Layout | None:
    """Contents decide, not names. The raw side counts too, since it gives fields their meaning."""
    source, target = recognise(stored.raw), recognise(stored.tiled)
    return target if source and target and source.variant == RAW != target.variant else None


def _raw(part: Part, reason: str, concern: Concern | None = None) -> Placement:
    return Placement(part, "raw", reason, find_layout(part.tensor.type.name, RAW), concern=concern)


def _unsupported(part: Part, reason: str) -> Placement:
    return Placement(part, "unsupported", reason, concern=Concern.UNSUPPORTED, home=Home.FILE)


def _why_stored_raw(part: Part, family: str) -> tuple[str, bool]:
    """The reason, and whether it is only that an earlier release could not pack the type."""
    source = part.source
    if source.reason == no_layout_reason(source, family) and find_layout(source.type.name, family):
        return f"the artifact is older than the {family} layout of {source.type.name}", True
    return source.reason or "the artifact holds raw blocks", False


def _own_layout(part: Part, gpu: Gpu, reason: str) -> Placement:
    """The fastest way that this GPU has, whatever the file holds."""
    fastest, concern = families_of(gpu.arch)[0], None
    if fastest in gpu.failed:
        reason, concern = _failed_check(fastest), Concern.FAILED_CHECK
    choice = choose_layout(part.tensor, gpu.families[0]) if gpu.families else reason
    if isinstance(choice, str):
        return _raw(part, reason if concern else choice, concern)
    return Placement(part, "replayed", reason, choice, concern=concern)


def _failed_check(family: str) -> str:
    return f"{family} failed its known-answer check on this GPU"
