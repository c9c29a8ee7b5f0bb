"""The forward pass, from token ids to the last hidden states. residuals/ has its variants."""

import math
from abc import ABC, abstractmethod
from dataclasses import replace
from functools import cache

from qpack.loaders.models.model_config import (
    ModelConfig,
)
from qpack.loaders.operators.base import Floats
from qpack.loaders.operators.elementwise import Normalize, Pointwise
from qpack.loaders.operators.matmul import Matmul
from qpack.loaders.operators.table_rows import Table
from .caches import CacheLayout
from .feed_forward import Residual, feed_forward_of
from .inputs import Inputs
from .mixers.build import build_mixer
from .mixers.mixer import Mixer
from .mixers.recurrent import Recurrence
from .recorder import Recorder
from .rope import Rope
from .tensors import Tensors


class Layer:
    def __init__(self, config: ModelConfig, tensors: Tensors, mixer: Mixer) -> None:
        self.mixer = mixer
        self.mixer_norm = tensors.norm("attn_norm")
        self._feed_forward = feed_forward_of(config, tensors)
        # `post_attention_norm` is applied to attention's result if the layer has `ffn_norm` too, as
        # in Gemma. Else it is the feed-forward's own norm.
        *after_mixer, before_feed_forward = tensors.present("post_attention_norm", "ffn_norm")
        self._feed_forward_norm = tensors.norm(before_feed_forward)
        mixer_norm = tensors.norm(*after_mixer) if after_mixer else None
        self._after_mixer = Residual(mixer_norm, config.residual_scale)
        self._after_feed_forward = replace(
            self._after_mixer, norm=tensors.optional_norm("post_ffw_norm")
        )
        # Only Gemma 4 has this scale, and its layers end with a norm.
        scale = tensors.optional_values("layer_output_scale.weight")
        output_scale = 1.0 if scale is None else float(scale[0])
        if config.layer_embedding_size:
            self._embedding_gate = tensors.linear("inp_gate")
            self._embedding_output = tensors.linear("proj")
            self._after_embedding = Residual(tensors.norm("post_norm"), output_scale=output_scale)
        else:
            self._after_feed_forward = replace(self._after_feed_forward, output_scale=output_scale)

    def add_mixed(self, step: Recorder, hidden: Floats, mixed: Floats) -> None:
        self._after_mixer.add_product(step, self.mixer.output, mixed, hidden)

    def add_feed_forward(self, step: Recorder, hidden: Floats, embedding: Floats | None) -> None:
        """`embedding` is the layer's own, if it has one."""
        self._feed_forward.add_to(step, hidden, self._feed_forward_norm, self._after_feed_forward)
        if embedding is not None:
            gate = step.project(self._embedding_gate, hidden)
            step.add(Pointwise(gate, gate, "gelu_tanh", factor=embedding))
            self._after_embedding.add_product(step, self._embedding_output, gate, hidden)


class Decoder(ABC):
    """A model's layers. Building it gives each its place in the layout of the caches."""

    def __init__(self, config: ModelConfig) -> None:
        self.config = config

    @property
    @abstractmethod
    def recurrences(self) -> list[Recurrence]: ...

    @abstractmethod
    def record(self, step: Recorder, inputs: Inputs) -> Floats:
        """Record a step. It gives the wanted tokens' hidden states, after the final norm."""

    def record_for_mtp(self, step: Recorder, inputs: Inputs) -> Floats:
        """Like `record`, but each row goes on with whatever else the MTP layer reads."""
        return self.record(step, inputs)

    @property
    def mtp_input_size(self) -> int:
        return self.config.width


class PlainDecoder(Decoder):
    """Each layer adds its results to one hidden state."""

    def __init__(
        self, config: ModelConfig, tensors: Tensors, context: int, layout: CacheLayout
    ) -> None:
        super().__init__(config)
        self._embedding = tensors.matrix("token_embd")
        self._positions = (
            tensors.matrix("position_embd") if tensors.present("position_embd") else None
        )
        if config.layer_embedding_size:
            self._layer_embedding = Table(tensors.weights["per_layer_token_embd.weight"])
            self._layer_projection = tensors.linear("per_layer_model_proj")
            self._layer_norm = tensors.norm("per_layer_proj_norm")
        rope_of = cache(lambda rope: Rope(rope, context))
        self._layers = []
        for index, mixer_config in enumerate(config.mixers):
            layer_tensors = tensors.of_layer(index)
            mixer = build_mixer(mixer_config, index, layer_tensors, rope_of, layout)
            self._layers.append(Layer(config, layer_tensors, mixer))
        self._final_norm = tensors.norm(*tensors.present("output_norm", "token_embd_norm"))
        self._last_writer = [layer for layer in self._layers if layer.mixer.writes_cache][-1]

    @property
    def recurrences(self) -> list[Recurrence]:
        return [layer.mixer for layer in self._layers if isinstance(layer.mixer, Recurrence)]

    def record(self, step: Recorder, inputs: Inputs) -> Floats:
        tokens = inputs.tokens
        hidden = self._embed(step, inputs)
        embeddings = self._embed_for_layers(step, inputs, hidden)
        for index, layer in enumerate(self._layers):
            with step.temporaries():
                mixed = layer.mixer.mix(step, tokens, hidden, layer.mixer_norm)
                # No later token needs what follows the last write to a cache, so from there on
                # only the wanted tokens are computed.
                if layer is self._last_writer:
                    if not len(inputs.wanted_rows):
                        return hidden[:0]
                    tokens = inputs.wanted_tokens
                    hidden = inputs.keep_wanted(step, hidden)
                    mixed = inputs.keep_wanted(step, mixed)
                    if embeddings is not None:
                        embeddings = inputs.keep_wanted(step, embeddings)
                layer.add_mixed(step, hidden, mixed)
            with step.temporaries():
                embedding = None if embeddings is None else embeddings[:, index]
                layer.add_feed_forward(step, hidden, embedding)
        step.add(Normalize(hidden, self._final_norm, hidden))
        return hidden

    def _embed(self, step: Recorder, inputs: Inputs) -> Floats:
        hidden = step.embed(self._embedding, inputs.ids)
        if self.config.embedding_scale != 1:
            step.add(Pointwise(hidden, hidden, scale=self.config.embedding_scale))
        if self._positions is not None:
            with step.temporaries():
                learned = step.embed(self._positions, inputs.positions)
                step.add(Pointwise(learned, hidden, residual=hidden))
        return hidden

    def _embed_for_layers(self, step: Recorder, inputs: Inputs, hidden: Floats) -> Floats | None:
        """Gemma 4's per-layer embeddings, as [token, layer, size]: a lookup and a projection."""
        size = self.config.layer_embedding_size
        if not size:
            return None
        flat = inputs.look_up(step, self._layer_embedding)
        step.add(Pointwise(flat, flat, scale=math.sqrt(size)))
        embeddings = flat.reshape(len(hidden), -1, size)
        with step.temporaries():
            projected = step.buffer(*flat.shape)
            scale = 1 / math.sqrt(self.config.width)
            step.add(Matmul(self._layer_projection, hidden, projected, scale=scale))
            by_layer = projected.reshape(embeddings.shape)
            step.add(Normalize(by_layer, self._layer_norm, embeddings, embeddings, math.sqrt(0.5)))
        return embeddings
