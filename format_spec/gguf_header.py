"""Walk a GGUF header, noting where values lie without decoding them."""

import mmap
import struct
from dataclasses import dataclass
from itertools import repeat
from typing import Any, TypeAlias

import numpy as np

from . import limits
from .errors import FormatError
from .validation import check_shape

Buffer: TypeAlias = bytes | mmap.mmap

STRING, ARRAY = 8, 9
_SCALARS = {
    0: "<B", 1: "<b", 2: "<H", 3: "<h", 4: "<I", 5: "<i", 6: "<f", 7: "<?",
    10: "<Q", 11: "<q", 12: "<d",
}  # fmt: skip
_LENGTH = struct.Struct("<Q")


@dataclass(frozen=True)
class TensorInfo:
    name: str
    shape: tuple[int, ...]
    type_id: int
    offset: int


@dataclass(frozen=True)
class Header:
    """`values` gives the bytes of each metadata value, starting at its type."""

    nbytes: int
    values: dict[str, slice]
    repeated_keys: list[str]
    tensors: list[TensorInfo]


class _Cursor:
    def __init__(self, data: Buffer) -> None:
        self.data, self.at = data, 0
        self._strings = self._arrays = self._name_bytes = 0

    def need(self, nbytes: int) -> None:
        end = self.at + nbytes
        if len(self.data) < end <= limits.MAX_GGUF_HEADER_BYTES:
            raise FormatError(
                f"truncated in its header: {len(self.data)} bytes found, at least {end} needed; "
                "download it again"
            )
        limits.enforce("the header's size in bytes", end, limits.MAX_GGUF_HEADER_BYTES)

    def skip(self, nbytes: int) -> int:
        self.need(nbytes)
        self.at += nbytes
        return self.at - nbytes

    def number(self, code: str) -> Any:
        return struct.unpack_from(code, self.data, self.skip(struct.calcsize(code)))[0]

    def name(self) -> str:
        length = self.number("<Q")
        limits.enforce("the length of a name", length, limits.MAX_NAME_BYTES)
        self._name_bytes += length
        limits.enforce("the length of all names", self._name_bytes, limits.MAX_ALL_NAMES_BYTES)
        return self.data[self.skip(length) : self.at].decode(errors="backslashreplace")

    def skip_values(self, kind: int, count: int, depth: int = 0) -> None:
        if kind in _SCALARS:
            self.skip(count * struct.calcsize(_SCALARS[kind]))
        elif kind == STRING:
            self._skip_strings(count)
        elif kind == ARRAY:
            self._arrays += count
            limits.enforce("the number of arrays", self._arrays, limits.MAX_ARRAYS)
            limits.enforce("the nesting of arrays", depth + 1, limits.MAX_NESTING)
            for _ in range(count):
                self.skip_values(self.number("<I"), self.number("<Q"), depth + 1)
        elif count:
            raise FormatError(f"a metadata value has the unknown type {kind}; the file is damaged")

    def _skip_strings(self, count: int) -> None:
        self._strings += count
        limits.enforce("the number of strings", self._strings, limits.MAX_STRINGS)
        # A vocabulary has up to a million strings, so this loop leaves its bounds to struct.
        at, length_at = self.at, _LENGTH.unpack_from
        with memoryview(self.data)[: limits.MAX_GGUF_HEADER_BYTES] as header:
            try:
                for _ in repeat(None, count):
                    at += 8 + length_at(header, at)[0]
            except (struct.error, OverflowError):
                at += _LENGTH.size
        self.skip(at - self.at)

    def value(self, kind: int) -> Any:
        if kind == STRING:
            start = self.skip(self.number("<Q"))
            return self.data[start : self.at].decode(errors="surrogateescape")
        if kind != ARRAY:
            return self.number(_SCALARS[kind])
        kind, count = self.number("<I"), self.number("<Q")
        if kind in _SCALARS:
            start = self.skip(count * struct.calcsize(_SCALARS[kind]))
            return np.frombuffer(self.data[start : self.at], _SCALARS[kind]).tolist()
        return [self.value(kind) for _ in range(count)]


def walk_header(data: Buffer) -> Header:
    cursor = _Cursor(data)
    cursor.skip(len(b"GGUF"))
    _check_version(cursor.number("<I"))
    tensor_count, key_count = cursor.number("<Q"), cursor.number("<Q")
    limits.enforce("the number of tensors", tensor_count, limits.MAX_TENSORS)
    limits.enforce("the number of metadata keys", key_count, limits.MAX_KEYS)

    values: dict[str, slice] = {}
    repeated = []
    for _ in range(key_count):
        key, start = cursor.name(), cursor.at
        cursor.skip_values(cursor.number("<I"), 1)
        if key not in values:
            values[key] = slice(start, cursor.at)
        elif data[values[key]] == data[start : cursor.at]:
            repeated.append(key)
        else:
            raise FormatError(
                f"metadata key {key!r} is repeated with another value, so it is ambiguous; "
                "write the file again with one of them"
            )
    tensors = [_tensor_info(cursor) for _ in range(tensor_count)]
    return Header(cursor.at, values, repeated, tensors)


def _check_version(version: int) -> None:
    if version and version & 0xFFFF == 0:
        raise FormatError(
            "this GGUF is big-endian; convert a copy with `gguf-convert-endian FILE little`"
        )
    if version == 1:
        raise FormatError("GGUF version 1 is too old; convert the original model again")
    if version not in (2, 3):
        raise FormatError(f"GGUF version {version} is unknown; this release reads 2 and 3")


def _tensor_info(cursor: _Cursor) -> TensorInfo:
    name, rank = cursor.name(), cursor.number("<I")
    limits.enforce(f"the rank of tensor {name!r}", rank, limits.MAX_RANK)
    shape = struct.unpack_from(f"<{rank}Q", cursor.data, cursor.skip(8 * rank))[::-1]
    check_shape(name, shape)
    return TensorInfo(name, shape, cursor.number("<I"), cursor.number("<Q"))


def decode_value(value: bytes) -> Any:
    """Decode one of `Header.values`. Strings keep bytes that are not UTF-8 as surrogates."""
    cursor = _Cursor(value)
    return cursor.value(cursor.number("<I"))


def preview_value(value: memoryview, width: int = 80) -> str:
    """A short text for one of `Header.values`, without decoding all of a large one."""
    (kind,) = struct.unpack_from("<I", value)
    if kind == ARRAY:
        return f"[{_LENGTH.unpack_from(value, 8)[0]} values]"
    if kind == STRING:
        text = bytes(value[12 : 12 + width]).decode(errors="replace")
        return text if len(value) <= 12 + width else text + "..."
    number = decode_value(bytes(value))
    # NumPy finds a float32's shortest digits; Python spells them alike under every NumPy.
    return str(float(str(np.float32(number))) if _SCALARS[kind] == "<f" else number)
