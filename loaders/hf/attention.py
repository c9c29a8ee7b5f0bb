"""The attention function used in decoding, registered with transformers as "qpack"."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.masking_utils import eager_mask

from qpack.loaders.models.run_sizes import SCORES_AT_ONCE
from qpack.loaders.torch.decode_attention import attend_to_live

_NAME = "qpack"


def attend(
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    mask: Tensor | None,
    scale: float | None = None,
    cap: float | None = None,
    sinks: Tensor | None = None,
) -> Tensor:
    """Grouped-query attention, from [batch, head, token, size] to [batch, token, head, size].

    With no `mask`, the tokens start at position 0 and attend causally. `cap` soft-caps the scores,
    and `sinks` has an attention sink's score for each head; both need an additive mask. On a GPU,
    a decode step marks its mask with `qpack_live`, so that qpack's kernel runs and not torch's.
    """
    (batch, heads, tokens, size), kv_heads = queries.shape, keys.shape[1]
    scale = size**-0.5 if scale is None else scale
    if live := getattr(mask, "qpack_live", None):
        own = attend_to_live(queries[0, :, 0], keys[0], values[0], live, scale, cap, sinks)
        if own is not None:
            return own[None, None]
    if cap or sinks is not None:
        assert mask is not None
        step = max(1, SCORES_AT_ONCE // (batch * heads * keys.shape[2]))
        pieces = zip(torch.split(queries, step, 2), torch.split(mask, step, 2), strict=True)
        how = (scale, cap, sinks)
        found = torch.cat([_unfused(some, keys, values, own, *how) for some, own in pieces], 2)
    elif tokens == 1:
        # Query heads that share a KV head are passed as its tokens, so the KV cache is read once.
        grouped = queries.reshape(batch, kv_heads, -1, size)
        found = scaled_dot_product_attention(grouped, keys, values, mask, scale=scale)
        found = found.reshape(batch, heads, 1, -1)
    else:
        # With enable_gqa, older GPUs would fall back to a kernel that materializes all the scores.
        # Instead each KV head is one item of a batch, and is broadcast to its query heads.
        grouped = queries.reshape(batch * kv_heads, -1, tokens, size)
        keys, values = (
            one.flatten(0, 1)[:, None].expand(-1, heads // kv_heads, -1, -1)
            for one in (keys, values)
        )
        options: dict[str, Any] = {"is_causal": mask is None, "scale": scale}
        found = scaled_dot_product_attention(grouped, keys, values, mask, **options)
        found = found.reshape(batch, heads, tokens, -1)
    return found.transpose(1, 2).contiguous()


def _unfused(
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    mask: Tensor,
    scale: float,
    cap: float | None,
    sinks: Tensor | None,
) -> Tensor:
    by_kv_head = (len(queries), keys.shape[1], -1)
    products = queries.reshape(*by_kv_head, queries.shape[-1]) @ keys.mT
    scores = products.reshape(*queries.shape[:-1], -1).float() * scale
    scores = ((scores / cap).tanh() * cap if cap else scores) + mask
    if sinks is None:
        weights = scores.softmax(-1)
    else:
        extra = sinks.float().view(1, -1, 1, 1).expand(*scores.shape[:-1], 1)
        weights = torch.cat([scores, extra], -1).softmax(-1)[..., :-1]
    found = weights.to(values.dtype).reshape(*by_kv_head, keys.shape[2]) @ values
    return found.reshape(*queries.shape[:-1], -1)


def attend_for_transformers(
    module: Any, queries: Tensor, keys: Tensor, values: Tensor, attention_mask: Any, **options: Any
) -> tuple[Tensor, None]:
    how = (options.get(name) for name in ("scaling", "softcap", "s_aux"))
    return attend(queries, keys, values, attention_mask, *how), None


@contextmanager
def own_attention(config: Any) -> Iterator[None]:
    """Within this context, the layers of the model with this configuration call `attend`."""
    earlier, config._attn_implementation = config._attn_implementation, _NAME
    try:
        yield
    finally:
        config._attn_implementation = earlier


AttentionInterface.register(_NAME, attend_for_transformers)
AttentionMaskInterface.register(_NAME, eager_mask)
