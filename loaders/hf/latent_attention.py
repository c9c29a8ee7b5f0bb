"""Latent attention (MLA) with weight absorption, over llama.cpp's `attn_k_b` and `attn_v_b`.

The converter splits `kv_b_proj` into these two per-head tensors. The first is transposed, so it
cannot expand the latent into keys. It projects each head's query into the latent space instead,
where all heads share one key, and the second projects the result back. The scores are the same, and
the KV cache is never expanded.
"""

import copy
from functools import cache
from typing import Any, Protocol

import torch
from torch import Tensor, nn
from torch.nn.functional import scaled_dot_product_attention
from transformers import AttentionInterface

from qpack.loaders.core.weight import FusedWeight, Weight
from qpack.loaders.torch.experts import RoutedLinear
from .placeholders import ZeroLinear

_IMPLEMENTATION = "qpack_latent"


class _LatentAttention(Protocol):
    """What `_attend` reads of transformers' module, once it is converted."""

    qk_nope_head_dim: int
    k_b_proj: RoutedLinear
    v_b_proj: RoutedLinear
    kv_b_proj: nn.Linear


def attend_in_latent_space(
    attention: Any, keys: Weight | FusedWeight, values: Weight | FusedWeight
) -> nn.Module:
    """Convert transformers' module `attention` in place, and return it."""
    heads, latent, key_size = keys.shape
    attention.kv_b_proj = ZeroLinear(latent, heads * (key_size + values.shape[1]), keys.device)
    attention.k_b_proj = RoutedLinear(keys)
    attention.v_b_proj = RoutedLinear(values)
    attention.num_key_value_groups = heads
    attention.__class__ = _unexpanded(attention.__class__)
    # The model's own configuration still says which masks to make.
    attention.config = copy.copy(attention.config)
    attention.config._attn_implementation = _IMPLEMENTATION
    return attention  # type: ignore[no-any-return]


@cache
def _unexpanded(original: type) -> type:
    def expand_kv(_: object, latent: Tensor, rope_keys: Tensor) -> tuple[Tensor, Tensor]:
        return torch.cat([latent, rope_keys], -1), latent

    return type(original.__name__, (original,), {"expand_kv": expand_kv})


def _attend(
    module: _LatentAttention,
    query: Tensor,
    key: Tensor,
    latent: Tensor,
    attention_mask: Tensor | None,
    scaling: float,
    **_: object,
) -> tuple[Tensor, None]:
    by_token = query.transpose(1, 2)
    size = module.qk_nope_head_dim
    heads = torch.arange(query.shape[1], device=query.device).expand(by_token.shape[:-1])
    heads = heads.contiguous()
    absorbed = module.k_b_proj(by_token[..., :size].contiguous(), heads)
    change = _change_of(module.kv_b_proj, query)
    if change is not None:
        absorbed = absorbed + torch.einsum(
            "bthd,lhd->bthl", by_token[..., :size], change[0][..., :size]
        )
    query = torch.cat([absorbed, by_token[..., size:]], -1).transpose(1, 2)
    attended = _attend_to_one_head(query, key, latent, attention_mask, scaling)
    values = module.v_b_proj(attended, heads)
    if change is not None:
        matrix, bias = (part[..., size:] for part in change)
        values = values + torch.einsum("bthl,lhd->bthd", attended, matrix) + bias
    return values, None


def _attend_to_one_head(
    queries: Tensor, keys: Tensor, values: Tensor, mask: Tensor | None, scale: float
) -> Tensor:
    """From [batch, head, token, size] to [batch, token, head, size]. Unmasked, it is causal."""
    _, heads, tokens, _ = queries.shape
    if tokens == 1:
        # The heads are passed as tokens, so the KV cache is read once.
        return scaled_dot_product_attention(
            queries.transpose(1, 2), keys, values, mask, scale=scale
        )
    # With enable_gqa, older GPUs would fall back to a kernel that materializes all the scores.
    keys, values = (states.expand(-1, heads, -1, -1) for states in (keys, values))
    found = scaled_dot_product_attention(
        queries, keys, values, mask, is_causal=mask is None, scale=scale
    )
    return found.transpose(1, 2).contiguous()


def _change_of(projection: nn.Linear, query: Tensor) -> tuple[Tensor, Tensor] | None:
    """The matrix and bias that an adapter adds to `kv_b_proj`, by head, or None without one.

    The keys' bias can be ignored, since it shifts all of a query's scores equally.
    """
    if isinstance(projection, ZeroLinear):
        return None
    # The last of these inputs is zero, so it gives the bias.
    latent = projection.in_features
    unit_vectors = torch.eye(latent + 1, latent, dtype=query.dtype, device=query.device)
    results = torch.unflatten(projection(unit_vectors), -1, (query.shape[1], -1))
    return results[:-1] - results[-1], results[-1]


AttentionInterface.register(_IMPLEMENTATION, _attend)
