"""`Recent`: a cache of the items that were used last, such as recorded steps."""

from collections.abc import Callable, Hashable
from typing import Generic, TypeVar

T = TypeVar("T")


class Recent(Generic[T]):
    """Unlike `lru_cache` on a method, it makes no cycle that would keep a dropped model alive."""

    def __init__(self, most: int) -> None:
        self._most = most
        self._items: dict[Hashable, T] = {}

    def get(self, key: Hashable, make: Callable[[], T]) -> T:
        item = self._items.pop(key) if key in self._items else make()
        if len(self._items) == self._most:
            least_recent = next(iter(self._items))
            del self._items[least_recent]
        self._items[key] = item
        return item

    def clear(self) -> None:
        self._items = {}
