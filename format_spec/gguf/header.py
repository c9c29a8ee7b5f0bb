"""Parse a GGUF header, recording where its values are without decoding them."""

import struct
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import repeat
from typing import Any

import numpy as np
from numpy.typing import NDArray

from qpack.format_spec.artifact.validation import check_shape
from qpack.format_spec.base import limits
from qpack.format_spec.base.errors import FormatError
from qpack.format_spec.base.input_file import InputFile
from .strings import Offsets, Strings, leading_ends

STRING = 8
ARRAY = 9
_SCALARS = {
    0: "<B", 1: "<b", 2: "<H", 3: "<h", 4: "<I", 5: "<i", 6: "<f", 7: "<?",
    10: "<Q", 11: "<q", 12: "<d",
}  # fmt: skip
_LENGTH = struct.Struct("<Q")
_READ_BYTES = limits.MIB
# Strings are found in bulk in a window of this size, which fits the processor's cache.
_WINDOW_BYTES = 1 << 17
# For fewer strings than this, a loop is faster. A window that gives fewer is followed by one.
_FEW_STRINGS = 256
_STRINGS_BETWEEN_TRIES = 1 << 15


@dataclass(frozen=True)
class TensorInfo:
    name: str
    shape: tuple[int, ...]
    type_id: int
    offset: int


@dataclass(frozen=True)
class GgufHeader:
    """A parsed header. `values` has each metadata value's slice of `data`, starting at its type."""

    data: memoryview
    values: dict[str, slice]
    repeated_keys: list[str]
    tensors: list[TensorInfo]


class _Cursor:
    """Reads a header as far as needed. It avoids mmap, which crashes if the file is truncated."""

    def __init__(self, source: bytes | InputFile) -> None:
        self._source = source
        self.at = 0
        self.data: bytes | bytearray = source if isinstance(source, bytes) else bytearray()
        self._size = len(source) if isinstance(source, bytes) else source.size
        self._strings = self._arrays = self._name_bytes = 0

    def need(self, nbytes: int) -> None:
        end = self.at + nbytes
        limits.enforce("the header's size in bytes", end, limits.MAX_GGUF_HEADER_BYTES)
        if end > self._size:
            raise FormatError(
                f"truncated in its header: {self._size} bytes found, at least {end} needed; "
                "download it again"
            )
        while (held := len(self.data)) < end:
            assert isinstance(self._source, InputFile)
            self.data += self._source.read(held, min(_READ_BYTES, self._size - held))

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
        for _ in self._string_ends(count):
            pass

    def _string_ends(self, count: int) -> Iterator[Offsets]:
        """Skip strings, and yield where they end, many at a time."""
        self._strings += count
        limits.enforce("the number of strings", self._strings, limits.MAX_STRINGS)
        is_regular = True
        while count:
            if is_regular and count >= _FEW_STRINGS:
                ends = self._ends_in_bulk()[:count]
                is_regular = len(ends) >= _FEW_STRINGS
            else:
                ends = self._ends_one_by_one(min(count, _STRINGS_BETWEEN_TRIES))
                is_regular = True
            if len(ends):
                self.skip(int(ends[-1]) - self.at)
            count -= len(ends)
            yield ends

    def _ends_in_bulk(self) -> Offsets:
        end = min(self.at + _WINDOW_BYTES, self._size, limits.MAX_GGUF_HEADER_BYTES)
        self.need(end - self.at)
        return leading_ends(self.data[self.at : end]) + np.int32(self.at)

    def _ends_one_by_one(self, count: int) -> Offsets:
        # A file may have millions of such strings, so this loop lets struct check the bounds.
        at = self.at
        data = self.data
        length_at = _LENGTH.unpack_from
        ends = []
        for _ in repeat(None, count):
            try:
                at += 8 + length_at(data, at)[0]
            except (struct.error, OverflowError):
                self.need(at + 8 - self.at)
                at += 8 + length_at(data, at)[0]
            ends.append(at)
        self.need(at - self.at)
        return np.array(ends, np.int32)

    def array(self) -> "Strings | NDArray[Any] | list[Any]":
        """Strings and numbers stay views of the data."""
        assert isinstance(self.data, bytes)
        kind = self.number("<I")
        count = self.number("<Q")
        if kind == STRING:
            start = np.array([self.at], np.int32)
            return Strings(self.data, np.concatenate([start, *self._string_ends(count)]))
        if kind in _SCALARS:
            offset = self.skip(count * struct.calcsize(_SCALARS[kind]))
            return np.frombuffer(self.data, _SCALARS[kind], count, offset)
        return [self.value(kind) for _ in range(count)]

    def value(self, kind: int) -> Any:
        if kind == STRING:
            start = self.skip(self.number("<Q"))
            return self.data[start : self.at].decode(errors="surrogateescape")
        if kind != ARRAY:
            return self.number(_SCALARS[kind])
        items = self.array()
        return items if isinstance(items, list) else items.tolist()


def walk_header(source: bytes | InputFile) -> GgufHeader:
    cursor = _Cursor(source)
    cursor.skip(len(b"GGUF"))
    _check_version(cursor.number("<I"))
    tensor_count = cursor.number("<Q")
    key_count = cursor.number("<Q")
    limits.enforce("the number of tensors", tensor_count, limits.MAX_TENSORS)
    limits.enforce("the number of metadata keys", key_count, limits.MAX_KEYS)

    values: dict[str, slice] = {}
    repeated = []
    for _ in range(key_count):
        key = cursor.name()
        start = cursor.at
        cursor.skip_values(cursor.number("<I"), 1)
        if key not in values:
            values[key] = slice(start, cursor.at)
        # A value encodes its own length, so a prefix match means equality. This copies nothing.
        elif cursor.data.startswith(memoryview(cursor.data)[values[key]], start):
            repeated.append(key)
        else:
            raise FormatError(
                f"metadata key {key!r} is repeated with another value, so it is ambiguous; "
                "write the file again with one of them"
            )
    tensors = [_tensor_info(cursor) for _ in range(tensor_count)]
    return GgufHeader(memoryview(cursor.data)[: cursor.at], values, repeated, tensors)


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
    name = cursor.name()
    rank = cursor.number("<I")
    limits.enforce(f"the rank of tensor {name!r}", rank, limits.MAX_RANK)
    shape = struct.unpack_from(f"<{rank}Q", cursor.data, cursor.skip(8 * rank))[::-1]
    check_shape(name, shape)
    return TensorInfo(name, shape, cursor.number("<I"), cursor.number("<Q"))


def decode_value(value: bytes | memoryview) -> Any:
    """Decode one of `GgufHeader.values`. Strings keep bytes that are not UTF-8 as surrogates."""
    cursor = _Cursor(bytes(value))
    return cursor.value(cursor.number("<I"))


def view_array(header: bytes, value: slice) -> Strings | NDArray[Any] | None:
    """One of `GgufHeader.values`, without decoding it, if it is an array of strings or numbers."""
    cursor = _Cursor(header)
    cursor.skip(value.start)
    items = cursor.array() if cursor.number("<I") == ARRAY else None
    return None if isinstance(items, list) else items


def preview_value(value: memoryview, width: int = 80) -> str:
    """A short text for one of `GgufHeader.values`, without decoding all of a large one."""
    (kind,) = struct.unpack_from("<I", value)
    if kind == ARRAY:
        return f"[{_LENGTH.unpack_from(value, 8)[0]} values]"
    if kind == STRING:
        text = bytes(value[12 : 12 + width]).decode(errors="replace")
        return text if len(value) <= 12 + width else text + "..."
    number = decode_value(value)
    # NumPy finds a float32's shortest digits. Python formats them, as NumPy's format varies.
    return str(float(str(np.float32(number))) if _SCALARS[kind] == "<f" else number)
