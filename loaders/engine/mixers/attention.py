"""The mixers that have a KV cache: attention, and latent attention (MLA)."""

from dataclasses import dataclass, replace

import numpy as np

from qpack.loaders.engine.caches import CacheLayout
from qpack.loaders.engine.recorder import Recorder, Tokens
from qpack.loaders.engine.rope import Rope
from qpack.loaders.engine.tensors import Tensors
from qpack.loaders.models.model_config import AttentionConfig, LatentAttentionConfig
from qpack.loaders.operators.attention import Attend, RopeStore, Rotation
from qpack.loaders.operators.base import Floats, Ids
from qpack.loaders.operators.batch import KvLayer
from qpack.loaders.operators.elementwise import Norm, Normalize, Pointwise
from qpack.loaders.operators.matmul import Linear, RoutedMatmul
from .indexer import Indexer
from .mixer import Mixer


@dataclass(frozen=True)
class _Temperature:
    """Llama 4's factor for the queries of each position."""

    scale: float
    original_context: int

    def __call__(self, positions: Ids, out: Floats) -> None:
        out[:, 0] = 1 + self.scale * np.log1p(positions // self.original_context)


def _rotation(rope: Rope, tokens: Tokens, first: int = 0) -> Rotation:
    angles = tokens.table(rope.write_angles, rope.config.dimensions)
    return Rotation(angles, rope.config.is_interleaved, first)


class Attention(Mixer):
    def __init__(
        self,
        config: AttentionConfig,
        tensors: Tensors,
        rope: Rope | None,
        layout: CacheLayout,
        index: int,
    ) -> None:
        self._config = config
        self._rope = rope
        self._qkv = tensors.linear(*tensors.present("attn_qkv", "attn_q", "attn_k", "attn_v"))
        # LFM3 has one gate for each head's result.
        self._head_gate = tensors.linear("attn_gate") if tensors.present("attn_gate") else None
        self._indexer = None
        if config.indexer is not None and rope is not None:
            self._indexer = Indexer(config.indexer, tensors, rope, layout)
        if tensors.present("attn_qkv") and tensors.has("attn_q.bias"):
            biases = [tensors.values(f"attn_{part}.bias") for part in "qkv"]
            self._qkv = replace(self._qkv, bias=np.concatenate(biases)[None])
        self._query_norm = tensors.optional_norm("attn_q_norm")
        self._key_norm = tensors.optional_norm("attn_k_norm")
        self._value_norm = None
        if config.normalizes_values:
            self._value_norm = Norm(np.ones(config.head_size, np.float32), tensors.norm_epsilon)
        self._sinks = tensors.optional_values("attn_sinks.weight")
        self.output = tensors.linear("attn_output")
        if config.shares_cache_of is None:
            size = config.head_size
            cache = KvLayer(config.kv_heads, size, size, layout.dtype, window=config.window)
            self._cache = layout.add_attention(index, cache)
        else:
            self._cache = layout.layers[config.shares_cache_of]
            self.writes_cache = False

    def mix(self, step: Recorder, tokens: Tokens, hidden: Floats, norm: Norm | None) -> Floats:
        config = self._config
        count = len(hidden)
        heads = step.project(self._qkv, hidden, norm).reshape(count, -1, config.head_size)
        first_key = 2 * config.heads if config.is_gated else config.heads
        queries = heads[:, :first_key:2] if config.is_gated else heads[:, :first_key]
        keys = None
        values = None
        if self.writes_cache:
            keys = heads[:, first_key : first_key + config.kv_heads]
            # In a layer without V, these are the keys, before their norm and RoPE.
            values = heads[:, -config.kv_heads :]
        rotation = None if self._rope is None else _rotation(self._rope, tokens)
        norms = (self._query_norm, self._key_norm, self._value_norm)
        step.add(RopeStore(tokens.batch, self._cache, queries, keys, values, rotation, *norms))
        if config.temperature and config.rope:
            factors = tokens.table(
                _Temperature(config.temperature, config.rope.original_context), 1
            )
            flat = heads.reshape(count, -1)[:, : first_key * config.head_size]
            step.add(Pointwise(flat, flat, factor=factors))
        out = step.buffer(count, config.heads, config.head_size)
        attend = Attend(
            tokens.batch, self._cache, queries, out, config.scale, config.score_cap, self._sinks
        )
        if self._indexer is not None:
            mask = self._indexer.choose(step, tokens, hidden, norm)
            attend = replace(attend, block_mask=mask, block_tokens=self._indexer.cache.block_tokens)
        step.add(attend)
        if self._head_gate is not None:
            gates = step.project(self._head_gate, hidden, norm)
            step.add(Pointwise(gates[..., None], out, "sigmoid", factor=out))
        if config.is_gated:
            step.add(Pointwise(heads[:, 1:first_key:2], out, "sigmoid", factor=out))
        return out.reshape(count, -1)


class LatentAttention(Mixer):
    """All heads attend to one latent: `attn_k_b` takes queries to it, and `attn_v_b` results back.

    Older files have one `attn_kv_b`, which only expands the latent. As in llama.cpp, they then
    cache a key and a value for each head.
    """

    def __init__(
        self,
        config: LatentAttentionConfig,
        tensors: Tensors,
        rope: Rope,
        layout: CacheLayout,
        index: int,
    ) -> None:
        self._config = config
        self._rope = rope
        self._compress_query = tensors.linear("attn_q_a") if tensors.present("attn_q_a") else None
        self._query_norm = tensors.optional_norm("attn_q_a_norm")
        self._query = tensors.linear(*tensors.present("attn_q_b", "attn_q"))
        self._compress = tensors.linear("attn_kv_a_mqa")
        self._latent_norm = tensors.norm("attn_kv_a_norm")
        self.output = tensors.linear("attn_output")
        self._expand: Linear | None = None
        if tensors.present("attn_kv_b"):
            self._expand = tensors.linear("attn_kv_b")
            key_size = config.nope_size + config.rope.dimensions
            cache = KvLayer(config.heads, key_size, config.value_size, layout.dtype)
        else:
            self._to_latent = tensors.linear("attn_k_b", dimensions=3)
            self._from_latent = tensors.linear("attn_v_b", dimensions=3)
            key_size = config.latent_size + config.rope.dimensions
            cache = KvLayer(1, key_size, config.latent_size, layout.dtype, values_are_keys=True)
        self._cache = layout.add_attention(index, cache)

    def mix(self, step: Recorder, tokens: Tokens, hidden: Floats, norm: Norm | None) -> Floats:
        count = len(hidden)
        x = hidden if norm is None else step.normalize(hidden, norm)
        compressed = x if self._compress_query is None else step.project(self._compress_query, x)
        queries = step.project(self._query, compressed, self._query_norm)
        queries = queries.reshape(count, self._config.heads, -1)
        # The latent, and then the dimensions for RoPE.
        key = step.project(self._compress, x).reshape(count, 1, -1)
        latent = key[..., : self._config.latent_size]
        step.add(Normalize(latent, self._latent_norm, latent))
        if self._expand is None:
            return self._attend_to_latent(step, tokens, queries, key).reshape(count, -1)
        return self._attend_expanded(step, tokens, queries, key, self._expand).reshape(count, -1)

    def _attend_to_latent(
        self, step: Recorder, tokens: Tokens, queries: Floats, key: Floats
    ) -> Floats:
        config = self._config
        count = len(queries)
        # Each head's matrix is multiplied as an expert that every token has chosen.
        heads = np.tile(np.arange(config.heads, dtype=np.int64), (count, 1))
        absorbed = step.buffer(count, config.heads, config.latent_size)
        with step.temporaries():
            unrotated = step.copy(queries[..., : config.nope_size])
            step.add(RoutedMatmul(self._to_latent, unrotated, heads, absorbed))
        with step.temporaries():
            joined = _concatenate(step, absorbed, queries[..., config.nope_size :])
            self._attend(step, tokens, joined, key, None, out=absorbed)
        out = step.buffer(count, config.heads, config.value_size)
        step.add(RoutedMatmul(self._from_latent, absorbed, heads, out))
        return out

    def _attend_expanded(
        self, step: Recorder, tokens: Tokens, queries: Floats, key: Floats, expand: Linear
    ) -> Floats:
        config = self._config
        count = len(queries)
        expanded = step.project(expand, step.copy(key[:, 0, : config.latent_size]))
        expanded = expanded.reshape(count, config.heads, -1)
        shape = (count, config.heads, config.rope.dimensions)
        shared = np.broadcast_to(key[..., config.latent_size :], shape)
        keys = _concatenate(step, expanded[..., : config.nope_size], shared)
        out = step.buffer(count, config.heads, config.value_size)
        self._attend(step, tokens, queries, keys, expanded[..., config.nope_size :], out)
        return out

    def _attend(
        self,
        step: Recorder,
        tokens: Tokens,
        queries: Floats,
        keys: Floats,
        values: Floats | None,
        out: Floats,
    ) -> None:
        first_rotated = keys.shape[2] - self._config.rope.dimensions
        rotation = _rotation(self._rope, tokens, first_rotated)
        step.add(RopeStore(tokens.batch, self._cache, queries, keys, values, rotation))
        step.add(Attend(tokens.batch, self._cache, queries, out, self._config.scale))


def _concatenate(step: Recorder, first: Floats, second: Floats) -> Floats:
    size = first.shape[-1]
    out = step.buffer(*first.shape[:-1], size + second.shape[-1])
    step.add(Pointwise(first, out[..., :size]))
    step.add(Pointwise(second, out[..., size:]))
    return out
