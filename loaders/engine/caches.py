"""Each sequence's KV cache and recurrent states, which grow with it and can be trimmed."""

from dataclasses import dataclass, replace

from qpack.format_spec.base.errors import QpackError
from qpack.format_spec.base.sizes import ceil_div, round_up
from qpack.loaders.operators.base import CACHE_LINE
from qpack.loaders.operators.batch import (
    PAGE_TOKENS,
    STATE_ITEM_BYTES,
    CacheMemory,
    KvLayer,
    PageTable,
)
from qpack.loaders.operators.indexer import IndexLayer
from qpack.loaders.operators.memory import Block, Memory

# A sliding layer keeps this many positions before its window, so that a short trim needs no
# checkpoint.
_SPARE_TOKENS = 64


class CacheLayout:
    """Gives each layer its place in a sequence's pages and states, as the model is built."""

    def __init__(self, dtype: str) -> None:
        self.dtype = dtype
        self.layers: dict[int, KvLayer] = {}
        self.full_page_bytes = 0
        self.sliding_page_bytes = 0
        # The widest window of the sliding layers.
        self.window = 0
        self.state_size = 0
        # The numbers that all recurrent layers together take in for a token.
        self.recurrent_input_size = 0

    def add_attention(self, index: int, layer: KvLayer) -> KvLayer:
        """Place the keys and values of layer `index`."""
        if layer.window is None:
            self.layers[index] = replace(layer, offset=self.full_page_bytes)
            self.full_page_bytes += layer.page_bytes
        else:
            self.layers[index] = replace(layer, offset=self.sliding_page_bytes)
            self.sliding_page_bytes += layer.page_bytes
            self.window = max(self.window, layer.window)
        return self.layers[index]

    def add_indexer(self, layer: IndexLayer) -> IndexLayer:
        placed = replace(layer, offset=self.full_page_bytes)
        self.full_page_bytes += layer.page_bytes
        return placed

    def add_state(self, size: int) -> int:
        """The offset of a new recurrent state of `size` numbers."""
        offset = self.state_size
        self.state_size += round_up(size, CACHE_LINE // STATE_ITEM_BYTES)
        return offset

    def add_recurrent_input(self, size: int) -> slice:
        """The place of a layer's input among those that are saved for a token."""
        start = self.recurrent_input_size
        self.recurrent_input_size += size
        return slice(start, start + size)

    def most_bytes(self, context: int, step_tokens: int, has_checkpoint: bool) -> int:
        """The peak of a sequence of `context` tokens, which runs in steps of `step_tokens`."""
        pages = ceil_div(context, PAGE_TOKENS)
        # A span of positions may start and end inside a page.
        sliding_pages = ceil_div(self.window + _SPARE_TOKENS + step_tokens, PAGE_TOKENS) + 1
        state_bytes = self.state_size * STATE_ITEM_BYTES
        if has_checkpoint:
            sliding_pages += ceil_div(self.window, PAGE_TOKENS) + 1
            state_bytes *= 2
        sliding_bytes = min(sliding_pages, pages) * self.sliding_page_bytes
        return pages * self.full_page_bytes + sliding_bytes + state_bytes

    def kv_bytes_read(self, position: int) -> int:
        """The bytes of keys and values that are live for the token at this position."""
        return sum(
            layer.page_bytes // PAGE_TOKENS * min(position + 1, layer.window or position + 1)
            for layer in self.layers.values()
        )


@dataclass(frozen=True)
class _Checkpoint:
    length: int = 0
    states: Block | None = None


class Sequence:
    """A text that the engine continues. `tokens` are those that its caches hold.

    Any method may be interrupted at any point. `trim` then makes the caches right again.
    """

    def __init__(self, layout: CacheLayout, memory: Memory) -> None:
        self.tokens: list[int] = []
        self.memory = CacheMemory(memory, layout.state_size)
        self._memory = memory
        self._layout = layout
        self._checkpoint = _Checkpoint()
        # How many tokens the recurrent states have taken in. None while they are being changed.
        self._states_length: int | None = 0

    @property
    def needs_checkpoint(self) -> bool:
        """Whether some layers forget their history, so that `trim` cannot go back to any length."""
        return bool(self._layout.state_size or self._layout.window)

    @property
    def nbytes(self) -> int:
        return sum(block.nbytes for block in self.blocks())

    def blocks(self) -> set[Block]:
        """The memory of its caches, some of which its forks may share."""
        pages = [*self.memory.full.pages.values(), *self.memory.sliding.pages.values()]
        saved = [] if self._checkpoint.states is None else [self._checkpoint.states]
        return {*pages, *saved, self.memory.states}

    def checkpoint(self) -> None:
        """Let `trim` come back to the present length. This replaces the earlier checkpoint."""
        self._require_settled()
        self._checkpoint = _Checkpoint()
        saved = self._memory.block(self.memory.states.nbytes, "a recurrent checkpoint")
        saved.copy_from(self.memory.states)
        self._checkpoint = _Checkpoint(len(self.tokens), saved)

    def reachable_length(self, length: int) -> int:
        """How many of its first `length` tokens it could go on from.

        Where a layer has forgotten what it held there, that is the checkpoint's length, or 0.
        """
        length = min(length, len(self.tokens))
        has_states = not self._layout.state_size or self._states_length == length
        has_window = self.memory.sliding.pages.keys() >= set(self._window_pages(length))
        if has_states and has_window:
            return length
        return self._checkpoint.length if self._checkpoint.length <= length else 0

    def trim(self, length: int) -> int:
        """Go back to `reachable_length(length)`, and return that."""
        length = self.reachable_length(length)
        if self._checkpoint.length > length:
            self._checkpoint = _Checkpoint()
        if self._states_length != length:
            self._states_length = None
            self._restore_checkpoint()
        del self.tokens[length:]
        self._states_length = length
        return length

    def swap_states(self, states: Block, length: int) -> Block:
        """Go back to `length`, where it had these recurrent states, and return the present ones."""
        self._states_length = None
        present = self.memory.states
        self.memory.states = states
        del self.tokens[length:]
        self._states_length = length
        return present

    def fork(self, length: int) -> "Sequence":
        """What `trim` would leave, as a new sequence. They share each page until one writes it."""
        length = self.reachable_length(length)
        fork = Sequence(self._layout, self._memory)
        fork.memory.full.share(self.memory.full, ceil_div(length, PAGE_TOKENS))
        fork.memory.sliding.share(self.memory.sliding, ceil_div(length, PAGE_TOKENS))
        if self._checkpoint.length <= length:
            fork._checkpoint = self._checkpoint
        if self._states_length == length:
            fork.memory.states.copy_from(self.memory.states)
        else:
            fork._restore_checkpoint()
        fork.end_step(self.tokens[:length])
        return fork

    def reserve(self, count: int) -> None:
        """Make room for `count` more tokens."""
        start = len(self.tokens)
        written = range(start // PAGE_TOKENS, ceil_div(start + count, PAGE_TOKENS))
        if self._layout.window:
            kept = {*written, *self._window_pages(start, _SPARE_TOKENS)}
            kept.update(self._window_pages(self._checkpoint.length))
            for number in self.memory.sliding.pages.keys() - kept:
                del self.memory.sliding.pages[number]
        _grow(self.memory.sliding, written, self._layout.sliding_page_bytes)
        _grow(self.memory.full, written, self._layout.full_page_bytes)

    def begin_step(self, count: int) -> range:
        """Make room for `count` more tokens, and return their positions."""
        self._require_settled()
        self.reserve(count)
        self._states_length = None
        return range(len(self.tokens), len(self.tokens) + count)

    def end_step(self, tokens: list[int]) -> None:
        self.tokens.extend(tokens)
        self._states_length = len(self.tokens)

    def _restore_checkpoint(self) -> None:
        if self._checkpoint.states is None:
            self.memory.states.clear()
        else:
            self.memory.states.copy_from(self._checkpoint.states)

    def _window_pages(self, length: int, spare: int = 0) -> range:
        """The pages of the earlier positions that the token after `length` attends to."""
        if not self._layout.window:
            return range(0)
        first = max(length + 1 - self._layout.window - spare, 0)
        return range(first // PAGE_TOKENS, ceil_div(length, PAGE_TOKENS))

    def _require_settled(self) -> None:
        if self._layout.state_size and self._states_length != len(self.tokens):
            raise QpackError("a step of this sequence was interrupted, so it must be trimmed")


def _grow(table: PageTable, numbers: range, page_bytes: int) -> None:
    for number in numbers:
        if page_bytes and (number not in table.pages or number in table.shared):
            table.add(number, page_bytes)
