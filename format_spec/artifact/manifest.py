"""The manifest's types. manifest.schema.json is generated from them."""

import math
import os
from typing import Annotated, Any, Literal, TypeAlias

import msgspec

from qpack.format_spec.base import limits
from qpack.format_spec.base.sizes import ceil_div
from qpack.format_spec.layouts.contracts import Contract
from qpack.format_spec.layouts.ggml_types import GgmlType

FORMAT_VERSION = (1, 0)
REQUIRES_ZSTD = "zstd"
KNOWN_REQUIREMENTS = {REQUIRES_ZSTD}
CHUNK_BYTES = 4 * limits.MIB
AS_IS = "raw"

Size: TypeAlias = Annotated[int, msgspec.Meta(ge=0, le=1 << 62)]
Digest: TypeAlias = Annotated[str, msgspec.Meta(min_length=32, max_length=32)]


class PadRows(msgspec.Struct, frozen=True, forbid_unknown_fields=True, tag_field="op",
              tag="pad_rows"):  # fmt: skip
    """Add rows of zero bytes to each expert, until it has `rows`."""

    rows: Size

    def __str__(self) -> str:
        return f"pad_rows({self.rows})"


class ChangeLayout(msgspec.Struct, frozen=True, forbid_unknown_fields=True, tag_field="op",
                   tag="change_layout"):  # fmt: skip
    """Move every bit from its address under one contract to its address under another."""

    source: str
    target: str

    def __str__(self) -> str:
        return f"change_layout({self.source} -> {self.target})"


Transform: TypeAlias = PadRows | ChangeLayout


class Chunks(msgspec.Struct, frozen=True):
    """`nbytes` bytes split into chunks of `chunk_bytes`, with a checksum for each in `digests`.

    `frames` has each chunk's stored size, and is empty if none is compressed.
    """

    nbytes: Size
    chunk_bytes: Size
    digests: tuple[Digest, ...] = ()
    frames: tuple[Size, ...] = ()

    @property
    def count(self) -> int:
        return ceil_div(self.nbytes, self.chunk_bytes)

    @property
    def stored_bytes(self) -> int:
        return sum(self.frames) if self.frames else self.nbytes

    def span(self, index: int) -> range:
        return range(index * self.chunk_bytes, min((index + 1) * self.chunk_bytes, self.nbytes))


class Tensor(msgspec.Struct, frozen=True):
    """A GGUF tensor: where its bytes are in source file number `file`, and how it is packed."""

    name: str
    type: GgmlType
    shape: tuple[Size, ...]
    file: Size
    offset: Size
    nbytes: Size
    digest: Digest
    padded_shape: tuple[Size, ...]
    layout: str
    transforms: tuple[Transform, ...]
    reason: str
    chunks: Chunks

    @property
    def cols(self) -> int:
        return self.shape[-1] if self.shape else 1

    @property
    def rows(self) -> int:
        return self.shape[-2] if len(self.shape) > 1 else 1

    @property
    def experts(self) -> int:
        return math.prod(self.shape[:-2])

    @property
    def blocks(self) -> int:
        """The number of quantization blocks in a row."""
        return self.cols // self.type.block_weights if self.type.block_weights else 0

    @property
    def row_bytes(self) -> int:
        return self.blocks * self.type.block_bytes


class SourceFile(msgspec.Struct, frozen=True, omit_defaults=True):
    """A GGUF file. `rest` is every byte outside its tensors: header, gaps and tail."""

    name: str
    nbytes: Size
    header_bytes: Size
    rest: Chunks
    # The name's own bytes, if they are not UTF-8.
    name_hex: Annotated[str, msgspec.Meta(pattern="^([0-9a-f]{2})*$")] = ""

    @property
    def local_name(self) -> str:
        """The name as a path, which has the same bytes in every locale."""
        return os.fsdecode(bytes.fromhex(self.name_hex) or self.name.encode())


class MetadataEntry(msgspec.Struct, frozen=True):
    """The checksum of a GGUF metadata value, and a short preview of it."""

    digest: Digest
    preview: str


class Target(msgspec.Struct, frozen=True):
    """The GPU architecture that was asked for, and the tile family chosen for it."""

    arch: str
    family: str


class Manifest(msgspec.Struct, frozen=True):
    """Everything that an artifact says about itself."""

    version: tuple[int, int]
    requires: tuple[str, ...]
    annotations: dict[str, Any]
    storage: Literal["self-contained", "weightless"]
    architecture: str
    target: Target
    layouts: dict[str, Contract]
    sources: tuple[SourceFile, ...]
    metadata: dict[str, MetadataEntry]
    tensors: tuple[Tensor, ...]

    @property
    def weightless(self) -> bool:
        return self.storage == "weightless"

    @property
    def chunk_count(self) -> int:
        rests = sum(source.rest.count for source in self.sources)
        return rests + sum(tensor.chunks.count for tensor in self.tensors)

    def tensors_in(self, file: int) -> list[Tensor]:
        """The tensors that take up bytes in a source file, in file order."""
        inside = (tensor for tensor in self.tensors if tensor.file == file and tensor.nbytes)
        return sorted(inside, key=lambda tensor: tensor.offset)

    def rest_spans(self, file: int) -> list[range]:
        """The byte ranges before, between and after a source file's tensors."""
        tensors = self.tensors_in(file)
        starts = [0, *(tensor.offset + tensor.nbytes for tensor in tensors)]
        stops = [*(tensor.offset for tensor in tensors), self.sources[file].nbytes]
        return [range(start, stop) for start, stop in zip(starts, stops, strict=True)]


def cut_into_chunks(nbytes: int, unit: int = 1, size: int | None = None) -> Chunks:
    """Split `nbytes` into chunks of about `size` or CHUNK_BYTES, each a multiple of `unit`."""
    return Chunks(nbytes, max(1, (size or CHUNK_BYTES) // unit) * unit)


def json_schema() -> dict[str, Any]:
    return {"$schema": "https://json-schema.org/draft/2020-12/schema"} | msgspec.json.schema(
        Manifest
    )
