"""Turn a manifest's text into a Manifest that the rest of qpack can trust."""

import math

import msgspec

from qpack.format_spec.base import limits
from qpack.format_spec.base.digests import canonical_json
from qpack.format_spec.base.errors import FormatError
from qpack.format_spec.layouts.contracts import bit_addresses
from qpack.format_spec.layouts.shipped import recognise
from .manifest import (
    AS_IS,
    FORMAT_VERSION,
    KNOWN_REQUIREMENTS,
    REQUIRES_ZSTD,
    ChangeLayout,
    Chunks,
    Manifest,
    PadRows,
    Tensor,
)
from .transforms import padded_rows_for, raw_chunk_unit, trace


class _Envelope(msgspec.Struct):
    """The part of a manifest that is the same in every format version."""

    version: tuple[int, int]
    requires: tuple[str, ...]


class _Outline(msgspec.Struct):
    """Enough to count the tensors without decoding them."""

    tensors: list[msgspec.Raw]


def check_manifest_size(text: bytes) -> None:
    """Bound the memory that decoding will take, without decoding."""
    values = sum(map(text.count, (b",", b"[", b"{")))
    limits.enforce("the number of values in the manifest", values, limits.MAX_MANIFEST_VALUES)


def parse_manifest(text: bytes) -> Manifest:
    check_manifest_size(text)
    try:
        _check_envelope(msgspec.json.decode(text, type=_Envelope))
        tensors = len(msgspec.json.decode(text, type=_Outline).tensors)
        limits.enforce("the number of tensors", tensors, limits.MAX_TENSORS)
        tree = msgspec.json.decode(text)
        _require(canonical_json(tree) == text, "it is not canonical JSON, or repeats a key")
        manifest = msgspec.convert(tree, Manifest)
    except (msgspec.DecodeError, msgspec.ValidationError, RecursionError) as error:
        raise FormatError(f"invalid manifest: {error}") from None
    validate(manifest)
    return manifest


def _require(condition: bool, problem: str) -> None:
    if not condition:
        raise FormatError(f"invalid manifest: {problem}")


def _check_envelope(envelope: _Envelope) -> None:
    major, minor = envelope.version
    _require(major >= 1, f"there is no format version {major}.{minor}")
    if major > FORMAT_VERSION[0]:
        raise FormatError(
            f"format version {major}.{minor} is newer than this release reads "
            f"({FORMAT_VERSION[0]}.x); upgrade qpack"
        )
    if unknown := sorted(set(envelope.requires) - KNOWN_REQUIREMENTS):
        raise FormatError(f"requires {', '.join(unknown)}, which this release lacks; upgrade qpack")


def validate(manifest: Manifest) -> None:
    limits.enforce("the number of layouts", len(manifest.layouts), limits.MAX_LAYOUTS)
    limits.enforce("the number of source files", len(manifest.sources), limits.MAX_SHARDS)
    for name, contract in manifest.layouts.items():
        if recognise(contract) is None:
            try:
                bit_addresses(contract)
            except FormatError as error:
                raise FormatError(f"invalid manifest: layout {name!r}: {error}") from None
    names = {tensor.name for tensor in manifest.tensors}
    _require(len(names) == len(manifest.tensors), "two tensors share a name")
    for tensor in manifest.tensors:
        _validate_source_tensor(tensor, manifest)
        _validate_transforms(tensor, manifest)
    _validate_sources(manifest)
    limits.enforce("the number of chunks", manifest.chunk_count, limits.MAX_CHUNKS)


def check_shape(name: str, shape: tuple[int, ...]) -> None:
    limits.enforce(f"the rank of tensor {name!r}", len(shape), limits.MAX_RANK)
    weights = math.prod(max(size, 1) for size in shape)
    limits.enforce(f"the size of tensor {name!r}", weights, limits.MAX_WEIGHTS)


def _validate_sources(manifest: Manifest) -> None:
    names = {source.name for source in manifest.sources}
    _require(0 < len(names) == len(manifest.sources), "source names are missing or repeated")
    for file, source in enumerate(manifest.sources):
        what = f"source {source.name!r}"
        is_path = source.name in ("", ".", "..") or "/" in source.name or "\0" in source.name
        _require(not is_path, f"{what} is not a plain file name")
        spelled = bytes.fromhex(source.name_hex).decode(errors="replace")
        _require(not source.name_hex or spelled == source.name, f"{what} has another name_hex")
        spans = manifest.rest_spans(file)
        _require(
            all(span.start <= span.stop for span in spans), f"tensors overlap or overrun {what}"
        )
        _require(0 < source.header_bytes <= spans[0].stop, f"a tensor lies in the header of {what}")
        limits.enforce("the GGUF header's size", source.header_bytes, limits.MAX_GGUF_HEADER_BYTES)
        _validate_chunks(what, source.rest, sum(map(len, spans)), 1, manifest)


def _validate_source_tensor(tensor: Tensor, manifest: Manifest) -> None:
    what = f"tensor {tensor.name!r}"
    kind = tensor.type
    check_shape(tensor.name, tensor.shape)
    _require(tensor.file < len(manifest.sources), f"{what} names no source file")
    if (kind.block_weights, kind.block_bytes) != (0, 0):
        _require(min(kind.block_weights, kind.block_bytes) > 0, f"{what} has no block size")
        _require(tensor.cols % kind.block_weights == 0, f"{what} has a partial block")
        size = tensor.experts * tensor.rows * tensor.row_bytes
        _require(size == tensor.nbytes, f"the size of {what} does not match its shape")


def _validate_transforms(tensor: Tensor, manifest: Manifest) -> None:
    what = f"tensor {tensor.name!r}"
    layout = AS_IS
    padded_shape = tensor.shape
    if tensor.transforms:
        *padding, change = tensor.transforms
        if not isinstance(change, ChangeLayout):
            raise FormatError(f"invalid manifest: the transforms of {what} end in no layout")
        _require(len(tensor.shape) >= 2 and tensor.nbytes > 0, f"{what} is not a matrix")
        limits.enforce(f"the row size of {what}", tensor.row_bytes, limits.MAX_PACKED_ROW_BYTES)
        _validate_change(what, change, tensor, manifest)
        rows = padded_rows_for(tensor.rows, manifest.layouts[change.target])
        needed = [PadRows(rows)] if rows > tensor.rows else []
        _require(padding == needed, f"the padding of {what} is not what its layout needs")
        layout = change.target
        padded_shape = (*tensor.shape[:-2], rows, tensor.cols)
    ends_as_stated = (layout, padded_shape) == (tensor.layout, tensor.padded_shape)
    _require(ends_as_stated, f"the transforms of {what} do not give its layout and padded shape")

    tiling = trace(tensor, tensor.transforms, manifest.layouts)
    if tiling is not None and not manifest.weightless:
        _validate_chunks(what, tensor.chunks, tiling.nbytes, tiling.tile_row_bytes, manifest)
    else:
        _validate_chunks(what, tensor.chunks, tensor.nbytes, raw_chunk_unit(tensor), manifest)


def _validate_change(what: str, change: ChangeLayout, tensor: Tensor, manifest: Manifest) -> None:
    kind = tensor.type
    for name in (change.source, change.target):
        _require(name in manifest.layouts, f"layout {name!r} of {what} has no contract")
        contract = manifest.layouts[name]
        fits = (contract.type, contract.cols) == (kind.name, kind.block_weights)
        _require(fits, f"layout {name!r} is not for the type of {what}")
    raw = manifest.layouts[change.source]
    tiled = manifest.layouts[change.target]
    is_block = raw.rows == 1 and raw.is_sequential and raw.tile_bytes == kind.block_bytes
    is_full = raw.block_bits == 8 * kind.block_bytes
    _require(is_block and is_full, f"layout {change.source!r} is not a raw block")
    _require(raw.fields == tiled.fields, f"the layouts of {what} have different fields")


def _validate_chunks(what: str, chunks: Chunks, nbytes: int, unit: int, manifest: Manifest) -> None:
    limits.enforce(f"the chunk size of {what}", chunks.chunk_bytes, limits.MAX_CHUNK_BYTES)
    _require(chunks.nbytes == nbytes, f"the chunks of {what} do not cover it")
    whole_units = chunks.chunk_bytes > 0 and chunks.chunk_bytes % unit == 0
    _require(whole_units, f"the chunks of {what} are not whole rows")
    _require(len(chunks.digests) == chunks.count, f"{what} needs one checksum for each chunk")
    if chunks.frames:
        allowed = REQUIRES_ZSTD in manifest.requires and not manifest.weightless
        _require(allowed, f"{what} is compressed, but the artifact is not")
        _require(len(chunks.frames) == chunks.count, f"{what} needs one frame for each chunk")
        fit = all(0 < size <= len(chunks.span(index)) for index, size in enumerate(chunks.frames))
        _require(fit, f"a frame of {what} is empty or larger than its chunk")
