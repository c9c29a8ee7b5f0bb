"""A GGUF's metadata as a read-only mapping that decodes each value when it is first asked for."""

from collections.abc import Iterator, Mapping
from functools import cached_property
from typing import Any

from numpy.typing import NDArray

from .header import decode_value, view_array, walk_header
from .strings import Strings


class Metadata(Mapping[str, Any]):
    def __init__(self, header: bytes) -> None:
        self._header = header
        self._decoded: dict[str, Any] = {}
        self._arrays: dict[str, Strings | NDArray[Any] | None] = {}

    @cached_property
    def _spans(self) -> dict[str, slice]:
        return walk_header(self._header).values

    def __getitem__(self, key: str) -> Any:
        if key not in self._decoded:
            self._decoded[key] = decode_value(self._header[self._spans[key]])
        return self._decoded[key]

    def array(self, key: str) -> Strings | NDArray[Any] | None:
        """An array of strings or numbers, which is not decoded into a list. None for any other."""
        if key not in self._arrays:
            self._arrays[key] = view_array(self._header, self._spans[key])
        return self._arrays[key]

    def __contains__(self, key: object) -> bool:
        return key in self._spans

    def __iter__(self) -> Iterator[str]:
        return iter(self._spans)

    def __len__(self) -> int:
        return len(self._spans)
