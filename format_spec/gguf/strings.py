"""A GGUF's arrays of strings, read in bulk: a vocabulary and its merges have up to a million.

Each string is its length, in 8 bytes, followed by its text.
"""

from collections.abc import Iterable
from functools import cached_property
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

Data: TypeAlias = bytes | bytearray | memoryview
Offsets: TypeAlias = NDArray[np.int32]

LENGTH_BYTES = 8


def words_at(data: Data) -> NDArray[np.uint64]:
    """A view of the 8 bytes that begin at each offset, as little-endian numbers."""
    return np.ndarray((max(len(data) - 7, 0),), "<u8", data, strides=(1,))


def leading_ends(data: Data) -> Offsets:
    """Where the first strings in `data` end, for as many as can be found at once. It may be none.

    A length ends in zero bytes, and a text seldom has any, which shows where most texts begin. The
    lengths then confirm that, up to the first string that is empty or has a zero byte.
    """
    is_zero = np.frombuffer(data, np.uint8)[LENGTH_BYTES - 1 :] == 0
    starts = np.flatnonzero(is_zero[:-1] > is_zero[1:]).view(np.uint64)
    lengths = np.minimum(words_at(data)[starts.view(np.int64)], len(data))
    ends = starts + LENGTH_BYTES + lengths
    is_confirmed = ends <= len(data)
    is_confirmed[:1] &= starts[:1] == 0
    is_confirmed[1:] &= starts[1:] == ends[:-1]
    count = len(ends) if is_confirmed.all() else is_confirmed.argmin()
    return ends[:count].astype(np.int32)


class Strings:
    """Strings that stay as bytes until they are asked for. Those not UTF-8 get surrogates.

    `bounds` has the offset of each string's length in `data`, and then that of the last one's end.
    """

    def __init__(self, data: bytes, bounds: Offsets) -> None:
        self._data = data
        self._bounds = bounds
        self._found: dict[str, int | None] = {}

    @staticmethod
    def of(strings: Iterable[str]) -> "Strings":
        texts = map(_encoded, strings)
        records = [len(text).to_bytes(LENGTH_BYTES, "little") + text for text in texts]
        return Strings(b"".join(records), np.cumsum([0, *map(len, records)], dtype=np.int32))

    def __len__(self) -> int:
        return len(self._bounds) - 1

    def __getitem__(self, index: int) -> str:
        start = self._bounds[index] + LENGTH_BYTES
        return self._data[start : self._bounds[index + 1]].decode(errors="surrogateescape")

    def __contains__(self, string: object) -> bool:
        return isinstance(string, str) and self.find(string) is not None

    def first(self, count: int) -> "Strings":
        return self if count >= len(self) else Strings(self._data, self._bounds[: count + 1])

    def take(self, indices: NDArray[np.intp]) -> list[str]:
        starts = (self._bounds[indices] + LENGTH_BYTES).tolist()
        ends = self._bounds[indices + 1].tolist()
        data = self._data
        return [
            data[start:end].decode("utf-8", "surrogateescape")
            for start, end in zip(starts, ends, strict=True)
        ]

    def tolist(self) -> list[str]:
        return self.take(np.arange(len(self)))

    def lengths(self) -> Offsets:
        """In bytes."""
        return np.diff(self._bounds) - np.int32(LENGTH_BYTES)

    @cached_property
    def prefixes(self) -> NDArray[np.uint64]:
        """Each string's first 8 bytes, padded with zeros, as a little-endian number."""
        kept = np.minimum(self.lengths(), 8)
        # Reading up to the prefix's end, not from its start, stays inside the data.
        words = words_at(self._data)[self._bounds[:-1] + kept]
        words >>= (64 - 8 * kept).astype(np.uint8)
        return words

    def find(self, string: str) -> int | None:
        """The index of the last string that is equal to this one."""
        if string not in self._found:
            prefix = int.from_bytes(_encoded(string)[:8], "little")
            alike = np.flatnonzero(self.prefixes == np.uint64(prefix))
            indices = dict(zip(self.take(alike), alike.tolist(), strict=True))
            self._found[string] = indices.get(string)
        return self._found[string]

    def are_utf8(self) -> bool:
        start = self._bounds[0]
        texts = bytearray(memoryview(self._data)[start : self._bounds[-1]])
        words_at(texts)[self._bounds[:-1] - start] = 0
        try:
            texts.decode()
        except UnicodeDecodeError:
            return False
        return True


def _encoded(string: str) -> bytes:
    return string.encode(errors="surrogateescape")
