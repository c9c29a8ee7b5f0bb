"""A KV cache that grows with the text, and keeps its write position on the device.

transformers' own static cache cannot grow, and its sliding window counts tokens in Python, which
replaying a CUDA graph would skip.
"""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad
from transformers import StaticLayer

from qpack.format_spec.base.sizes import round_up
from qpack.loaders.gpu.runtime.device import Device
from qpack.loaders.torch.decode_attention import LivePositions

# Attention kernels copy a mask whose rows are not aligned.
_MASK_ALIGNMENT = 16
# torch's attention reads every slot, so the KV cache grows in small steps: this many slots, or for
# a long text up to a quarter of its length.
_LEAST_GROWTH = 256


def cache_length(tokens: int) -> int:
    """The number of slots to allocate for this many tokens."""
    return round_up(tokens, max(_LEAST_GROWTH, 1 << tokens.bit_length() >> 3))


class Ring:
    """The ring buffer indexing shared by layers with the same sliding `window`, or with none.

    A position is stored at `position % size`. Only `slots` are allocated, until the text needs
    more.
    """

    def __init__(self, size: int, window: int | None, device: torch.device) -> None:
        self.size, self.window = size, window
        self.slots = self.targets = torch.arange(0, device=device)

    def place(self, positions: Tensor, dtype: torch.dtype) -> Tensor:
        """Set `targets` to these consecutive positions' slots, and return their attention mask."""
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
        # If set, `keys` and `values` are views of its two halves, as the RoPE kernel needs.
        self.both: Tensor | None = None
        # For latent attention, whose key is the two side by side: `keys` and `values` view this.
        self._joined: Tensor | None = None

    def allocate_both(self, heads: int, size: int, like: Tensor) -> None:
        self.both, self.is_initialized = like.new_zeros((2 * heads, 0, size)), True
        self.resize()

    def resize(self) -> None:
        """Grow or shrink the keys and values to the ring's number of slots."""
        self.max_cache_len = len(self.ring.slots)
        if self.both is not None:
            self.both = self._padded(self.both)
            self.keys, self.values = self.both[None].chunk(2, 1)
        elif self._joined is not None:
            self._joined, size = self._padded(self._joined), self.keys.shape[-1]
            self.keys, self.values = self._joined[..., :size], self._joined[..., size:]
            self.keys.qpack_joined = self._joined
        elif self.is_initialized:
            self.keys = self._padded(self.keys)
            self.values = self._padded(self.values)

    def update(
        self, key_states: Tensor, value_states: Tensor, *_: Any, **__: Any
    ) -> tuple[Tensor, Tensor]:
        if not self.is_initialized:
            self.lazy_initialization(key_states, value_states)
            if key_states.shape[-1] != value_states.shape[-1]:
                self._joined = torch.cat([self.keys, self.values], -1)
                self.resize()
        self.keys.index_copy_(2, self.ring.targets, key_states)
        self.values.index_copy_(2, self.ring.targets, value_states)
        return self.keys, self.values

    def _padded(self, states: Tensor) -> Tensor:
        more = self.max_cache_len - states.shape[-2]
        return pad(states, (0, 0, 0, more)).contiguous() if more else states


class KvCache:
    """The KV cache of all attention layers, for one sequence of up to `capacity` tokens."""

    def __init__(self, capacity: int, device: torch.device, gpu: Device | None) -> None:
        self._most, self.slots = round_up(capacity, _MASK_ALIGNMENT), 0
        off = gpu.switched_off if gpu else ()
        self._grows, self._gpu = "short_attention" not in off, None if "attention" in off else gpu
        self.position = torch.zeros(1, dtype=torch.int64, device=device)
        # Keyed by transformers' layer type.
        self._rings: dict[str, Ring] = {}
        self._layers: list[CacheLayer] = []

    def add_layer(self, window: int | None = None, tokens_at_once: int = 0) -> CacheLayer:
        """Add a layer. A window gets spare slots, so a prefill chunk overwrites no key it needs."""
        size = round_up(window + tokens_at_once, _MASK_ALIGNMENT) if window else self._most
        kind = "sliding_attention" if window else "full_attention"
        ring = self._rings.setdefault(kind, Ring(size, window, self.position.device))
        self._layers.append(CacheLayer(ring, self.position))
        return self._layers[-1]

    def reserve(self, length: int) -> bool:
        """Grow or shrink to suit `length` tokens. Returns whether the KV cache was reallocated."""
        slots = min(cache_length(length), self._most) if self._grows else self._most
        if slots == self.slots:
            return False
        self.slots = 0
        for ring in self._rings.values():
            ring.slots = torch.arange(min(slots, ring.size), device=self.position.device)
        # One layer at a time, so that two whole KV caches are never in memory at once.
        for layer in self._layers:
            layer.resize()
        self.slots = slots
        return True

    def masks(self, positions: Tensor, dtype: torch.dtype) -> dict[str, Tensor]:
        """Set where these positions will be written, and return each layer type's mask."""
        masks: dict[str, Any] = {}
        for kind, ring in self._rings.items():
            masks[kind] = ring.place(positions, dtype)
            if self._gpu and len(positions) == 1:
                masks[kind].qpack_live = LivePositions(self._gpu, positions, ring.window)
        return masks

    def truncate(self, length: int) -> None:
        """Keep the first `length` tokens. Later slots are zeroed, as a mask does not hide a NaN."""
        self.position.fill_(length)
        for layer in self._layers:
            if layer.is_initialized and not layer.is_sliding:
                layer.keys[:, :, length:].zero_()
                layer.values[:, :, length:].zero_()
