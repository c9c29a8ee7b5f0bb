"""Choose each tensor's layout, and draft the artifact's manifest."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from msgspec.structs import replace

from qpack.format_spec.artifact.manifest import (
    CHUNK_BYTES,
    REQUIRES_ZSTD,
    ChangeLayout,
    Chunks,
    Manifest,
    Target,
    Tensor,
    cut_into_chunks,
)
from qpack.format_spec.artifact.transforms import (
    SHIPPED_CONTRACTS,
    choose_layout,
    tiling_into,
    transforms_into,
)
from qpack.format_spec.base.errors import UsageError, warn
from qpack.format_spec.base.globs import first_matches
from qpack.format_spec.gguf.tensor_roles import is_large_table, is_only_looked_up
from qpack.format_spec.layouts.shipped import WIDE, Layout, find_layout
from qpack.format_spec.layouts.targets import DEFAULT_ARCH, families_of, parse_arch

# The first use of a table's row reads its whole chunk, so chunks are small. Every load parses
# their checksums, so a very large table gets larger chunks instead of more.
_TABLE_CHUNK_BYTES = 128 * 1024
_TABLE_CHUNKS = 65_536


@dataclass(frozen=True)
class Options:
    arch: str = DEFAULT_ARCH
    weightless: bool = False
    compress: bool = False
    only: Sequence[str] = ()
    scales: str | None = None
    budget: int | None = None

    def __post_init__(self) -> None:
        parse_arch(self.arch)
        if self.scales not in (None, "compact", "wide"):
            raise UsageError(f"scales is {self.scales!r}; it must be 'compact' or 'wide'")
        if self.scales == "compact" and self.budget is not None:
            raise UsageError("--budget limits --scales wide; compact scales cost nothing extra")
        if self.weightless and self.compress:
            raise UsageError("a --weightless artifact holds no weights to --compress")

    @cached_property
    def family(self) -> str:
        return families_of(parse_arch(self.arch))[0]

    @property
    def wants_wide(self) -> bool:
        return self.scales == "wide" or self.budget is not None


def draft_manifest(source: Manifest, options: Options) -> Manifest:
    """The artifact's manifest, still without checksums and compressed sizes."""
    names = {tensor.name for tensor in source.tensors}
    selected = first_matches(options.only, names, "--only") if options.only else names
    choices = {
        tensor.name: _choose(tensor, options.family, tensor.name in selected)
        for tensor in source.tensors
    }
    notes = _widen(source.tensors, choices, options) if options.wants_wide else {}
    tensors = tuple(
        _draft_tensor(tensor, choices[tensor.name], notes.get(tensor.name, ""), options)
        for tensor in source.tensors
    )
    changes = {
        step for tensor in tensors for step in tensor.transforms if isinstance(step, ChangeLayout)
    }
    used = {name for change in changes for name in (change.source, change.target)}
    return replace(
        source,
        requires=(REQUIRES_ZSTD,) if options.compress else (),
        storage="weightless" if options.weightless else "self-contained",
        target=Target(options.arch, options.family),
        layouts={name: SHIPPED_CONTRACTS[name] for name in used},
        tensors=tensors,
    )


def _choose(tensor: Tensor, family: str, selected: bool) -> Layout | str:
    if is_large_table(tensor):
        return "its rows are read from the file one by one"
    choice = choose_layout(tensor, family)
    return choice if selected or isinstance(choice, str) else "left out by --only"


def _widen(
    tensors: Sequence[Tensor], choices: dict[str, Layout | str], options: Options
) -> dict[str, str]:
    """Switch `choices` to wide scales where possible. Returns why each other one stayed compact."""
    notes = {}
    left = options.budget
    if not WIDE.startswith(options.family):
        warn(f"{options.family} has no wide variant, so scales stay compact; row32 (sm_70) has one")
    for tensor in sorted(tensors, key=lambda tensor: -tensor.nbytes):
        compact = choices[tensor.name]
        wide = find_layout(tensor.type.name, WIDE)
        if isinstance(compact, str):
            continue
        if wide is None or wide.family != compact.family:
            notes[tensor.name] = f"stayed compact: {compact.name} has no wide variant"
            continue
        if left is not None:
            cost = tiling_into(wide, tensor).nbytes - tiling_into(compact, tensor).nbytes
            if tensor.experts > 1 or is_only_looked_up(tensor.name, choices):
                notes[tensor.name] = "stayed compact: a token reads only part of it"
                continue
            if cost > left:
                notes[tensor.name] = "stayed compact: over the budget"
                continue
            left -= cost
        choices[tensor.name] = wide
    return notes


def _table_chunks(tensor: Tensor) -> Chunks:
    size = min(max(_TABLE_CHUNK_BYTES, tensor.nbytes // _TABLE_CHUNKS), CHUNK_BYTES)
    return cut_into_chunks(tensor.nbytes, tensor.row_bytes, size)


def _draft_tensor(tensor: Tensor, choice: Layout | str, note: str, options: Options) -> Tensor:
    if isinstance(choice, str):
        chunks = _table_chunks(tensor) if is_large_table(tensor) else tensor.chunks
        return replace(tensor, reason=choice, chunks=chunks)
    tiling = tiling_into(choice, tensor)
    tile_chunks = cut_into_chunks(tiling.nbytes, tiling.tile_row_bytes)
    return replace(
        tensor,
        padded_shape=(*tensor.shape[:-2], tiling.padded_rows, tensor.cols),
        layout=choice.name,
        transforms=transforms_into(choice, tensor),
        reason=note,
        chunks=tensor.chunks if options.weightless else tile_chunks,
    )
