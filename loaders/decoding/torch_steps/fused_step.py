"""The forward pass of a Llama-like model, in seven fused launches per dense layer on a GPU."""

from collections import deque
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention.bias import causal_lower_right

from qpack.loaders.gpu.runtime.device import Device
from qpack.loaders.hf.attention import attend
from qpack.loaders.models.run_sizes import FUSED_PREFILL_TOKENS
from qpack.loaders.torch.modules import project
from .fused_moe import moe_layer
from .kv_cache import KvCache
from .rotation import Rotation, rotary_angles
from .step import Step


class FusedStep(Step):
    """Uses the model's modules but not their forward passes, so that kernels can fuse them."""

    def __init__(self, model: Any, capacity: int, gate: str | None, gpu: Device | None) -> None:
        self._body, self._gate, self._dtype = model.model, gate, model.dtype
        self._cache, self._gpu = KvCache(capacity, model.device, gpu), gpu
        self._rotations = [Rotation(one.self_attn, model.config, gpu) for one in self._body.layers]
        self._layers = [self._cache.add_layer() for _ in self._rotations]
        heads, like = self._rotations[0].heads, self._body.norm.weight
        for layer in self._layers:
            layer.allocate_both(heads.keys, heads.size, like)
        self.position, self._angles = self._cache.position, like.new_zeros(0)

    @property
    def slots(self) -> int:
        return self._cache.slots

    def reserve(self, length: int) -> bool:
        has_moved = self._cache.reserve(length) or len(self._angles) != self.slots
        if has_moved:
            self._angles = rotary_angles(self._body, self.slots)
        return has_moved

    def rewind(self, length: int) -> int:
        self._cache.truncate(length := min(length, int(self.position)))
        return length

    def run(self, ids: Tensor, every_position: bool = False) -> Tensor:
        pieces = (self._forward(some) for some in torch.split(ids, FUSED_PREFILL_TOKENS))
        x = torch.cat(list(pieces)) if every_position else deque(pieces, maxlen=1)[0][-1:]
        hidden: Tensor = self._body.norm(x)
        return hidden

    def _forward(self, ids: Tensor) -> Tensor:
        x: Tensor
        x, (live, mask) = self._body.embed_tokens(ids), self._visible(len(ids))
        for layer, rotate, cache in zip(
            self._body.layers, self._rotations, self._layers, strict=True
        ):
            assert cache.both is not None
            qkv = project(layer.self_attn.qkv_proj, x, norm=layer.input_layernorm)
            queries = rotate(qkv, self._angles, self.position, cache.both)
            attended = attend(
                queries[None], cache.keys[:, :, :live], cache.values[:, :, :live], mask
            )
            x = project(layer.self_attn.o_proj, attended[0].flatten(1), residual=x)
            x = self._mlp(layer, x)
        self.position += len(ids)
        return x

    def _visible(self, tokens: int) -> tuple[int, Tensor | None]:
        """How many KV cache slots attention reads, and its mask."""
        if tokens == 1:
            return self.slots, self._cache.masks(self.position, self._dtype)["full_attention"]
        length = int(self.position) + tokens
        return length, causal_lower_right(tokens, length) if length > tokens else None

    def _mlp(self, layer: Any, x: Tensor) -> Tensor:
        if hasattr(layer.mlp, "experts"):
            return moe_layer(layer.mlp, layer.post_attention_layernorm, x, self._gpu)
        hidden = project(layer.mlp.gate_up_proj, x, layer.post_attention_layernorm, self._gate)
        return project(layer.mlp.down_proj, hidden, residual=x)
