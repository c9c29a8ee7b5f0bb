"""A KV cache that grows with the text, and whose write positions only the device knows.

transformers' own static cache cannot grow, and its sliding window counts tokens in Python, which a
CUDA graph would not repeat.
"""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad
from transformers import StaticLayer

from qpack.format_spec.base.sizes import round_up

# Attention kernels copy a mask whose rows are not aligned.
_MASK_ALIGNMENT = 16
# Attention reads the whole cache, so that grows by this many positions, or by a quarter at most.
_LEAST_GROWTH = 256


def cache_length(tokens: int) -> int:
    """The number of slots to allocate for so many tokens."""
    return round_up(tokens, max(_LEAST_GROWTH, 1 << tokens.bit_length() >> 3))


class Ring:
    """Where the layers with one sliding `window`, or none, keep a position: `position % size`.

    Only the first `slots` exist, until the text needs more.
    """

    def __init__(self, size: int, window: int | None, device: torch.device) -> None:
        self.size, self.window = size, window
        self.slots = self.targets = torch.arange(0, device=device)

    def place(self, positions: Tensor, dtype: torch.dtype) -> Tensor:
        """Sets the `targets` of these consecutive positions, and gives their attention mask."""
        if self.window is None:
            self.targets, unseen = positions, self.slots > positions[:, None]
        else:
            self.targets, last = positions % self.size, positions[-1:]
            held = last - (last - self.slots) % self.size
            ages = positions[:, None] - held
            unseen = (held < 0) | (ages < 0) | (ages >= self.window)
        return torch.zeros_like(unseen, dtype=dtype).masked_fill_(unseen, -torch.inf)[None, None]


class CacheLayer(StaticLayer):  # type: ignore[no-untyped-call]
    """One layer's keys and values, shaped [1, head, slot, size]."""

    keys: Any
    values: Any

    def __init__(self, ring: Ring, position: Tensor) -> None:
        super().__init__(max_cache_len=0)
        self.ring, self.cumulative_length = ring, position
        self.is_sliding = ring.window is not None
        # If keys and values have one shape, they are the two halves of this, for the RoPE kernel.
        self.both: Tensor | None = None

    def allocate_both(self, heads: int, size: int, like: Tensor) -> None:
        self.both, self.is_initialized = like.new_zeros((2 * heads, 0, size)), True
        self.resize()

    def resize(self) -> None:
        """To the length of its ring."""
        self.max_cache_len = len(self.ring.slots)
        if self.both is not None:
            self.both = self._padded(self.both)
            self.keys, self.values = self.both[None].chunk(2, 1)
        elif self.is_initialized:
            self.keys = self._padded(self.keys)
            self.values = self._padded(self.values)

    def update(
        self, key_states: Tensor, value_states: Tensor, *_: Any, **__: Any
    ) -> tuple[Tensor, Tensor]:
        if not self.is_initialized:
            self.lazy_initialization(key_states, value_states)
        self.keys.index_copy_(2, self.ring.targets, key_states)
        self.values.index_copy_(2, self.ring.targets, value_states)
        return self.keys, self.values

    def _padded(self, states: Tensor) -> Tensor:
        more = self.max_cache_len - states.shape[-2]
        return pad(states, (0, 0, 0, more)).contiguous() if more else states


class KvCache:
    """The attention layers of one text of up to `capacity` tokens."""

    def __init__(self, capacity: int, device: torch.device, grows: bool = True) -> None:
        self._most, self._grows, self.slots = round_up(capacity, _MASK_ALIGNMENT), grows, 0
        self.position = torch.zeros(1, dtype=torch.int64, device=device)
        # By transformers' names for the kinds of layer.
        self._rings: dict[str, Ring] = {}
        self._layers: list[CacheLayer] = []

    def add_layer(self, window: int | None = None, tokens_at_once: int = 0) -> CacheLayer:
        """A piece of a prompt must not overwrite what its own first token attends to."""
        size = round_up(window + tokens_at_once, _MASK_ALIGNMENT) if window else self._most
        kind = "sliding_attention" if window else "full_attention"
        ring = self._rings.setdefault(kind, Ring(size, window, self.position.device))
        self._layers.append(CacheLayer(ring, self.position))
        return self._layers[-1]

    def reserve(self, length: int) -> bool:
        """Grow or shrink to suit `length` tokens. Says whether that moved the cache."""
        slots = min(cache_length(length), self._most) if self._grows else self._most
        if slots == self.slots:
            return False
        self.slots = 0
        for ring in self._rings.values():
            ring.slots = torch.arange(min(slots, ring.size), device=self.position.device)
        # One layer at a time, so that the old cache and the new never both stand whole.
        for layer in self._layers:
            layer.resize()
        self.slots = slots
        return True

    def masks(self, positions: Tensor, dtype: torch.dtype) -> dict[str, Tensor]:
        """Prepares the layers to take these positions, and gives each kind's attention mask."""
        return {kind: ring.place(positions, dtype) for kind, ring in self._rings.items()}

    def truncate(self, length: int) -> None:
        """Later positions are cleared, since a mask does not hide a NaN."""
        self.position.fill_(length)
        for layer in self._layers:
            if layer.is_initialized and not layer.is_sliding:
                layer.keys[:, :, length:].zero_()
                layer.values[:, :, length:].zero_()
