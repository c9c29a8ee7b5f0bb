"""`PrefixCache`: sequences that are kept, so that a later prompt need not prefill their tokens."""

from collections.abc import Callable, Iterable
from typing import TypeVar

from qpack.format_spec.base.errors import DeviceError
from qpack.loaders.decoding.text.prompts import shared_length
from qpack.loaders.engine.caches import Sequence
from qpack.loaders.engine.engine import Engine

T = TypeVar("T")

# Each new prompt is compared with all of them.
_MOST_SEQUENCES = 64


class PrefixCache:
    """Beside the latest sequence, they take at most `most_bytes`. A shared page counts once."""

    def __init__(self, engine: Engine, most_bytes: int) -> None:
        self._engine = engine
        self._most_bytes = most_bytes
        # From the least recently used on, each with whether several prompts start with it.
        self._kept: dict[Sequence, bool] = {}

    def keep(self, sequence: Sequence, is_shared: bool = False) -> None:
        """A prompt that continues the sequence takes it over, unless it `is_shared`."""
        self._kept[sequence] = is_shared
        self._evict(latest=sequence)

    def clear(self) -> None:
        self._kept = {}

    def longest_match(self, text: list[int]) -> int:
        """How much of the text some kept sequence starts with, even if it cannot go back there."""
        return max((shared_length(kept.tokens, text) for kept in self._kept), default=0)

    def reusable_length(self, text: list[int], in_use: Iterable[Sequence] = ()) -> int:
        return max((_reusable(source, text) for source in [*self._kept, *in_use]), default=0)

    def sequence_for(self, text: list[int], in_use: Iterable[Sequence] = ()) -> Sequence:
        """A sequence with as much of the text as one that is kept or `in_use` can give it."""
        sources = [*reversed(self._kept), *in_use]
        source = max(sources, key=lambda sequence: _reusable(sequence, text), default=None)
        length = 0 if source is None else _reusable(source, text)
        if source is None or not length:
            sequence = self._engine.new_sequence()
        elif source not in self._kept:
            sequence = source.fork(length)
        elif length == len(source.tokens) and not self._kept[source]:
            del self._kept[source]
            sequence = source
        else:
            sequence = source.fork(length)
            self._kept[source] = self._kept.pop(source)
        self._evict(latest=sequence)
        return sequence

    def making_room(self, allocate: Callable[[], T]) -> T:
        """Call `allocate`, and while it runs out of memory, drop a sequence and call it again."""
        while self._kept:
            try:
                return allocate()
            except (MemoryError, DeviceError):
                self._drop_oldest()
        return allocate()

    def _evict(self, latest: Sequence) -> None:
        exempt = latest.blocks()
        while True:
            blocks = {block for kept in self._kept for block in kept.blocks()} - exempt
            nbytes = sum(block.nbytes for block in blocks)
            if nbytes <= self._most_bytes and len(self._kept) <= _MOST_SEQUENCES:
                return
            self._drop_oldest()

    def _drop_oldest(self) -> None:
        self._kept.pop(next(iter(self._kept)))


def _reusable(sequence: Sequence, text: list[int]) -> int:
    return sequence.reachable_length(shared_length(sequence.tokens, text))
