"""Describe a model, one of its tensors, or one weight."""

from difflib import get_close_matches
from itertools import groupby
from typing import Any

from qpack.format_spec.artifact.container import tensor_entry_name
from qpack.format_spec.artifact.manifest import AS_IS, Tensor
from qpack.format_spec.base.errors import UsageError
from qpack.format_spec.gguf.dimensions import context_length, vocabulary_size
from qpack.format_spec.gguf.metadata import Metadata
from qpack.format_spec.layouts.contracts import Contract, bit_addresses
from qpack.format_spec.layouts.ggml_types import decode
from qpack.format_spec.layouts.moves import plane_strides
from qpack.format_spec.layouts.shipped import RAW, find_layout
from qpack.format_spec.layouts.targets import gpus_that_run
from qpack.format_spec.layouts.types import record_of
from qpack.format_spec.store import Store
from .summary import bits_per_weight, count_parameters, group_tensors, layout_bytes


def describe_model(store: Store) -> dict[str, Any]:
    manifest = store.manifest
    name = manifest.metadata.get("general.name")
    templates = (v for k, v in manifest.metadata.items() if k.startswith("tokenizer.chat_template"))
    packing = {
        "version": "{}.{}".format(*manifest.version),
        "requires": manifest.requires,
        "target": manifest.target,
        "serves": gpus_that_run(manifest.target.family),
    }
    return {
        "file": str(store.path),
        "kind": store.kind,
        "bytes": store.nbytes,
        "name": name.preview if name else None,
        "architecture": manifest.architecture,
        "parameters": count_parameters(manifest),
        "bits_per_weight": bits_per_weight(manifest),
        "context_length": context_length(manifest),
        "vocabulary": vocabulary_size(manifest),
        "chat_template": any(template.preview for template in templates),
        **(packing if store.is_artifact else dict.fromkeys(packing)),
        "sources": [source.name for source in manifest.sources],
        "metadata": {key: entry.preview for key, entry in sorted(manifest.metadata.items())},
        "groups": group_tensors(manifest),
        "tensors": [_outline(store, tensor) for tensor in manifest.tensors],
    }


def whole_value(store: Store, key: str) -> Any:
    """A metadata value from the GGUF's header. The manifest has only its start."""
    if key not in (keys := store.manifest.metadata):
        close = [one for one in keys if one.endswith(f".{key}")] or get_close_matches(key, keys, 1)
        advice = f"is it {close[0]!r}?" if close else "--all lists its keys"
        raise UsageError(f"{store.path} has no metadata key {key!r}; {advice}")
    store.open_sources()
    return Metadata(store.read_gguf_header(0))[key]


def _outline(store: Store, tensor: Tensor) -> dict[str, Any]:
    return {
        "name": tensor.name,
        "type": tensor.type.name,
        "shape": tensor.shape,
        "padded_shape": tensor.padded_shape,
        "layout": tensor.layout,
        "transforms": tensor.transforms,
        "reason": tensor.reason,
        "source_bytes": tensor.nbytes,
        "layout_bytes": layout_bytes(tensor, store.manifest),
    }


def describe_tensor(store: Store, tensor: Tensor) -> dict[str, Any]:
    packed = tensor.layout != AS_IS
    contract = store.manifest.layouts[tensor.layout] if packed else _raw_contract(tensor)
    return _outline(store, tensor) | {
        "digest": tensor.digest or None,
        "chunks": tensor.chunks.count,
        "contract": contract,
        "contract_digest": contract and contract.digest,
    }


def _raw_contract(tensor: Tensor) -> Contract | None:
    layout = find_layout(tensor.type.name, RAW)
    has_fields = tensor.type.known and record_of(tensor.type.name).formula
    return layout.contract if layout and has_fields else None


def describe_weight(store: Store, tensor: Tensor, row: int, col: int) -> dict[str, Any]:
    """One weight's value, and where its fields are stored. Row numbers run through all experts."""
    kind, rows = tensor.type, tensor.experts * tensor.rows
    if not (0 <= row < rows and 0 <= col < tensor.cols):
        raise UsageError(f"{row},{col} is outside {tensor.name!r}: {rows} rows of {tensor.cols}")
    if not kind.decodable:
        raise UsageError(f"tensor {tensor.name!r} is of {kind.name}, which cannot be decoded")
    store.open_sources()
    block, within = divmod(col, kind.block_weights)
    start = row * tensor.row_bytes + block * kind.block_bytes
    span = range(start, start + kind.block_bytes)
    index = store.chunks_covering(tensor, span).start
    chunk_span = tensor.chunks.span(index)

    # A byte of a compressed chunk has no offset in the file, only in the decompressed chunk.
    if store.manifest.weightless:
        file, chunk_offset = store.files[1 + tensor.file].path, tensor.offset + chunk_span.start
    else:
        file = store.path
        chunk_offset = store.chunk_offset(tensor_entry_name(tensor), tensor.chunks, index)
    frames = tensor.chunks.frames
    compressed = bool(frames) and frames[index] < len(chunk_span)
    base = 0 if compressed else chunk_offset

    chunk = store.read_chunk(tensor, index)
    tiling, shipped = store.stored_tiling(tensor), _raw_contract(tensor)
    # A formula applies only to this release's fields. Other fields are shown as plain bits.
    has_formula = shipped is not None and (tiling is None or tiling.raw == shipped)
    fields: dict[str, Any] = {}
    for name, addresses in _chunk_bits(store, tensor, chunk_span, row, col).items():
        bits = sum((int(chunk[at >> 3]) >> (at & 7) & 1) << i for i, at in enumerate(addresses))
        fields[name] = {
            "value": record_of(kind.name).field_value(name, bits) if has_formula else bits,
            "places": _places([8 * base + at for at in addresses]),
        }
    return {
        "row": row,
        "col": col,
        "value": float(decode(kind, store.read_source(tensor, span))[within]),
        "formula": record_of(kind.name).formula if has_formula else None,
        "stored_layout": tensor.layout if tiling else AS_IS,
        "chunk": index,
        "offsets_in": "the decompressed chunk" if compressed else str(file),
        "block_offset": None if tiling else base + start - chunk_span.start,
        "fields": fields,
    }


def _chunk_bits(
    store: Store, tensor: Tensor, chunk_span: range, row: int, col: int
) -> dict[str, list[int]]:
    """For each field, the addresses in the chunk of the bits that this weight uses."""
    tiling = store.stored_tiling(tensor)
    contract = tiling.tiled if tiling else _raw_contract(tensor)
    if contract is None:
        return {}
    block, within = divmod(col, contract.cols)
    if tiling:
        tile_rows = tiling.tile_rows_in(chunk_span)
        tile_row = tiling.tile_rows_of(range(row, row + 1)).start - tile_rows.start
        planes, shift = plane_strides(contract, len(tile_rows), tensor.blocks), 0
    else:
        tile_row, planes, shift = row, plane_strides(contract, 1, tensor.blocks), chunk_span.start

    def in_chunk(address: int) -> int:
        plane = next(p for p in reversed(planes) if p.tile_offset <= address >> 3)
        strip, byte = divmod((address >> 3) - plane.tile_offset, plane.strip_bytes)
        byte += plane.start + tile_row * plane.tile_row + block * plane.block + strip * plane.strip
        return 8 * (byte - shift) + (address & 7)

    row_in_tile = row % tensor.rows % contract.rows
    return {
        name: [
            in_chunk(int(at)) for at in table[row_in_tile, within * table.shape[1] // contract.cols]
        ]
        for name, table in bit_addresses(contract).items()
    }


def _places(addresses: list[int]) -> list[dict[str, int]]:
    """Group bit addresses into runs of adjacent bits, least significant first."""
    runs = [list(run) for _, run in groupby(enumerate(addresses), lambda bit: bit[1] - bit[0])]
    return [{"byte": run[0][1] >> 3, "bit": run[0][1] & 7, "bits": len(run)} for run in runs]
