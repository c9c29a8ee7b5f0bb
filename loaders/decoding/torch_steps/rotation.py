"""Applies QK norms and RoPE to a layer's fused Q, K and V, and writes K and V to the KV cache."""

from typing import Any

import torch
from torch import Tensor

from qpack.loaders.gpu.catalog import ROTATE_AND_CACHE
from qpack.loaders.gpu.checks.self_test import self_tests
from qpack.loaders.gpu.launch import rotary
from qpack.loaders.gpu.matmul.call import Call
from qpack.loaders.gpu.runtime.device import Device


def heads_of(attention: Any, config: Any) -> rotary.Heads:
    sizes = (config.num_attention_heads, config.num_key_value_heads, attention.head_dim)
    return rotary.Heads(*sizes, attention.q_proj.head_size is not None, config.rms_norm_eps)


def rotary_angles(body: Any, positions: int) -> Tensor:
    """For each position: RoPE's cosines for half a head, and then its sines."""
    like = body.norm.weight
    tables = body.rotary_emb(like, torch.arange(positions, device=like.device)[None])
    return torch.cat([table[0].chunk(2, -1)[0] for table in tables], -1)


class Rotation:
    """One layer's QK norms, RoPE and KV cache write: one kernel on a GPU, else torch operators."""

    def __init__(self, attention: Any, config: Any, gpu: Device | None) -> None:
        norms = [getattr(attention, name, None) for name in ("q_norm", "k_norm")]
        self._norms = [None if norm is None else norm.weight for norm in norms]
        self.heads = heads_of(attention, config)
        is_usable = gpu and "rotary" not in gpu.switched_off
        self._gpu = gpu if gpu and is_usable and self_tests(gpu).trusts(ROTATE_AND_CACHE) else None

    def __call__(self, qkv: Tensor, angles: Tensor, position: Tensor, cache: Tensor) -> Tensor:
        """Return the rotated queries. Shapes are as in `Rotary`, in gpu/kernels/rotary.cu."""
        if self._gpu is None:
            return self._in_torch(qkv, angles, position, cache)
        queries = qkv.new_empty((self.heads.queries, len(qkv), self.heads.size))
        arrays = self._gpu.arrays(torch=True)
        with Call(self._gpu, arrays, lambda: None) as call:
            tables: list[Any] = [call.in_place(t) for t in (qkv, angles, position, queries, cache)]
            first, second = (0 if norm is None else arrays.address(norm) for norm in self._norms)
            rotary.rotate_and_cache(call.stream, self.heads, (first, second), *tables)
        return queries

    def _in_torch(self, qkv: Tensor, angles: Tensor, position: Tensor, cache: Tensor) -> Tensor:
        heads, positions = self.heads, position + torch.arange(len(qkv), device=qkv.device)
        by_head = qkv.view(len(qkv), -1, heads.size).transpose(0, 1)
        *rotated, values = torch.split(by_head, [heads.queries, heads.keys, heads.keys])
        cosines, sines = angles[positions].chunk(2, -1)
        for index, (part, norm) in enumerate(zip(rotated, self._norms, strict=True)):
            if heads.interleaved:
                part = torch.cat([part[..., ::2], part[..., 1::2]], -1)
            if norm is not None:
                part = torch.rms_norm(part, [heads.size], norm, heads.epsilon)
            first, second = part.chunk(2, -1)
            halves = [first * cosines - second * sines, second * cosines + first * sines]
            rotated[index] = torch.cat(halves, -1)
        cache.index_copy_(1, positions, torch.cat([rotated[1], values]))
        return rotated[0]
