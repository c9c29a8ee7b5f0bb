"""A step of any transformers model: its own forward pass, over a static cache."""

import inspect
from typing import Any

import torch
from torch import Tensor
from transformers import StaticCache

from qpack.format_spec.base.sizes import round_up

# Bounds the attention mask and the activations of a long prompt.
_PROMPT_TOKENS_AT_ONCE = 1024
# Attention kernels copy a mask whose rows are not aligned.
MASK_ALIGNMENT = 16


class ModelStep:
    """`position` counts the tokens so far. Both calls give the last token's hidden state."""

    def __init__(self, model: Any, capacity: int) -> None:
        self._body, self._dtype = model.base_model, model.dtype
        slots = round_up(capacity, MASK_ALIGNMENT)
        self._cache = StaticCache(config=model.config, max_cache_len=slots)
        # transformers is renaming this argument, and warns about the old name.
        is_renamed = "cache" in inspect.signature(self._body.forward).parameters
        self._cache_argument = {"cache" if is_renamed else "past_key_values": self._cache}
        self._slots = torch.arange(slots, device=model.device)
        self.position = torch.zeros(1, dtype=torch.int64, device=model.device)

    def reserve(self, length: int) -> bool:
        """Make room for `length` tokens. Says whether that moved the cache."""
        return False

    def prefill(self, ids: Tensor) -> Tensor:
        self._cache.reset()  # type: ignore[no-untyped-call]
        self.position.zero_()
        return [self.decode(some) for some in torch.split(ids, _PROMPT_TOKENS_AT_ONCE)][-1]

    def decode(self, ids: Tensor) -> Tensor:
        """Given a whole mask, transformers makes none itself."""
        positions = (self.position + self._slots[: len(ids)])[None]
        future = self._slots > positions[:, None, :, None]
        mask = torch.zeros_like(future, dtype=self._dtype).masked_fill_(future, -torch.inf)
        outputs = self._body(
            input_ids=ids[None],
            position_ids=positions,
            attention_mask=mask,
            use_cache=True,
            **self._cache_argument,
        )
        self.position += len(ids)
        hidden: Tensor = outputs.last_hidden_state[0, -1:].clone()
        return hidden
