"""An artifact's safetensors container. The manifest determines its header, byte for byte."""

from dataclasses import dataclass

import msgspec

from qpack.format_spec.base import limits
from qpack.format_spec.base.digests import canonical_json, digest
from qpack.format_spec.base.errors import DamageError, FormatError
from qpack.format_spec.base.input_file import InputFile
from qpack.format_spec.base.sizes import round_up
from .manifest import AS_IS, Chunks, Manifest, Tensor
from .validation import parse_manifest

DATA_ALIGNMENT = limits.MAX_ALIGNMENT
_LENGTH_BYTES = 8


@dataclass(frozen=True)
class Entry:
    """A safetensors tensor, at `start` in the data section. Padding has no chunks."""

    name: str
    start: int
    nbytes: int
    chunks: Chunks | None


@dataclass(frozen=True)
class Container:
    manifest: Manifest
    data_start: int
    entries: dict[str, Entry]


def rest_entry_name(file: int) -> str:
    return f"rest/{file}"


def tensor_entry_name(tensor: Tensor) -> str:
    return f"tensor/{tensor.name}"


def alignment_of(tensor: Tensor, manifest: Manifest) -> int:
    return 1 if tensor.layout == AS_IS else manifest.layouts[tensor.layout].alignment


def list_entries(manifest: Manifest) -> list[Entry]:
    if manifest.weightless:
        return []
    wanted = [
        (rest_entry_name(index), source.rest, 1) for index, source in enumerate(manifest.sources)
    ]
    wanted += [
        (tensor_entry_name(tensor), tensor.chunks, alignment_of(tensor, manifest))
        for tensor in manifest.tensors
    ]
    entries = []
    start = 0
    for name, chunks, alignment in wanted:
        if gap := -start % alignment:
            entries.append(Entry(f"padding/{start}", start, gap, None))
        entries.append(Entry(name, start + gap, chunks.stored_bytes, chunks))
        start += gap + chunks.stored_bytes
    return entries


def header_json(manifest_text: bytes, entries: list[Entry]) -> bytes:
    metadata = {"qpack.digest": digest(manifest_text), "qpack.manifest": manifest_text.decode()}
    table = {
        entry.name: {
            "data_offsets": [entry.start, entry.start + entry.nbytes],
            "dtype": "U8",
            "shape": [entry.nbytes],
        }
        for entry in entries
    }
    return canonical_json({"__metadata__": metadata, **table})


def data_start_for(json_bytes: int) -> int:
    start = _LENGTH_BYTES + json_bytes
    return round_up(start, DATA_ALIGNMENT)


def frame_header(json: bytes, data_start: int) -> bytes:
    length = data_start - _LENGTH_BYTES
    assert len(json) <= length, "the header outgrew its reservation"
    return length.to_bytes(_LENGTH_BYTES, "little") + json.ljust(length)


class _Metadata(msgspec.Struct, rename={"digest": "qpack.digest", "manifest": "qpack.manifest"}):
    digest: str
    manifest: str


class _Header(msgspec.Struct, rename={"metadata": "__metadata__"}):
    metadata: _Metadata


def read_container(file: InputFile) -> Container:
    try:
        return _read_container(file)
    except (DamageError, FormatError) as error:
        raise type(error)(f"{file.path}: {error}") from None


def _read_container(file: InputFile) -> Container:
    length = int.from_bytes(file.read(0, _LENGTH_BYTES), "little")
    data_start = _LENGTH_BYTES + length
    if data_start > file.size:
        raise DamageError(
            f"the header is truncated or damaged: {file.size} bytes found, {data_start} needed"
        )
    if length > limits.MAX_ARTIFACT_HEADER_BYTES:
        raise DamageError(
            f"the header is damaged: {length:,} bytes is over the limit of "
            f"{limits.MAX_ARTIFACT_HEADER_BYTES:,}"
        )
    json = file.read(_LENGTH_BYTES, length).rstrip(b" ")
    try:
        metadata = msgspec.json.decode(json, type=_Header).metadata
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise DamageError(f"the header is damaged: {error}") from None
    text = metadata.manifest.encode()
    if digest(text) != metadata.digest:
        raise DamageError("the header is damaged: the manifest does not match its checksum")

    manifest = parse_manifest(text)
    entries = list_entries(manifest)
    if json != header_json(text, entries) or data_start % DATA_ALIGNMENT:
        raise DamageError("the header is damaged: it is not the one that its manifest describes")
    _check_size(file.size, data_start, entries)
    return Container(manifest, data_start, {entry.name: entry for entry in entries})


def _check_size(found: int, data_start: int, entries: list[Entry]) -> None:
    needed = data_start + sum(entry.nbytes for entry in entries)
    if found > needed:
        raise DamageError(f"damaged: {found - needed} stray bytes follow the last tensor")
    if found < needed:
        cut = next(
            entry
            for entry in entries
            if entry.chunks and data_start + entry.start + entry.nbytes > found
        )
        raise DamageError(f"truncated in {cut.name!r}: {found} bytes found, {needed} needed")
