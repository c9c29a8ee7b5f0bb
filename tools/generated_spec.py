"""The parts of the specification that follow from the code. Run this module to rewrite them."""

import json
import math
import re
from pathlib import Path

import numpy as np

from qpack.format_spec.artifact.manifest import json_schema
from qpack.format_spec.base import limits
from qpack.format_spec.layouts.contracts import Contract, bit_addresses
from qpack.format_spec.layouts.shipped import LAYOUTS, RAW, Layout
from qpack.format_spec.layouts.types import RECORDS

SPEC = Path(__file__).parent.parent / "format_spec" / "SPEC.md"
SCHEMA = SPEC.with_name("manifest.schema.json")

LIMITS = {
    "model": {
        "MAX_TENSORS": "tensors",
        "MAX_SHARDS": "shards",
        "MAX_RANK": "dimensions of a tensor",
        "MAX_WEIGHTS": "weights in a tensor",
    },
    "GGUF header": {
        "MAX_GGUF_HEADER_BYTES": "size",
        "MAX_KEYS": "keys",
        "MAX_STRINGS": "strings",
        "MAX_ARRAYS": "arrays",
        "MAX_NESTING": "nesting of arrays",
        "MAX_NAME_BYTES": "one key or tensor name",
        "MAX_ALL_NAMES_BYTES": "all of them",
    },
    "artifact": {
        "MAX_ARTIFACT_HEADER_BYTES": "header",
        "MAX_MANIFEST_VALUES": "manifest values",
        "MAX_CHUNKS": "chunks",
        "MAX_CHUNK_BYTES": "a chunk, decompressed",
        "MAX_PACKED_ROW_BYTES": "a row of a transformed tensor",
        "MAX_LAYOUTS": "layouts",
    },
    "contract": {
        "MAX_TILE_BYTES": "a tile",
        "MAX_TILE_ROWS": "`rows` and `row_multiple` (a multiple of `rows`)",
        "MAX_PLANES": "planes",
        "MAX_PIECES": "pieces",
        "MAX_MODES": "modes of a piece",
        "MAX_FIELD_BITS": "`bits` of a field",
        "MAX_ALIGNMENT": "`alignment` (a power of two)",
    },
}


def limit_table() -> list[str]:
    def figure(name: str) -> str:
        value = getattr(limits, name)
        if not name.endswith("_BYTES"):
            return f"2^{value.bit_length() - 1}" if value >> 32 else f"{value:,}"
        unit, size = next(
            u for u in [("MiB", 1 << 20), ("KiB", 1024), ("B", 1)] if not value % u[1]
        )
        return f"{value // size:,} {unit}"

    rows = [
        f"| {part} | {'; '.join(f'{what}: {figure(name)}' for name, what in names.items())} |"
        for part, names in LIMITS.items()
    ]
    return ["| of a | at most |", "| --- | --- |", *rows]


def formula_table() -> list[str]:
    rows = [
        f"| {name} | `{record.formula}` |" for name, record in RECORDS.items() if record.formula
    ]
    codebooks = [
        f"The `codebook` of {name} is {', '.join(map(str, record.codebook_values))}."
        for name, record in RECORDS.items()
        if record.formula and record.codebook
    ]
    return ["| type | weight |", "| --- | --- |", *rows, "", *codebooks]


def parts_of(contract: Contract) -> list[tuple[int, int, str]]:
    """(first byte, end, label) for each run of pieces whose bytes interleave."""
    spans = []
    plane_start = 0
    widths = {field.name: field.bits for field in contract.fields}
    for plane in contract.planes:
        for piece in plane.pieces:
            words = (word.split(":") for word in piece.modes.split())
            modes = [(axis, int(size), int(stride)) for axis, size, stride in words]
            last = piece.at + sum((size - 1) * stride for _, size, stride in modes)
            low = piece.origin[2]
            bits = math.prod(size for axis, size, _ in modes if axis == "b")
            held = f"[{low}]" if bits == 1 else f"[{low}-{low + bits - 1}]"
            label = piece.field
            if piece.field == "q" and bits < widths["q"]:
                label += held
            spans.append((plane_start + piece.at // 8, plane_start + last // 8 + 1, label))
        plane_start += plane.nbytes
    parts: list[tuple[int, int, str]] = []
    for start, stop, label in sorted(spans):
        if parts and start < parts[-1][1]:
            start, earlier_stop, earlier = parts.pop()
            stop = max(stop, earlier_stop)
            label = earlier if label in earlier.split() else f"{earlier} {label}"
        parts.append((start, stop, label))
    return parts


def draw_blocks() -> list[str]:
    lines = []
    for layout in LAYOUTS.values():
        if layout.variant == RAW and RECORDS[layout.contract.type].formula:
            boxes = "".join(f"|{at} {label} " for at, _, label in parts_of(layout.contract))
            lines.append(f"    {layout.name}  {boxes}|{layout.contract.tile_bytes}")
    return lines


def draw_tile(layout: Layout) -> list[str]:
    contract = layout.contract
    rows = np.full(contract.tile_bytes, -1)
    columns = np.full(contract.tile_bytes, contract.cols)
    for name, addresses in bit_addresses(contract).items():
        n, k, _ = np.indices(addresses.shape)
        rows[addresses >> 3] = n
        if name == "q":
            np.minimum.at(columns, addresses >> 3, k)
    sizes = " + ".join(str(plane.nbytes) for plane in contract.planes)
    lines = [f"    {layout.name}: {contract.rows} x {contract.cols} weights in {sizes} bytes"]
    for start, stop, label in parts_of(contract):
        words = [slice(at, at + 16) for at in range(start, min(stop, start + 64), 16)]
        drawn = ["".join(np.base_repr(n, 32).lower() for n in rows[word]) for word in words]
        more = " ..." if stop > start + 64 else ""
        lines.append(f"    {start:>6} {label:<17}{' '.join(drawn)}{more}")
        if label.startswith("q"):
            lines.append((" " * 28 + "".join(f"{columns[w].min():<17}" for w in words)).rstrip())
    return lines


def draw_tiles() -> list[str]:
    tiled = [layout for layout in LAYOUTS.values() if layout.variant != RAW]
    return [line for layout in tiled for line in ["", *draw_tile(layout)]][1:]


SECTIONS = {
    "formulas": formula_table,
    "blocks": draw_blocks,
    "tiles": draw_tiles,
    "limits": limit_table,
}


def current_spec() -> str:
    return re.sub(
        r"(<!-- generated: (\w+) -->).*?(<!-- end -->)",
        lambda match: "\n".join([match[1], "", *SECTIONS[match[2]](), "", match[3]]),
        SPEC.read_text(encoding="utf-8"),
        flags=re.DOTALL,
    )


def current_schema() -> str:
    return json.dumps(json_schema(), indent=2) + "\n"


if __name__ == "__main__":
    SPEC.write_text(current_spec(), encoding="utf-8")
    SCHEMA.write_text(current_schema(), encoding="utf-8")
