"""The general Step: the model's own forward pass, with qpack's KV cache and attention."""

import inspect
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves
from transformers import StaticCache, StaticLayer

from qpack.loaders.gpu.runtime.device import Device
from qpack.loaders.hf.attention import own_attention
from qpack.loaders.hf.rotary import fixed_context
from qpack.loaders.models.run_sizes import PREFILL_TOKENS
from .kv_cache import KvCache
from .step import Step


class ModelStep(Step):
    def __init__(self, model: Any, capacity: int, gpu: Device | None) -> None:
        self._model, self._dtype, self._capacity = model, model.dtype, capacity
        self._cache = KvCache(capacity, model.device, gpu)
        self.position = self._cache.position
        # transformers' cache keeps the recurrent states. qpack's layers replace its attention ones.
        self._whole = StaticCache(config=model.config, max_cache_len=capacity)
        # Layers that overwrite their history: sliding windows and recurrent states.
        self._overwriting: list[Any] = []
        layers: list[Any] = self._whole.layers
        for index, layer in enumerate(layers):
            if isinstance(layer, StaticLayer):
                window = model.config.sliding_window if layer.is_sliding else None
                layers[index] = self._cache.add_layer(window, PREFILL_TOKENS)
            if getattr(layer, "is_sliding", False) or hasattr(layer, "conv_states"):
                self._overwriting.append(layers[index])
        self.needs_checkpoint = bool(self._overwriting)
        # transformers is renaming this argument, and warns about the old name.
        is_renamed = "cache" in inspect.signature(model.base_model.forward).parameters
        self._cache_argument = {"cache" if is_renamed else "past_key_values": self._whole}
        self._checkpoint: tuple[int, list[Tensor]] = (0, [])
        # True while the states are partly updated. It stays set if a step is interrupted.
        self._is_midway = False

    @property
    def slots(self) -> int:
        return self._cache.slots

    def reserve(self, length: int) -> bool:
        return self._cache.reserve(length)

    def checkpoint(self) -> None:
        self._checkpoint = (0, [])
        self._checkpoint = (int(self.position), [state.clone() for state in self._states()])

    def rewind(self, length: int) -> int:
        reached, (saved_length, saved) = int(self.position), self._checkpoint
        length = min(length, reached)
        if self.needs_checkpoint and (length < reached or self._is_midway):
            length, self._is_midway = saved_length if saved_length <= length else 0, True
            for state, old in zip(self._states(), saved, strict=True) if length else ():
                common = tuple(map(slice, map(min, state.shape, old.shape)))
                state[common] = old[common]
        if not length:
            self._checkpoint, self._is_midway = (0, []), True
            self._whole.reset()  # type: ignore[no-untyped-call]
        self._cache.truncate(length)
        self._is_midway = False
        return length

    def run(self, ids: Tensor, every_position: bool = False) -> Tensor:
        pieces = map(self._forward, torch.split(ids, PREFILL_TOKENS))
        return torch.cat(list(pieces)) if every_position else [h[-1:].clone() for h in pieces][-1]

    def _forward(self, ids: Tensor) -> Tensor:
        """Run one chunk. The masks are passed ready-made, so that transformers builds none."""
        positions = self.position + torch.arange(len(ids), device=ids.device)
        masks = self._cache.masks(positions, self._dtype)
        self._is_midway = True
        with fixed_context(self._model, self._capacity), own_attention(self._model.config):
            outputs = self._model.base_model(
                input_ids=ids[None],
                position_ids=positions[None],
                attention_mask=masks if len(masks) > 1 else next(iter(masks.values()), None),
                use_cache=True,
                **self._cache_argument,
            )
        self.position += len(ids)
        self._is_midway = False
        hidden: Tensor = outputs.last_hidden_state[0]
        return hidden

    def _states(self) -> list[Tensor]:
        leaves = tree_leaves([vars(layer) for layer in self._overwriting])
        return [one for one in leaves if isinstance(one, Tensor) and one is not self.position]
