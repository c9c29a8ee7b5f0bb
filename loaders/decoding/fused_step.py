"""A step of a model with plain layers, in six launches a dense layer, over a cache that grows."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention.bias import causal_lower_right
from torch.nn.functional import pad, scaled_dot_product_attention

from qpack.format_spec.base.sizes import round_up
from ..gpu.runtime.device import Device
from ..torch.modules import project
from .rotation import Rotation, rotary_angles

# Attention kernels copy a mask whose rows are not aligned.
MASK_ALIGNMENT = 16
# Attention reads the whole cache, so that grows by this many positions, or by a quarter at most.
_LEAST_GROWTH = 256
# Bounds the MLP's activations in a long prompt.
_MLP_TOKENS_AT_ONCE = 2048


def cache_length(tokens: int) -> int:
    return round_up(tokens, max(_LEAST_GROWTH, 1 << tokens.bit_length() >> 3))


class FusedStep:
    """It has ModelStep's calls, and uses the model's modules but not their forward passes."""

    def __init__(self, model: Any, capacity: int, gate: str | None, gpu: Device | None) -> None:
        self._body, self._gate = model.model, gate
        self._most, self.slots = round_up(capacity, MASK_ALIGNMENT), 0
        self._grows = not (gpu and "short_attention" in gpu.switched_off)
        self._rotations = [Rotation(one.self_attn, model.config, gpu) for one in self._body.layers]
        heads, like = self._rotations[0].heads, self._body.norm.weight
        self._caches = [like.new_zeros((2 * heads.keys, 0, heads.size)) for _ in self._rotations]
        self._mask = self._angles = like.new_zeros(0)
        self.position = torch.zeros(1, dtype=torch.int64, device=model.device)

    def reserve(self, length: int) -> bool:
        slots = min(cache_length(length), self._most) if self._grows else self._most
        if slots == self.slots:
            return False
        self.slots = 0
        # One layer at a time, so that the old cache and the new never both stand whole.
        for index, cache in enumerate(self._caches):
            self._caches[index] = pad(cache, (0, 0, 0, slots - cache.shape[1])).contiguous()
        self._mask = pad(self._mask, (0, slots - len(self._mask)), value=-torch.inf)
        self._angles, self.slots = rotary_angles(self._body, slots), slots
        return True

    def rewind(self, length: int) -> int:
        length = min(length, int(self.position))
        self.position.fill_(length)
        # A mask does not hide a NaN.
        for cache in self._caches:
            cache[:, length:].zero_()
        return length

    def prefill(self, ids: Tensor) -> Tensor:
        length = int(self.position) + len(ids)
        self._mask.fill_(-torch.inf)[:length] = 0
        return self._run(ids, partial(self._attend_causally, length))

    def decode(self, ids: Tensor) -> Tensor:
        self._mask.index_fill_(0, self.position, 0)
        return self._run(ids, self._attend_to_cache)

    def _run(self, ids: Tensor, attend: Callable[[Tensor, Tensor], Tensor]) -> Tensor:
        x = self._body.embed_tokens(ids)
        for layer, rotate, cache in zip(
            self._body.layers, self._rotations, self._caches, strict=True
        ):
            qkv = project(layer.self_attn.qkv_proj, x, norm=layer.input_layernorm)
            attended = attend(rotate(qkv, self._angles, self.position, cache), cache)
            x = project(layer.self_attn.o_proj, attended, residual=x)
            parts = [self._mlp(layer, some) for some in torch.split(x, _MLP_TOKENS_AT_ONCE)]
            x = torch.cat(parts) if parts[1:] else parts[0]
        self.position += len(ids)
        hidden: Tensor = self._body.norm(x[-1:])
        return hidden

    def _mlp(self, layer: Any, x: Tensor) -> Tensor:
        if hasattr(layer.mlp, "experts"):
            routed: Tensor = layer.mlp(layer.post_attention_layernorm(x)[None])
            return x + routed[0]
        hidden = project(layer.mlp.gate_up_proj, x, layer.post_attention_layernorm, self._gate)
        return project(layer.mlp.down_proj, hidden, residual=x)

    def _attend_causally(self, length: int, queries: Tensor, cache: Tensor) -> Tensor:
        heads, tokens, _ = queries.shape
        # Not enable_gqa, with which older GPUs get a kernel that builds all the scores.
        shared = cache[:, :length].repeat_interleave(2 * heads // len(cache), 0)
        keys, values = shared[None].chunk(2, 1)
        mask = causal_lower_right(tokens, length) if length > tokens else None
        found = scaled_dot_product_attention(
            queries[None], keys, values, mask, is_causal=mask is None
        )
        return found[0].transpose(0, 1).flatten(1)

    def _attend_to_cache(self, queries: Tensor, cache: Tensor) -> Tensor:
        """The heads that share a key go in as one head's tokens, so the cache is read once."""
        keys, values = cache[:, None].chunk(2)
        grouped = queries.view(len(keys), 1, -1, queries.shape[-1])
        mask = self._mask.view(1, 1, 1, -1)
        return scaled_dot_product_attention(grouped, keys, values, mask).reshape(1, -1)
