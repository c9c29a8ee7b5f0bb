"""The layouts that this release has kernels for. A released one never changes."""

from collections.abc import Iterator
from dataclasses import dataclass

from .contracts import Contract, Plane
from .ggml_types import type_by_name
from .interleave import INTERLEAVES
from .interleave import RAW as RAW
from .types import RECORDS
from .types.record import QuantType

WIDE = "row32-wide"
_SECTOR_BYTES = 32


@dataclass(frozen=True)
class Layout:
    """A contract that this release has kernels for."""

    variant: str
    contract: Contract

    @property
    def name(self) -> str:
        return f"{self.contract.type.lower()}/{self.variant}"

    @property
    def family(self) -> str:
        return self.variant.partition("-")[0]

    @property
    def is_plain(self) -> bool:
        return self.contract.cols == 1


def _layouts_of(record: QuantType) -> Iterator[Layout]:
    kind = type_by_name(record.name)
    planes = {WIDE: record.wide_planes}
    for variant in (RAW, *record.families, WIDE):
        tile = INTERLEAVES[variant.partition("-")[0]]
        if record.pieces and variant != WIDE:
            planes[variant] = (Plane(tile.rows * kind.block_bytes, tuple(record.pieces(tile))),)
        if planes.get(variant):
            shape = (tile.rows, kind.block_weights, planes[variant], tile.rows)
            alignment = 1 if variant == RAW else _SECTOR_BYTES
            yield Layout(variant, Contract(record.name, record.fields, *shape, alignment))


LAYOUTS = {layout.name: layout for record in RECORDS.values() for layout in _layouts_of(record)}
_BY_DIGEST = {layout.contract.digest: layout for layout in LAYOUTS.values()}


def find_layout(type_name: str, variant: str) -> Layout | None:
    return LAYOUTS.get(f"{type_name.lower()}/{variant}")


def recognise(contract: Contract) -> Layout | None:
    """The built-in layout with exactly this contract, whatever name a file gives it."""
    return _BY_DIGEST.get(contract.digest)
