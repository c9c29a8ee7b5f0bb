"""Qwen4's decoder. It has several residual streams, and hyper-connections in place of norms."""

from collections.abc import Callable
from dataclasses import replace
from functools import cache, partial

import numpy as np

from qpack.loaders.engine.caches import CacheLayout
from qpack.loaders.engine.decoder import Decoder
from qpack.loaders.engine.feed_forward import feed_forward_of
from qpack.loaders.engine.inputs import Inputs
from qpack.loaders.engine.mixers.build import build_mixer
from qpack.loaders.engine.mixers.recurrent import Recurrence
from qpack.loaders.engine.mtp import MtpLayer
from qpack.loaders.engine.output_layer import output_linear
from qpack.loaders.engine.recorder import Recorder
from qpack.loaders.engine.rope import Rope
from qpack.loaders.engine.tensors import Tensors
from qpack.loaders.models.model_config import (
    HyperConnections,
    MixerConfig,
    ModelConfig,
    RopeConfig,
)
from qpack.loaders.operators.base import Floats
from qpack.loaders.operators.elementwise import Normalize, Pointwise
from qpack.loaders.operators.matmul import Matmul
from qpack.loaders.operators.moe import SumExperts
from .ngram_embedding import NgramEmbedding


def _for_each_stream(x: Floats, streams: Floats) -> Floats:
    return np.broadcast_to(x[:, None], streams.shape)


class _HyperConnection:
    """Draws an input from the streams by a gated mean, and says how much of a result each takes."""

    def __init__(self, tensors: Tensors, name: str, streams: int) -> None:
        # The down projection and the mean are both divided by the number of streams.
        norm = tensors.norm_by_head(f"{name}_norm", streams)
        self._norm = replace(norm, weights=norm.weights / np.float32(streams))
        parts = tensors.present(f"{name}_down_inject", f"{name}_down", f"{name}_inject")
        self._down = tensors.linear(*parts)
        self._up = tensors.linear(f"{name}_up")

    def read(self, step: Recorder, streams: Floats) -> tuple[Floats, Floats]:
        """The input, and the down projection, which `add` needs."""
        count, _, width = streams.shape
        mixed = step.buffer(count, width)
        down = step.buffer(count, self._down.output_size())
        with step.temporaries():
            normed = step.normalize(streams, self._norm)
            step.add(Matmul(self._down, normed.reshape(count, -1), down))
            low_rank = step.buffer(count, self._up.weight.shape[1])
            step.add(Pointwise(down[:, : low_rank.shape[1]], low_rank, "silu"))
            gates = step.project(self._up, low_rank).reshape(streams.shape)
            step.add(SumExperts(normed, mixed, gates=gates))
        return mixed, down

    def add(self, step: Recorder, streams: Floats, result: Floats, down: Floats) -> None:
        shares = down[:, -streams.shape[1] :, None]
        results = _for_each_stream(result, streams)
        step.add(Pointwise(shares, streams, "sigmoid", results, scale=2, residual=streams))


class _Layer:
    def __init__(
        self,
        config: ModelConfig,
        streams: int,
        mixer: MixerConfig,
        index: int,
        tensors: Tensors,
        rope_of: Callable[[RopeConfig], Rope],
        layout: CacheLayout,
    ) -> None:
        self.mixer = build_mixer(mixer, index, tensors, rope_of, layout)
        self._around_mixer = _HyperConnection(tensors, "hc_attn", streams)
        self._feed_forward = feed_forward_of(config, tensors)
        self._around_feed_forward = _HyperConnection(tensors, "hc_ffn", streams)

    def record(self, step: Recorder, inputs: Inputs, streams: Floats, is_last: bool) -> Floats:
        """The streams after it. Past the last layer's mixer, only the wanted tokens go on."""
        with step.temporaries():
            x, down = self._around_mixer.read(step, streams)
            mixed = self.mixer.mix(step, inputs.tokens, x, None)
            if is_last:
                if not len(inputs.wanted_rows):
                    return streams[:0]
                streams = inputs.keep_wanted(step, streams)
                mixed = inputs.keep_wanted(step, mixed)
                down = inputs.keep_wanted(step, down)
            self._around_mixer.add(step, streams, step.project(self.mixer.output, mixed), down)
        with step.temporaries():
            x, down = self._around_feed_forward.read(step, streams)
            result = self._feed_forward.result(step, x, None)
            self._around_feed_forward.add(step, streams, result, down)
        return streams


def _mtp_input(step: Recorder, hidden: Floats, streams: Floats) -> Floats:
    """The hidden states, and then the streams, which are what the MTP layer reads."""
    joined = step.buffer(len(streams), 1 + streams.shape[1], streams.shape[2])
    step.add(Pointwise(hidden, joined[:, 0]))
    step.add(Pointwise(streams, joined[:, 1:]))
    return joined.reshape(len(streams), -1)


class HyperConnectionDecoder(Decoder):
    def __init__(
        self,
        config: ModelConfig,
        residuals: HyperConnections,
        tensors: Tensors,
        context: int,
        layout: CacheLayout,
    ) -> None:
        super().__init__(config)
        self._streams = residuals.streams
        self._embedding = tensors.matrix("token_embd")
        self._ngrams = None
        if residuals.ngrams is not None:
            self._ngrams = NgramEmbedding(residuals.ngrams, self._streams, tensors, layout)
        rope_of = cache(lambda rope: Rope(rope, context))
        self._layers = [
            _Layer(config, self._streams, mixer, index, tensors.of_layer(index), rope_of, layout)
            for index, mixer in enumerate(config.mixers)
        ]
        self._final = _HyperConnection(tensors, "output_hc", self._streams)

    @property
    def recurrences(self) -> list[Recurrence]:
        mixers = [layer.mixer for layer in self._layers]
        found: list[Recurrence] = [mixer for mixer in mixers if isinstance(mixer, Recurrence)]
        return found if self._ngrams is None else [*found, self._ngrams.convolution]

    @property
    def mtp_input_size(self) -> int:
        return (1 + self._streams) * self.config.width

    def record(self, step: Recorder, inputs: Inputs) -> Floats:
        streams = self._record_layers(step, inputs)
        if not len(streams):
            return streams[:, 0]
        hidden, _ = self._final.read(step, streams)
        return hidden

    def record_for_mtp(self, step: Recorder, inputs: Inputs) -> Floats:
        streams = self._record_layers(step, inputs)
        hidden, _ = self._final.read(step, streams)
        return _mtp_input(step, hidden, streams)

    def _record_layers(self, step: Recorder, inputs: Inputs) -> Floats:
        streams: Floats = step.buffer(len(inputs.ids), self._streams, self.config.width)
        with step.temporaries():
            embedded = step.embed(self._embedding, inputs.ids)
            step.add(Pointwise(_for_each_stream(embedded, streams), streams))
        for index, layer in enumerate(self._layers):
            if self._ngrams is not None and index == self._ngrams.layer:
                self._ngrams.add_to(step, inputs, streams)
            streams = layer.record(step, inputs, streams, is_last=layer is self._layers[-1])
        return streams


class HyperConnectionMtpLayer(MtpLayer):
    """Each of the model's last streams is joined with the next token's embedding by itself."""

    def __init__(
        self,
        config: ModelConfig,
        residuals: HyperConnections,
        mixer: MixerConfig,
        tensors: Tensors,
        context: int,
        layout: CacheLayout,
    ) -> None:
        streams = residuals.streams
        super().__init__(config, input_size=(1 + streams) * config.width)
        index = len(config.mixers)
        own = tensors.of_layer(index)
        self._embedding = tensors.matrix("token_embd")
        self._embedding_norm = own.norm("nextn.enorm")
        self._stream_norm = own.norm_by_head("nextn.hnorm", streams)
        self._projection = own.linear("nextn.eh_proj")
        rope_of = partial(Rope, context=context)
        self._layer = _Layer(config, streams, mixer, index, own, rope_of, layout)
        self._final = _HyperConnection(own, "nextn.hc_head", streams)
        self._output = output_linear(tensors)

    def record(self, step: Recorder, inputs: Inputs, previous: Floats) -> tuple[Floats, Floats]:
        count = len(previous)
        width = self.config.width
        earlier = previous.reshape(count, -1, width)[:, 1:]
        streams = step.buffer(*earlier.shape)
        with step.temporaries():
            embedded = step.embed(self._embedding, inputs.ids)
            joined = step.buffer(count, earlier.shape[1], 2 * width)
            first, second = np.split(joined, 2, 2)
            step.add(Normalize(_for_each_stream(embedded, streams), self._embedding_norm, first))
            step.add(Normalize(earlier, self._stream_norm, second))
            rows = joined.reshape(-1, 2 * width)
            step.add(Matmul(self._projection, rows, streams.reshape(-1, width)))
        logits = step.buffer(len(inputs.wanted_rows), self.config.vocabulary, dtype=np.float32)
        streams = self._layer.record(step, inputs, streams, is_last=True)
        if not len(logits):
            return previous[:0], logits
        hidden, _ = self._final.read(step, streams)
        step.add(Matmul(self._output, hidden, logits))
        return _mtp_input(step, hidden, streams), logits
