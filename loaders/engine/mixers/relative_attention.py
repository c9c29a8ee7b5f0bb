"""Inkling's attention, which has learned relative positions in place of RoPE."""

from dataclasses import dataclass

import numpy as np

from qpack.loaders.engine.caches import CacheLayout
from qpack.loaders.engine.recorder import Recorder, Tokens
from qpack.loaders.engine.tensors import Tensors
from qpack.loaders.models.model_config import LogScaling, RelativeAttentionConfig
from qpack.loaders.operators.attention import Attend, RopeStore, relative_keys_of
from qpack.loaders.operators.base import Floats, Ids
from qpack.loaders.operators.batch import KvLayer
from qpack.loaders.operators.elementwise import ClipLength, Norm, Pointwise
from .recurrent import Convolution, residual_convolution


@dataclass(frozen=True)
class _QueryFactors:
    scaling: LogScaling

    def __call__(self, positions: Ids, out: Floats) -> None:
        lengths = np.maximum((positions + 1) / self.scaling.floor, 1)
        out[:, 0] = 1 + self.scaling.alpha * np.log(lengths)


class _ConvolvedHeads:
    """The keys or the values: a projection, and then a short convolution."""

    def __init__(
        self, config: RelativeAttentionConfig, tensors: Tensors, name: str, layout: CacheLayout
    ) -> None:
        self._head_size = config.head_size
        self._norm = tensors.norm(*tensors.present(f"{name}_inp_norm", "attn_norm"))
        dynamic = tensors.present(f"{name}_conv_proj")
        self._projection = tensors.linear(name, *dynamic)
        heads = config.kv_heads if dynamic else 0
        self.convolution = residual_convolution(tensors, f"{name}_conv", layout, heads)

    def record(self, step: Recorder, tokens: Tokens, x: Floats) -> Floats:
        product = step.project(self._projection, x, self._norm)
        return self.convolution.take_in(step, tokens, product).reshape(len(x), -1, self._head_size)


class RelativeAttention:
    """The queries' input also gives the output's gate, the relative queries, and the sinks."""

    def __init__(
        self, config: RelativeAttentionConfig, tensors: Tensors, layout: CacheLayout, index: int
    ) -> None:
        self._config = config
        self._norm = tensors.norm(*tensors.present("attn_q_inp_norm", "attn_norm"))
        self._queries = tensors.linear("attn_q", "attn_gate", "attn_rel", "attn_sink_proj")
        self._keys = _ConvolvedHeads(config, tensors, "attn_k", layout)
        self._values = _ConvolvedHeads(config, tensors, "attn_v", layout)
        self._query_weights = tensors.values("attn_q_clip.weight").reshape(config.heads, -1)
        self._relative_weights = tensors.values("attn_rel_clip.weight").reshape(config.heads, -1)
        by_distance = tensors.values("attn_rel_bias.weight").reshape(-1, config.relative_size)
        self._relative_keys = relative_keys_of(by_distance)
        size = config.head_size
        self._value_norm = Norm(np.ones(size, np.float32), tensors.norm_epsilon)
        cache = KvLayer(config.kv_heads, size, size, layout.dtype, window=config.window)
        self._cache = layout.add_attention(index, cache)
        self.output = tensors.linear("attn_output")

    @property
    def convolutions(self) -> list[Convolution]:
        return [self._keys.convolution, self._values.convolution]

    def mix(self, step: Recorder, tokens: Tokens, inputs: Floats) -> Floats:
        """`inputs` is shaped [input, token, width]. It has one for Q, K and V, or one for each."""
        config = self._config
        by_head = (inputs.shape[1], config.heads, -1)
        for_queries, for_keys, for_values = inputs if len(inputs) == 3 else [inputs[0]] * 3
        product = step.project(self._queries, for_queries, self._norm)
        *parts, sinks = np.split(product, np.cumsum(self._queries.weight.splits[:-1]), 1)
        queries, gate, relative = (part.reshape(by_head) for part in parts)
        keys = self._keys.record(step, tokens, for_keys)
        values = self._values.record(step, tokens, for_values)
        factors = None
        if config.log_scaling is not None:
            factors = tokens.table(_QueryFactors(config.log_scaling), 1)
        step.add(ClipLength(queries, config.clip, self._query_weights, factors))
        step.add(ClipLength(relative, config.relative_clip, self._relative_weights, factors))
        step.add(ClipLength(keys, config.clip))
        batch = tokens.batch
        step.add(RopeStore(batch, self._cache, queries, keys, values, value_norm=self._value_norm))
        out = step.buffer(*queries.shape)
        step.add(
            Attend(
                batch,
                self._cache,
                queries,
                out,
                scale=config.head_size**-0.5,
                sinks=sinks,
                relative_queries=relative,
                relative_keys=self._relative_keys,
            )
        )
        step.add(Pointwise(gate, out, "sigmoid", factor=out))
        return out.reshape(len(out), -1)
