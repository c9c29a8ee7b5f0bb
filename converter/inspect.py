"""Describe a model, one of its tensors, or one weight."""

from difflib import get_close_matches
from typing import TypedDict

from msgspec.structs import replace

from qpack.format_spec.artifact.container import tensor_entry_name
from qpack.format_spec.artifact.manifest import AS_IS, Target, Tensor, Transform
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
from .summary import Group, bits_per_weight, count_parameters, group_tensors, layout_bytes


class TensorOutline(TypedDict):
    name: str
    type: str
    shape: tuple[int, ...]
    padded_shape: tuple[int, ...]
    layout: str
    transforms: tuple[Transform, ...]
    reason: str
    source_bytes: int
    layout_bytes: int


class TensorDescription(TensorOutline):
    digest: str | None
    chunks: int
    contract: Contract | None
    contract_digest: str | None


class ModelDescription(TypedDict):
    """`version`, `requires`, `target` and `serves` are None for a GGUF."""

    file: str
    kind: str
    bytes: int
    name: str | None
    architecture: str | None
    parameters: int
    bits_per_weight: float | None
    context_length: int | None
    vocabulary: int | None
    chat_template: bool
    version: str | None
    requires: tuple[str, ...] | None
    target: Target | None
    serves: str | None
    sources: list[str]
    metadata: dict[str, str]
    groups: list[Group]
    tensors: list[TensorOutline]


class BitRun(TypedDict):
    """`bits` adjacent bits, which start at `bit` of `byte`."""

    byte: int
    bit: int
    bits: int


class FieldDescription(TypedDict):
    value: float
    places: list[BitRun]


class WeightDescription(TypedDict):
    row: int
    col: int
    value: float
    formula: str | None
    stored_layout: str
    chunk: int
    offsets_in: str
    block_offset: int | None
    fields: dict[str, FieldDescription]


def describe_model(store: Store) -> ModelDescription:
    manifest = store.manifest
    name = manifest.metadata.get("general.name")
    has_template = any(
        key.startswith("tokenizer.chat_template") and entry.preview
        for key, entry in manifest.metadata.items()
    )
    is_artifact = store.is_artifact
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
        "chat_template": has_template,
        "version": "{}.{}".format(*manifest.version) if is_artifact else None,
        "requires": manifest.requires if is_artifact else None,
        "target": manifest.target if is_artifact else None,
        "serves": gpus_that_run(manifest.target.family) if is_artifact else None,
        "sources": [source.name for source in manifest.sources],
        "metadata": {key: entry.preview for key, entry in sorted(manifest.metadata.items())},
        "groups": group_tensors(replace(manifest, tensors=tuple(store.tensors.values()))),
        "tensors": [_outline(store, tensor) for tensor in store.tensors.values()],
    }


def whole_value(store: Store, key: str) -> object:
    """A metadata value from the GGUF's header. The manifest has only its start."""
    keys = store.manifest.metadata
    if key not in keys:
        with_prefix = [known for known in keys if known.endswith(f".{key}")]
        close = with_prefix or get_close_matches(key, keys, 1)
        advice = f"is it {close[0]!r}?" if close else "--all lists its keys"
        raise UsageError(f"{store.path} has no metadata key {key!r}; {advice}")
    store.open_sources()
    return Metadata(store.read_gguf_header(0))[key]


def _outline(store: Store, tensor: Tensor) -> TensorOutline:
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


def describe_tensor(store: Store, tensor: Tensor) -> TensorDescription:
    packed = tensor.layout != AS_IS
    contract = store.manifest.layouts[tensor.layout] if packed else _raw_contract(tensor)
    return {
        **_outline(store, tensor),
        "digest": tensor.digest or None,
        "chunks": store.as_stated(tensor).chunks.count,
        "contract": contract,
        "contract_digest": contract.digest if contract else None,
    }


def _raw_contract(tensor: Tensor) -> Contract | None:
    layout = find_layout(tensor.type.name, RAW)
    has_fields = tensor.type.known and record_of(tensor.type.name).formula
    return layout.contract if layout and has_fields else None


def describe_weight(store: Store, tensor: Tensor, row: int, col: int) -> WeightDescription:
    """One weight's value, and where its fields are stored. Row numbers run through all experts."""
    kind = tensor.type
    rows = tensor.experts * tensor.rows
    if not (0 <= row < rows and 0 <= col < tensor.cols):
        raise UsageError(f"{row},{col} is outside {tensor.name!r}: {rows} rows of {tensor.cols}")
    if not kind.decodable:
        raise UsageError(f"tensor {tensor.name!r} is of {kind.name}, which cannot be decoded")
    store.open_sources()
    block, within = divmod(col, kind.block_weights)
    start = row * tensor.row_bytes + block * kind.block_bytes
    span = range(start, start + kind.block_bytes)
    stated = store.as_stated(tensor)
    index = store.chunks_covering(stated, span).start
    chunk_span = stated.chunks.span(index)

    # A byte of a compressed chunk has no offset in the file, only in the decompressed chunk.
    if store.manifest.weightless:
        file = store.files[1 + tensor.file].path
        chunk_offset = tensor.offset + chunk_span.start
    else:
        file = store.path
        chunk_offset = store.chunk_offset(tensor_entry_name(tensor), stated.chunks, index)
    frames = stated.chunks.frames
    compressed = bool(frames) and frames[index] < len(chunk_span)
    base = 0 if compressed else chunk_offset

    chunk = store.read_chunk(stated, index)
    tiling = store.stored_tiling(tensor)
    shipped = _raw_contract(tensor)
    # A formula applies only to this release's fields. Other fields are shown as plain bits.
    has_formula = shipped is not None and (tiling is None or tiling.raw == shipped)
    fields: dict[str, FieldDescription] = {}
    for name, addresses in _chunk_bits(store, tensor, chunk_span, row, col).items():
        bits = 0
        for significance, address in enumerate(addresses):
            byte, bit = divmod(address, 8)
            bits |= (int(chunk[byte]) >> bit & 1) << significance
        fields[name] = {
            "value": record_of(kind.name).field_value(name, bits) if has_formula else bits,
            "places": _places([8 * base + address for address in addresses]),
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
        planes = plane_strides(contract, len(tile_rows), tensor.blocks)
        shift = 0
    else:
        tile_row = row
        planes = plane_strides(contract, 1, tensor.blocks)
        shift = chunk_span.start

    def in_chunk(address: int) -> int:
        plane = next(plane for plane in reversed(planes) if plane.tile_offset <= address >> 3)
        strip, byte = divmod((address >> 3) - plane.tile_offset, plane.strip_bytes)
        byte += plane.start + tile_row * plane.tile_row + block * plane.block + strip * plane.strip
        return 8 * (byte - shift) + (address & 7)

    row_in_tile = row % tensor.rows % contract.rows
    addresses = {}
    for name, table in bit_addresses(contract).items():
        in_tile = table[row_in_tile, within * table.shape[1] // contract.cols]
        addresses[name] = [in_chunk(int(address)) for address in in_tile]
    return addresses


def _places(addresses: list[int]) -> list[BitRun]:
    """Group bit addresses into runs of adjacent bits, least significant first."""
    runs: list[BitRun] = []
    following = None
    for address in addresses:
        if address == following:
            runs[-1]["bits"] += 1
        else:
            runs.append({"byte": address >> 3, "bit": address & 7, "bits": 1})
        following = address + 1
    return runs
