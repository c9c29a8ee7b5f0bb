"""The kernels of layers that keep a state for each request, one token at a time in torch."""

import torch
from torch.nn.functional import normalize, silu, softplus
from vllm.forward_context import get_forward_context
from vllm.model_executor.layers.mamba.ops.cpu import causal_conv1d, gdn_attention


def convolve_one(x, states, weight, bias, activation, slots, *_):
    """`states` is [slot, channel, token], and `x` has one token for each of `slots`."""
    assert bias is None
    window = torch.cat([states[slots], x[..., None].to(states.dtype)], -1)
    states[slots] = window[..., 1:]
    y = (window * weight).sum(-1).to(x.dtype)
    return silu(y) if activation else y


def gated_delta_net(
    qkv: torch.Tensor,
    b: torch.Tensor,
    a: torch.Tensor,
    core_attn_out: torch.Tensor,
    layer_name: gdn_attention.LayerNameType,
) -> None:
    context = get_forward_context()
    if context.attn_metadata is None:
        return
    layer = context.no_compile_layers[gdn_attention._resolve_layer_name(layer_name)]
    batch = context.attn_metadata[layer.prefix]
    windows, memories = gdn_attention._conv_buffer_view(layer), layer.kv_cache[1]
    decays, rates = (-layer.A_log.exp() * softplus(a.float() + layer.dt_bias)).exp(), b.sigmoid()
    starts, taps = batch.non_spec_query_start_loc.tolist(), layer.conv1d.weight[:, 0]
    for request, slot in enumerate(batch.non_spec_state_indices_tensor.tolist()):
        if batch.has_initial_state is not None and not batch.has_initial_state[request]:
            windows[slot], memories[slot] = 0, 0
        memory = memories[slot]
        for token in range(starts[request], starts[request + 1]):
            mixed = convolve_one(qkv[token, None], windows, taps, None, "silu", [slot])
            q, k, v = (one[0, 0].float() for one in layer.rearrange_mixed_qkv(mixed))
            q, k = (normalize(x, dim=-1).repeat_interleave(len(v) // len(x), 0) for x in (q, k))
            memory *= decays[token, :, None, None]
            surprise = v - torch.einsum("hvk,hk->hv", memory, k)
            memory += torch.einsum("h,hv,hk->hvk", rates[token].float(), surprise, k)
            core_attn_out[token] = torch.einsum("hvk,hk->hv", memory, q) * k.shape[-1] ** -0.5


def install():
    causal_conv1d.causal_conv1d_update_cpu_vec = convolve_one
    gdn_attention.cpu_gdn_attention_core = gated_delta_net
