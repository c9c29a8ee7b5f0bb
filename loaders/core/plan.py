"""Decides how each tensor is loaded, as a pure function of a manifest and a few device facts."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path

from qpack.format_spec.artifact.manifest import Manifest
from qpack.format_spec.artifact.transforms import Tiling, choose_layout, no_layout_reason, trace
from qpack.format_spec.base.errors import UsageError
from qpack.format_spec.base.limits import MIB
from qpack.format_spec.base.sizes import format_size
from qpack.format_spec.gguf.tensor_roles import is_large_table
from qpack.format_spec.layouts.ggml_types import NUMBER_DTYPES, WEIGHT_DTYPES
from qpack.format_spec.layouts.shipped import RAW, Layout, find_layout, recognise
from qpack.format_spec.layouts.targets import FAMILIES, families_of
from .offload import bytes_at, offload
from .parts import Part
from .placement import Concern, Cpu, Gpu, Home, Placement

MISMATCH_POLICIES = ("raw", "repack", "error")
ACTIVATIONS = ("exact", "int8")
# The layout family that the CPU's kernels read.
CPU_FAMILY = "mma16"
_REPACK_ADVICE = "; `qpack convert` or a load that repacks would pack it"
# Kernels count rows and columns in 32 bits; the margin is for padding.
MAX_EXTENT = 2**31 - 2**16
# What copied weights must leave for the KV cache and the activations; a small model needs less.
_RAM_FOR_A_RUN = 1024 * MIB


@dataclass(frozen=True)
class Planner:
    """Chooses each tensor's placement on a GPU or the CPU.

    A plain GGUF has a manifest too, with no target family. `path` and `source` are the files that
    the user named, for the command that a warning suggests. `gpu_memory` is the most that weights
    may take on a GPU, and `free_ram` is what a run on the CPU has to fit in. With
    `tables_in_file`, a table of which a token needs only a few rows is not loaded.
    """

    manifest: Manifest
    processor: Gpu | Cpu
    on_mismatch: str = "raw"
    beyond_float16: frozenset[str] = frozenset()
    path: Path = Path("MODEL.qpack")
    source: Path | None = None
    gpu_memory: int | None = None
    free_ram: int | None = None
    tables_in_file: bool = True

    def __post_init__(self) -> None:
        if str(self.on_mismatch) not in MISMATCH_POLICIES:
            raise UsageError(
                f"on_mismatch is {self.on_mismatch!r}; it must be 'raw', 'repack' or 'error'"
            )

    @property
    def gpu(self) -> Gpu | None:
        return self.processor if isinstance(self.processor, Gpu) else None

    @cached_property
    def names(self) -> frozenset[str]:
        return frozenset(tensor.name for tensor in self.manifest.tensors)

    def place_all(self, parts: Iterable[Part]) -> list[Placement]:
        placements = [self.place(part) for part in parts]
        if self.gpu is None:
            return self._fit_in_ram(placements)
        if self.gpu_memory is None:
            return placements
        return offload(placements, self.gpu_memory, self.names)

    def _fit_in_ram(self, placements: list[Placement]) -> list[Placement]:
        """If copies would not fit, map the file's raw blocks, which the system can page out."""
        copied = bytes_at(Home.MEMORY, placements)
        if self.free_ram is None or copied + min(copied, _RAM_FOR_A_RUN) <= self.free_ram:
            return placements
        reason = (
            f"a copy of {format_size(copied)} would leave too little of the "
            f"{format_size(self.free_ram)} of free memory"
        )
        return [
            _mapped_raw(placement, reason) if self._can_map_raw(placement) else placement
            for placement in placements
        ]

    def _can_map_raw(self, placement: Placement) -> bool:
        source = placement.part.source
        is_stored_raw = self.manifest.weightless or not (source.transforms or source.chunks.frames)
        return placement.home is Home.MEMORY and placement.part.is_whole and is_stored_raw

    def place(self, part: Part) -> Placement:
        kind = part.tensor.type
        if not kind.decodable:
            reason = f"{kind.name} is unknown" if not kind.known else f"{kind.name} has no decoder"
            return _unsupported(part, reason)
        if self.tables_in_file and part.is_whole and is_large_table(part.source):
            return self._place_table(part)
        if isinstance(self.processor, Cpu):
            return self._place_on_cpu(part, self.processor)
        if max(len(part.all_rows), len(part.cols)) > MAX_EXTENT:
            return _unsupported(part, f"it has over {MAX_EXTENT:,} rows or columns")
        if kind.name in WEIGHT_DTYPES:
            dtype = WEIGHT_DTYPES[kind.name]
            return Placement(part, "dense", f"{kind.name} is not quantized", dtype=dtype)
        if find_layout(kind.name, RAW) is None:
            is_wide = part.tensor.name in self.beyond_float16
            dtype = "float32" if is_wide or kind.name in NUMBER_DTYPES else "float16"
            reason = f"{kind.name} has no kernels, so it is expanded to {dtype}"
            if is_wide:
                reason += ", since its values are outside float16's range"
            return Placement(part, "dense", reason, dtype=dtype, concern=Concern.EXPANDED)
        return self._place_quantized(part, self.processor)

    def _place_table(self, part: Part) -> Placement:
        source = part.source
        reason = "it stays in the file, and only the rows that are needed are read"
        if source.chunks.frames or (source.transforms and not self.manifest.weightless):
            reason += "; that is faster after `qpack convert`, without --compress"
        dtype = WEIGHT_DTYPES.get(source.type.name)
        layout = find_layout(source.type.name, RAW)
        path = "dense" if dtype else "raw"
        return Placement(part, path, reason, layout, dtype, home=Home.FILE, is_table=True)

    def _place_on_cpu(self, part: Part, cpu: Cpu) -> Placement:
        kind = part.tensor.type.name
        dtype = WEIGHT_DTYPES.get(part.tensor.type.name)
        path = "dense" if dtype else "raw"
        reason = f"{kind} is not quantized" if dtype else ""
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
            if not is_outdated:
                return replace(_raw(part, reason), home=home)
            if self.on_mismatch != "repack":
                return replace(_raw(part, reason + _REPACK_ADVICE), home=home)
        elif _shipped_layout(stored) != layout:
            reason = f"the artifact holds {part.source.layout}, and the CPU runs {layout.family}"
        elif is_copied:
            home = Home.MAPPED if can_map else Home.MEMORY
            return Placement(part, "packed", f"the CPU runs {layout.family}", layout, home=home)
        else:
            reason = self._why_replayed(layout)
        return Placement(part, "replayed", reason, layout, home=Home.MEMORY)

    def _why_replayed(self, layout: Layout) -> str:
        """The reason for the "replayed" path, on which a load packs raw blocks into tiles."""
        if self.manifest.weightless:
            return f"the source's blocks are replayed into {layout.family}"
        return f"a shard gets {layout.family} tiles of its own"

    def _place_quantized(self, part: Part, gpu: Gpu) -> Placement:
        family = self.manifest.target.family
        repack = self.on_mismatch == "repack"
        if not family:
            return _own_layout(part, gpu, "a plain GGUF holds raw blocks")
        stored = trace(part.source, part.source.transforms, self.manifest.layouts)
        if stored is None:
            if repack and [family] != gpu.families[:1]:
                return _own_layout(part, gpu, f"the artifact is for {family}")
            reason, is_outdated = _why_stored_raw(part, family)
            if not is_outdated:
                return _raw(part, reason)
            if repack:
                return _own_layout(part, gpu, reason)
            return _raw(part, reason + _REPACK_ADVICE)

        layout = _shipped_layout(stored)
        if layout is None:
            mismatch = f"this release has no kernel for the layout {part.source.layout!r}"
        elif gpu.arch < FAMILIES[layout.family]:
            mismatch = f"{layout.family} needs sm_{FAMILIES[layout.family]}, not sm_{gpu.arch}"
        elif layout.family in gpu.failed:
            mismatch = _failed_self_test(layout.family)
        else:
            return self._place_runnable(part, gpu, layout)
        if repack:
            return _own_layout(part, gpu, mismatch)
        return _raw(part, mismatch, Concern.MISMATCH)

    def _place_runnable(self, part: Part, gpu: Gpu, layout: Layout) -> Placement:
        if part.tensor.nbytes == 0:
            return _raw(part, "it is empty")
        if self.manifest.weightless or not part.is_whole:
            path = "replayed"
            reason = self._why_replayed(layout)
        else:
            path = "packed"
            reason = f"sm_{gpu.arch} runs {layout.family}"
        if layout.family == gpu.families[0]:
            return Placement(part, path, reason, layout)
        slower = f"sm_{gpu.arch} runs {layout.family}, but {gpu.families[0]} is faster"
        if self.on_mismatch == "repack":
            return _own_layout(part, gpu, slower)
        return Placement(part, path, slower, layout, concern=Concern.SLOWER_FAMILY)


def _shipped_layout(stored: Tiling) -> Layout | None:
    """The layout of this release that matches a stored tiling, if there is one.

    Contracts are compared by content, not by name. The raw contract must match too, since it gives
    the fields their meaning.
    """
    source = recognise(stored.raw)
    target = recognise(stored.tiled)
    return target if source and target and source.variant == RAW != target.variant else None


def _raw(part: Part, reason: str, concern: Concern | None = None) -> Placement:
    return Placement(part, "raw", reason, find_layout(part.tensor.type.name, RAW), concern=concern)


def _mapped_raw(placement: Placement, reason: str) -> Placement:
    """Only a tensor that would have been packed into tiles is any slower for it."""
    if placement.tiling:
        placement = _raw(placement.part, reason, Concern.LOW_MEMORY)
    return replace(placement, home=Home.MAPPED)


def _unsupported(part: Part, reason: str) -> Placement:
    return Placement(part, "unsupported", reason, concern=Concern.UNSUPPORTED, home=Home.FILE)


def _why_stored_raw(part: Part, family: str) -> tuple[str, bool]:
    """Why a tensor is stored raw, and whether that is only because an older release wrote it."""
    source = part.source
    if source.reason == no_layout_reason(source, family) and find_layout(source.type.name, family):
        return f"the artifact is older than the {family} layout of {source.type.name}", True
    return source.reason or "the artifact holds raw blocks", False


def _own_layout(part: Part, gpu: Gpu, reason: str) -> Placement:
    """Place a tensor in the fastest layout that works on this GPU, whatever the file holds."""
    fastest = families_of(gpu.arch)[0]
    concern = None
    if fastest in gpu.failed:
        reason = _failed_self_test(fastest)
        concern = Concern.FAILED_SELF_TEST
    choice = choose_layout(part.tensor, gpu.families[0]) if gpu.families else reason
    if isinstance(choice, str):
        return _raw(part, reason if concern else choice, concern)
    return Placement(part, "replayed", reason, choice, concern=concern)


def _failed_self_test(family: str) -> str:
    return f"{family} failed its self-test on this GPU"
