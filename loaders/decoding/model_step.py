"""A step of any transformers model: its own forward pass, over a cache that grows."""

import inspect
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves
from transformers import StaticCache, StaticLayer

from qpack.format_spec.base.sizes import round_up
from ..hf.rotary import fixed_context
from .fused_step import MASK_ALIGNMENT, cache_length
from .rings import Ring, RingLayer

# Bounds the attention mask and the activations of a long prompt.
_PROMPT_TOKENS_AT_ONCE = 1024


class ModelStep:
    """`position` counts the tokens so far, and `slots` those that there is room for.

    `prefill` and `decode` go on from there, and give the last token's hidden state.
    """

    def __init__(self, model: Any, capacity: int) -> None:
        self._body, self._dtype = model.base_model, model.dtype
        self._in_context = partial(fixed_context, model, capacity)
        self._most, self.slots = round_up(capacity, MASK_ALIGNMENT), 0
        self.position = torch.zeros(1, dtype=torch.int64, device=model.device)
        self._cache = StaticCache(config=model.config, max_cache_len=self._most)
        self._rings: dict[str, Ring] = {}
        # Layers whose past gives way to what follows: sliding windows and recurrent states.
        self._forgetful: list[Any] = []
        layers: list[Any] = self._cache.layers
        for index, layer in enumerate(layers):
            if isinstance(layer, StaticLayer):
                window = model.config.sliding_window if layer.is_sliding else None
                layers[index] = RingLayer(self._ring_for(window), self.position)
            if getattr(layer, "is_sliding", False) or hasattr(layer, "conv_states"):
                self._forgetful.append(layers[index])
        # transformers is renaming this argument, and warns about the old name.
        is_renamed = "cache" in inspect.signature(self._body.forward).parameters
        self._cache_argument = {"cache" if is_renamed else "past_key_values": self._cache}
        self._checkpoint: tuple[int, list[Tensor]] = (0, [])
        self._is_midway = False

    @property
    def forgets(self) -> bool:
        """Whether `rewind` needs a checkpoint."""
        return bool(self._forgetful)

    def reserve(self, length: int) -> bool:
        """Make room for `length` tokens. Says whether that moved the cache."""
        if length <= self.slots:
            return False
        self.slots, slots = 0, min(cache_length(length), self._most)
        for ring in self._rings.values():
            ring.reserve(slots)
        for layer in self._cache.layers:
            if isinstance(layer, RingLayer):
                layer.grow()
        self.slots = slots
        return True

    def checkpoint(self) -> None:
        """Lets `rewind` come back to this position."""
        self._checkpoint = (0, [])
        self._checkpoint = (int(self.position), [state.clone() for state in self._states()])

    def rewind(self, length: int) -> int:
        """Keep as many of the first `length` tokens as can be, and say how many."""
        reached, (saved_length, saved) = int(self.position), self._checkpoint
        length = min(length, reached)
        if self.forgets and (length < reached or self._is_midway):
            length, self._is_midway = saved_length if saved_length <= length else 0, True
            for state, old in zip(self._states(), saved, strict=True) if length else ():
                state[tuple(map(slice, old.shape))] = old
        if not length:
            self._checkpoint, self._is_midway = (0, []), True
            self._cache.reset()  # type: ignore[no-untyped-call]
        self.position.fill_(length)
        self._is_midway = False
        return length

    def prefill(self, ids: Tensor) -> Tensor:
        return [self.decode(some) for some in torch.split(ids, _PROMPT_TOKENS_AT_ONCE)][-1]

    def decode(self, ids: Tensor) -> Tensor:
        """Given whole masks, transformers makes none itself."""
        positions = self.position + torch.arange(len(ids), device=ids.device)
        masks = {kind: ring.place(positions, self._dtype) for kind, ring in self._rings.items()}
        self._is_midway = True
        with self._in_context():
            outputs = self._body(
                input_ids=ids[None],
                position_ids=positions[None],
                attention_mask=masks if len(masks) > 1 else next(iter(masks.values()), None),
                use_cache=True,
                **self._cache_argument,
            )
        self.position += len(ids)
        self._is_midway = False
        hidden: Tensor = outputs.last_hidden_state[0, -1:].clone()
        return hidden

    def _ring_for(self, window: int | None) -> Ring:
        """A piece of a prompt must not overwrite what its own first token attends to."""
        size = round_up(window + _PROMPT_TOKENS_AT_ONCE, MASK_ALIGNMENT) if window else self._most
        ring = Ring(size, window, self.position.device)
        return self._rings.setdefault("sliding_attention" if window else "full_attention", ring)

    def _states(self) -> list[Tensor]:
        leaves = tree_leaves([vars(layer) for layer in self._forgetful])
        return [one for one in leaves if isinstance(one, Tensor) and one is not self.position]
