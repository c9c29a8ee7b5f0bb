"""Qwen4's hashed n-gram embeddings, which join the residual streams before one of the layers."""

import math
from functools import partial

import numpy as np

from qpack.loaders.engine.caches import CacheLayout
from qpack.loaders.engine.inputs import Inputs
from qpack.loaders.engine.mixers.recurrent import Convolution, conv_weights
from qpack.loaders.engine.recorder import Recorder
from qpack.loaders.engine.tensors import Tensors
from qpack.loaders.models.model_config import NgramConfig
from qpack.loaders.operators.base import Floats, Ids
from qpack.loaders.operators.elementwise import Dot, Normalize, Pointwise
from qpack.loaders.operators.table_rows import Table


def ngram_rows(config: NgramConfig, earlier: list[int], tokens: list[int]) -> Ids:
    """Each token's rows of the table: one for each head of its bigram, then its trigram, and so on.

    An n-gram reaches back no further than an end of text, which then stands for all before it.
    """
    history = len(config.multipliers) - 1
    before = earlier[-history:]
    padding = [config.end_token] * (history - len(before))
    text = np.array(padding + before + tokens, np.uint64)
    multipliers = np.array(config.multipliers, np.uint64)
    mixed = text[history:] * multipliers[0]
    is_cut = np.zeros(len(tokens), np.bool)
    hashes = []
    for distance in range(1, history + 1):
        older = text[history - distance : len(text) - distance]
        is_cut |= older == config.end_token
        older = np.where(is_cut, np.uint64(config.end_token), older)
        mixed = mixed ^ (older * multipliers[distance])
        hashes.append(mixed)
    by_head = np.stack(hashes, 1).repeat(len(config.head_rows) // history, 1)
    within_heads = by_head % np.array(config.head_rows, np.uint64)
    rows: Ids = within_heads.astype(np.int64) + config.head_offsets
    return rows


class NgramEmbedding:
    def __init__(
        self, config: NgramConfig, streams: int, tensors: Tensors, layout: CacheLayout
    ) -> None:
        self.layer = config.layer
        table = tensors.weights["per_layer_token_embd.weight"]
        self._table = Table(table, partial(ngram_rows, config), len(config.head_rows))
        scale = tensors.optional_values("per_layer_token_embd.scale")
        self._scale = 1.0 if scale is None else float(scale[0])
        own = tensors.of_layer(config.layer)
        self._keys_and_value = own.linear("ple_key", "ple_value")
        self._key_norm = own.norm_by_head("ple_norm_key", streams)
        self._query_norm = own.norm_by_head("ple_norm_query", streams)
        self._conv_norm = own.norm_by_head("ple_norm_conv", streams)
        # The taps are a whole n-gram apart, and those between have no weight.
        taps = conv_weights(own, "ple_conv1d.weight", config.taps)
        spacing = len(config.multipliers)
        dilated = np.zeros(((config.taps - 1) * spacing + 1, taps.shape[1]), np.float32)
        dilated[::spacing] = taps
        self.convolution = Convolution(dilated, layout, activation="silu")

    def add_to(self, step: Recorder, inputs: Inputs, streams: Floats) -> None:
        """Each stream takes the n-grams' value by how well it matches its own key for them."""
        count, _, width = streams.shape
        with step.temporaries():
            gated = step.buffer(*streams.shape)
            with step.temporaries():
                self._gate_value(step, inputs, streams, gated)
            step.add(Pointwise(gated, streams, residual=streams))
            step.add(Normalize(gated, self._conv_norm, gated))
            convolved = self.convolution.take_in(step, inputs.tokens, gated.reshape(count, -1))
            step.add(Pointwise(convolved.reshape(count, -1, width), streams, residual=streams))

    def _gate_value(self, step: Recorder, inputs: Inputs, streams: Floats, out: Floats) -> None:
        count, heads, width = streams.shape
        rows = inputs.look_up(step, self._table)
        if self._scale != 1:
            step.add(Pointwise(rows, rows, scale=self._scale))
        product = step.project(self._keys_and_value, rows).reshape(count, heads + 1, width)
        keys = step.normalize(product[:, :-1], self._key_norm)
        step.add(Normalize(streams, self._query_norm, out, scale=1 / math.sqrt(width)))
        matches = step.buffer(count * heads, 1)
        step.add(Dot(keys.reshape(-1, width), out.reshape(-1, width), matches))
        values = np.broadcast_to(product[:, -1:], streams.shape)
        step.add(Pointwise(matches.reshape(count, heads, 1), out, "sigmoid_of_root", values))
