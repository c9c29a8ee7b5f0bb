"""vLLM's C++ operators for CPUs, as far as the tests reach them.

`slots` maps each request of a batch to its row in the runner's tables, and the batch's tokens
`starts[i]:starts[i + 1]` are request i's.
"""

import numpy as np
import torch
from vllm.v1.sample.ops.topk_topp_sampler import apply_top_k_top_p_pytorch

BY_NAME = {}


def replaces(name):
    return lambda function: BY_NAME.setdefault(name, function)


def _by_token(slots, starts):
    """Each token's row in the tables, and its number among its request's tokens."""
    starts = starts[: len(slots) + 1].long()
    request = torch.repeat_interleave(starts.diff())
    return slots.long()[request], torch.arange(len(request)) - starts[request]


@replaces("gather_block_table_cpu")
def gather_block_tables(tables, gathered, slots, _counts, _padded):
    gathered[: len(slots)] = tables[slots.long()]


@replaces("compute_slot_mapping_cpu")
def place_in_cache(tables, places, slots, starts, positions, block_size, is_enabled, nowhere):
    places.fill_(nowhere)
    if is_enabled:
        rows, _ = _by_token(slots, starts)
        own = positions[: len(rows)]
        found = tables[rows, own // block_size] * block_size + own % block_size
        places[: len(rows)] = found.where(rows >= 0, nowhere)


@replaces("prepare_prefill_inputs_cpu")
def copy_prompts(inputs, _for_drafts, slots, starts, history, prompt_lengths, computed):
    rows, offsets = _by_token(slots, starts)
    in_prompt = (computed[rows] < prompt_lengths[rows]).nonzero().flatten()
    rows, offsets = rows[in_prompt], offsets[in_prompt]
    inputs[in_prompt] = history[rows, computed[rows] + offsets].to(inputs.dtype)


@replaces("get_prompt_logprobs_token_ids_cpu")
def following_tokens(_count, starts, slots, computed, history):
    rows, offsets = _by_token(slots, starts)
    return history[rows, computed[rows] + offsets + 1].long()


@replaces("prepare_pos_seq_lens_cpu")
def number_tokens(slots, starts, computed, positions, lengths):
    rows, offsets = _by_token(slots, starts)
    positions[: len(rows)] = computed[rows] + offsets
    lengths.zero_()[: len(slots)] = computed[slots.long()] + starts[: len(slots) + 1].diff()


@replaces("combine_sampled_and_draft_tokens_cpu")
def feed_back(inputs, slots, sampled, starts, lengths, prompt_lengths, _drafts, _ends, count, _new):
    assert count == len(slots), "this platform takes no drafted tokens"
    rows, last = slots.long(), starts[1 : count + 1].long() - 1
    is_decoding = lengths[:count] > prompt_lengths[rows]
    inputs[last[is_decoding]] = sampled.flatten()[rows[is_decoding]].to(inputs.dtype)
    return last


@replaces("post_update_cpu")
def record_step(slots, computed, latest, tallies, sampled, kept, rejected, starts, history, totals):
    for request in (slots >= 0).nonzero().flatten().tolist():
        row, tokens = int(slots[request]), sampled[request, : kept[request]]
        history[row, totals[row] : totals[row] + len(tokens)] = tokens
        totals[row] += len(tokens)
        computed[row] -= rejected[request]
        if starts is not None:
            computed[row] += starts[request + 1] - starts[request]
        if len(tokens):
            latest[row] = tokens[-1]
        if tallies is not None:
            tallies[row, tokens.long()] += 1


@replaces("gumbel_sample_cpu")
def sample(logits, slots, temperatures, seeds, positions, divides, *_):
    """The noise depends on a request's seed and position alone, and not on its batch."""
    scores = logits.double().clone()
    for row, position, own in zip(slots.tolist(), positions.tolist(), scores, strict=True):
        if temperatures[row] > 0:
            noise = np.random.default_rng([int(seeds[row]) % 2**64, position]).gumbel(size=len(own))
            own.div_(temperatures[row] if divides else 1).add_(torch.from_numpy(noise))
    return scores.argmax(-1)


@replaces("cpu_topk_topp_sampling")
def keep_likeliest(logits, k, p):
    logits.copy_(apply_top_k_top_p_pytorch(logits, k, p))


BY_NAME["cpu_topk_sampling"] = lambda logits, k: keep_likeliest(logits, k, None)
BY_NAME["cpu_topp_sampling"] = lambda logits, p: keep_likeliest(logits, None, p)
BY_NAME["cpu_attn_get_scheduler_metadata"] = lambda **_: None


@replaces("cpu_attn_reshape_and_cache")
def store(keys, values, key_cache, value_cache, places, *_, **__):
    """A cache is [block, head, token, feature]."""
    is_real, block_size = places >= 0, key_cache.shape[2]
    for new, cache in ((keys, key_cache), (values, value_cache)):
        where = (places[is_real] // block_size, places[is_real] % block_size)
        cache.transpose(1, 2)[where] = new[: len(places)][is_real]


@replaces("cpu_attention_with_kv_cache")
def attend(*, query, key_cache, value_cache, output, query_start_loc, seq_lens, **given):
    assert given["causal"] and given["alibi_slopes"] is None
    block_size, group = key_cache.shape[2], query.shape[1] // key_cache.shape[1]
    for request, length in enumerate(seq_lens.tolist()):
        own, past = slice(*query_start_loc[request : request + 2].tolist()), torch.arange(length)
        where = (given["block_table"][request, past // block_size].long(), past % block_size)
        keys, values = (
            cache.transpose(1, 2)[where].float().repeat_interleave(group, 1)
            for cache in (key_cache, value_cache)
        )
        scores = torch.einsum("qhf,khf->hqk", query[own].float(), keys) * given["scale"]
        if cap := given["softcap"]:
            scores = cap * (scores / cap).tanh()
        age = past[length - scores.shape[1] :, None] - past
        reach = given["sliding_window"] if given["sliding_window"] > 0 else length
        scores.masked_fill_((age < 0) | (age >= reach), -torch.inf)
        total = scores.logsumexp(-1, keepdim=True)
        if given["s_aux"] is not None:
            total = total.logaddexp(given["s_aux"].float()[:, None, None])
        output[own] = torch.einsum("hqk,khf->qhf", (scores - total).exp(), values)


@replaces("mla_decode_kvcache_cpu")
def attend_to_latents(output, query, cache, scale, tables, lengths):
    """A cache is [block, token, feature], and a token's first features are also its value."""
    for request, length in enumerate(lengths.tolist()):
        past = cache[tables[request].long()].flatten(0, -2)[:length].float()
        weights = (query[request].float() @ past.T * scale).softmax(-1)
        output[request] = weights @ past[:, : output.shape[-1]]


@replaces("apply_logit_bias_cpu")
def add_biases(logits, slots, positions, allowed, _allowed_ids, counts, ids, biases, shortest, *_):
    for own, row, position in zip(logits, slots.tolist(), positions, strict=True):
        assert not allowed[row] and position + 1 >= shortest[row], (
            "this platform takes only logit_bias"
        )
        own[ids[row, : counts[row]].long()] += biases[row, : counts[row]]
