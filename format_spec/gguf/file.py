"""Read and validate one GGUF file: where its tensors are, and checksums of its metadata."""

import math
from bisect import bisect_right
from dataclasses import dataclass
from itertools import pairwise

from msgspec.structs import replace

from qpack.format_spec.artifact.manifest import AS_IS, MetadataEntry, Tensor, cut_into_chunks
from qpack.format_spec.artifact.transforms import raw_chunk_unit
from qpack.format_spec.base.digests import digest
from qpack.format_spec.base.errors import FormatError, warn
from qpack.format_spec.base.file_kinds import describe_foreign, head_of
from qpack.format_spec.base.input_file import InputFile
from qpack.format_spec.base.sizes import round_up
from qpack.format_spec.layouts.ggml_types import type_by_id
from .header import GgufHeader, TensorInfo, decode_value, preview_value, walk_header

_DEFAULT_ALIGNMENT = 32
_LARGEST_SCALAR_BYTES = 12
_SPLIT_KEYS = ("no", "count", "tensors.count")


@dataclass(frozen=True)
class GgufFile:
    header_bytes: int
    metadata: dict[str, MetadataEntry]
    repeated_keys: list[str]
    tensors: list[Tensor]
    shard_index: int
    shard_count: int
    tensors_in_all_shards: int


def read_gguf(file: InputFile) -> GgufFile:
    try:
        if not head_of(file).startswith(b"GGUF"):
            raise FormatError(describe_foreign(file))
        parsed = describe_header(walk_header(file), file.size)
    except FormatError as error:
        raise FormatError(f"{file.path}: {error}") from None
    for key in dict.fromkeys(parsed.repeated_keys):
        warn(f"{file.path}: metadata key {key!r} is repeated, with the same value")
    return parsed


def describe_header(header: GgufHeader, file_size: int) -> GgufFile:
    values = {key: header.data[span] for key, span in header.values.items()}
    nbytes = len(header.data)

    def integer(key: str, default: int) -> int:
        if key not in values:
            return default
        value = decode_value(values[key]) if len(values[key]) <= _LARGEST_SCALAR_BYTES else None
        if type(value) is not int or value < 0:
            raise FormatError(f"{key} is not a whole number; the file is damaged")
        return value

    alignment = integer("general.alignment", _DEFAULT_ALIGNMENT)
    if alignment == 0:
        raise FormatError("general.alignment is 0; the file is damaged")
    tensors = _place_tensors(header, round_up(nbytes, alignment), file_size)
    metadata = {
        key: MetadataEntry(digest(value), preview_value(value)) for key, value in values.items()
    }
    is_shard = integer("split.count", 0) > 1
    split = [integer(f"split.{key}", 0) if is_shard else 0 for key in _SPLIT_KEYS]
    return GgufFile(nbytes, metadata, header.repeated_keys, tensors, *split)


def _place_tensors(header: GgufHeader, data_start: int, file_size: int) -> list[Tensor]:
    starts = sorted(data_start + info.offset for info in header.tensors if math.prod(info.shape))
    tensors: dict[str, Tensor] = {}
    for info in header.tensors:
        if info.name in tensors:
            raise FormatError(f"two tensors are named {info.name!r}; write the file again")
        offset = data_start + info.offset
        following = bisect_right(starts, offset)
        room = (starts[following] if following < len(starts) else file_size) - offset
        tensors[info.name] = _tensor(info, offset, room)

    in_order = sorted(
        (tensor for tensor in tensors.values() if tensor.nbytes), key=lambda tensor: tensor.offset
    )
    for first, second in pairwise(in_order):
        if first.offset + first.nbytes > second.offset:
            raise FormatError(
                f"tensors {first.name!r} and {second.name!r} overlap; the file is damaged"
            )
    if in_order and (needed := in_order[-1].offset + in_order[-1].nbytes) > file_size:
        cut = next(tensor for tensor in in_order if tensor.offset + tensor.nbytes > file_size)
        raise FormatError(
            f"truncated in tensor {cut.name!r}: {file_size} bytes found, {needed} needed; "
            "download it again"
        )
    return list(tensors.values())


def _tensor(info: TensorInfo, offset: int, room: int) -> Tensor:
    """Describe a GGUF tensor. One of an unknown type takes all the `room` up to the next tensor."""
    kind = type_by_id(info.type_id)
    weights = math.prod(info.shape)
    cols = info.shape[-1] if info.shape else 1
    if not kind.known:
        nbytes = max(room, 1) if weights else 0
    elif cols % kind.block_weights:
        raise FormatError(
            f"tensor {info.name!r} has rows of {cols}, which is not whole {kind.name} blocks of "
            f"{kind.block_weights}; quantize the model again"
        )
    else:
        nbytes = weights // kind.block_weights * kind.block_bytes
    tensor = Tensor(
        name=info.name,
        type=kind,
        shape=info.shape,
        file=0,
        offset=offset if nbytes else 0,
        nbytes=nbytes,
        digest="",
        padded_shape=info.shape,
        layout=AS_IS,
        transforms=(),
        reason="",
        chunks=cut_into_chunks(nbytes),
    )
    return replace(tensor, chunks=cut_into_chunks(nbytes, raw_chunk_unit(tensor)))
