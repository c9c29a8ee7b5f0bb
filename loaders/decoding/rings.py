"""Keys and values for transformers' layers, at places that only the device knows.

transformers' own static layers cannot grow, and its sliding one counts tokens in Python, which a
graph would not repeat.
"""

from typing import Any

import torch
from torch import Tensor
from transformers import StaticLayer


class Ring:
    """Where the layers of one `window` keep each position: in slot `position % size`.

    Only the first `slots` exist, until the text needs more.
    """

    def __init__(self, size: int, window: int | None, device: torch.device) -> None:
        self.size, self.window = size, window
        self.slots = self.targets = torch.arange(0, device=device)

    def reserve(self, slots: int) -> None:
        self.slots = torch.arange(min(slots, self.size), device=self.slots.device)

    def place(self, positions: Tensor, dtype: torch.dtype) -> Tensor:
        """Sets the `targets` of these consecutive positions, and gives their attention mask."""
        self.targets, last = positions % self.size, positions[-1:]
        held = last - (last - self.slots) % self.size
        ages = positions[:, None] - held
        unseen = (held < 0) | (ages < 0) | (ages >= (self.window or self.size))
        return torch.zeros_like(unseen, dtype=dtype).masked_fill_(unseen, -torch.inf)[None, None]


class RingLayer(StaticLayer):  # type: ignore[no-untyped-call]
    keys: Any
    values: Any

    def __init__(self, ring: Ring, position: Tensor) -> None:
        super().__init__(max_cache_len=0)
        self.ring, self.cumulative_length = ring, position
        self.is_sliding = ring.window is not None

    def grow(self) -> None:
        self.max_cache_len = len(self.ring.slots)
        if self.is_initialized:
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
        more = self.max_cache_len - states.shape[2]
        return torch.nn.functional.pad(states, (0, 0, 0, more)) if more else states
