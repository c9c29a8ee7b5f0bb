"""Artifacts that this release would never write: edited manifests, and layouts from the future."""

import json
from pathlib import Path

import msgspec
from msgspec.structs import replace

from qpack.converter.origin import GgufOrigin
from qpack.converter.output import writing
from qpack.converter.packing import Options, draft_manifest
from qpack.converter.writer import Writer, reserve_header
from qpack.format_spec.artifact import container
from qpack.format_spec.artifact.manifest import (
    ChangeLayout,
    Manifest,
    PadRows,
    Target,
    cut_into_chunks,
)
from qpack.format_spec.artifact.transforms import padded_rows_for, trace
from qpack.format_spec.base.digests import canonical_json, digest
from qpack.format_spec.layouts.contracts import Contract, Piece, Plane
from qpack.format_spec.layouts.shipped import RAW, find_layout
from qpack.format_spec.store import Store


def split_artifact(path):
    """The safetensors header, parsed, and the data section."""
    content = Path(path).read_bytes()
    data_start = 8 + int.from_bytes(content[:8], "little")
    return json.loads(content[8:data_start]), content[data_start:]


def read_manifest(path):
    return json.loads(split_artifact(path)[0]["__metadata__"]["qpack.manifest"])


def replace_manifest_text(path, text):
    """Put any bytes in the manifest's place, under their correct digest."""
    header, data = split_artifact(path)
    header["__metadata__"] = {"qpack.digest": digest(text), "qpack.manifest": text.decode()}
    encoded = canonical_json(header)
    framed = container.frame_header(encoded, container.data_start_for(len(encoded)))
    Path(path).write_bytes(framed + data)
    return path


def rewrite_manifest(path, edit=None, **fields):
    """Set top-level `fields`, and let `edit` change the manifest, as plain JSON, in place."""
    manifest = read_manifest(path) | fields
    if edit:
        edit(manifest)
    return replace_manifest_text(path, canonical_json(manifest))


def rewrite_with_entries(path, edit):
    """Like `rewrite_manifest`, with the safetensors entries renamed to follow it."""
    manifest = read_manifest(path)
    _, data = split_artifact(path)
    edit(manifest)
    entries = container.list_entries(msgspec.convert(manifest, Manifest))
    encoded = container.header_json(canonical_json(manifest), entries)
    framed = container.frame_header(encoded, container.data_start_for(len(encoded)))
    Path(path).write_bytes(framed + data)
    return path


def flip_bit(path, offset, bit=0):
    with open(path, "r+b") as file:
        file.seek(offset)
        byte = file.read(1)[0]
        file.seek(offset)
        file.write(bytes([byte ^ 1 << bit]))
    return path


def chunk_offset(path, name, index=0):
    """Where a self-contained artifact keeps a chunk of a tensor."""
    with Store(path) as store:
        tensor = store.tensor(name)
        return store.chunk_offset(container.tensor_entry_name(tensor), tensor.chunks, index)


def unseen_contract(type_name):
    """Unlike any shipped layout: bit planes of 8 rows, a side plane in strips, and spare bits."""
    raw = find_layout(type_name, RAW).contract
    *others, codes = raw.fields
    bit_planes = Piece("q", 0, f"n:8:1 k:{codes.count}:8 b:{codes.bits}:{8 * codes.count}")
    pieces = []
    at = 3
    for field in others:
        modes = f"b:{field.bits}:1 n:8:{field.bits} k:{field.count}:{8 * field.bits}"
        pieces.append(Piece(field.name, at, modes))
        at += 8 * field.count * field.bits
    planes = (
        Plane(codes.count * codes.bits, (bit_planes,)),
        Plane(at // 8 + 2, tuple(pieces), "columns", 2),
    )
    return Contract(type_name, raw.fields, 8, raw.cols, planes, row_multiple=24, alignment=64)


def write_unseen(model, path, variant="future8", contract_of=unseen_contract, **options):
    """Convert with `contract_of(type name)` for each packed tensor.

    `variant="mma16"` gives those contracts the names of shipped layouts.
    """
    with Store(model) as store:
        draft = draft_manifest(store.manifest, Options(**options))
        layouts = {}
        tensors = tuple(
            _relaid(tensor, variant, contract_of, layouts, draft.weightless)
            if tensor.transforms
            else tensor
            for tensor in draft.tensors
        )
        target = Target(draft.target.arch, variant)
        draft = replace(draft, target=target, layouts=layouts, tensors=tensors)
        with writing(Path(path), store.files, force=True) as output:
            Writer(GgufOrigin(store), draft, None).write(output, reserve_header(draft))
    return path


def _relaid(tensor, variant, contract_of, layouts, weightless):
    raw = find_layout(tensor.type.name, RAW)
    name = f"{tensor.type.name.lower()}/{variant}"
    layouts |= {raw.name: raw.contract, name: contract_of(tensor.type.name)}
    rows = padded_rows_for(tensor.rows, layouts[name])
    padding = [PadRows(rows)] if rows > tensor.rows else []
    transforms = (*padding, ChangeLayout(raw.name, name))
    tiling = trace(tensor, transforms, layouts)
    tile_chunks = cut_into_chunks(tiling.nbytes, tiling.tile_row_bytes)
    return replace(
        tensor,
        padded_shape=(*tensor.shape[:-2], rows, tensor.cols),
        layout=name,
        transforms=transforms,
        chunks=tensor.chunks if weightless else tile_chunks,
    )
