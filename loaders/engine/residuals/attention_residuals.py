"""Inkling's decoder, whose layers draw their inputs from the earlier blocks' results by attention.

A block is a run of layers that add to one state. Some layers may run several times, and each pass
then reads messages from the states of the last.
"""

import numpy as np

from qpack.format_spec.base.sizes import ceil_div
from qpack.loaders.engine.caches import CacheLayout
from qpack.loaders.engine.decoder import Decoder
from qpack.loaders.engine.feed_forward import feed_forward_of
from qpack.loaders.engine.inputs import Inputs
from qpack.loaders.engine.mixers.recurrent import Recurrence, residual_convolution
from qpack.loaders.engine.mixers.relative_attention import RelativeAttention
from qpack.loaders.engine.recorder import Recorder, Tokens
from qpack.loaders.engine.tensors import Tensors
from qpack.loaders.models.model_config import (
    AttentionResiduals,
    ModelConfig,
    RelativeAttentionConfig,
)
from qpack.loaders.operators.base import Floats
from qpack.loaders.operators.elementwise import EPSILON, MixResiduals, Norm, Normalize, Pointwise
from qpack.loaders.operators.matmul import Matmul


def _draw(step: Recorder, states: Floats, queries: Floats) -> Floats:
    """What each query draws from the states, shaped [query, token, width]."""
    drawn = step.buffer(len(queries), len(states), states.shape[2])
    step.add(MixResiduals(states, queries, drawn.swapaxes(0, 1)))
    return drawn


class _Messages:
    """Gates that mix messages from the last pass into inputs: x += gain * message - forget * x."""

    def __init__(self, tensors: Tensors, queries: Floats, *inputs: str) -> None:
        self._queries = queries
        self._norm = Norm(np.ones(queries.shape[1], np.float32), EPSILON)
        names = [f"loop_{name}_ctrl" for name in inputs]
        self._downs = [tensors.linear(f"{name}_down") for name in names]
        self._ups = [tensors.linear(f"{name}_gain", f"{name}_forget") for name in names]

    def mix_into(self, step: Recorder, inputs: Floats, last_pass: Floats) -> None:
        with step.temporaries():
            messages = _draw(step, last_pass, self._queries)
            # It holds both of a gate's inputs, and then its gain and its forgetting.
            joined = step.buffer(*inputs.shape[:2], 2 * inputs.shape[2])
            normed_inputs, normed_messages = np.split(joined, 2, 2)
            step.add(Normalize(inputs, self._norm, normed_inputs))
            step.add(Normalize(messages, self._norm, normed_messages))
            for rows, down, up in zip(joined, self._downs, self._ups, strict=True):
                step.add(Matmul(up, step.project(down, rows), rows))
            gain, forget = np.split(joined, 2, 2)
            step.add(Pointwise(forget, inputs, "tanh", factor=inputs, scale=-1, residual=inputs))
            step.add(Pointwise(gain, inputs, "tanh", factor=messages, residual=inputs))


class _Layer:
    """One run of the file's layer `index`. Each has its own caches, in the place `slot`."""

    def __init__(
        self,
        config: ModelConfig,
        tensors: Tensors,
        layout: CacheLayout,
        index: int,
        slot: int,
        is_repeat: bool,
    ) -> None:
        mixer = config.mixers[index]
        assert isinstance(mixer, RelativeAttentionConfig)
        tensors = tensors.of_layer(index)
        self.index = index
        self.is_repeat = is_repeat
        self._attention = RelativeAttention(mixer, tensors, layout, slot)
        self._after_attention = residual_convolution(tensors, "attn_post_conv", layout)
        self._feed_forward = feed_forward_of(config, tensors)
        self._feed_forward_norm = tensors.norm("ffn_norm")
        self._after_feed_forward = residual_convolution(tensors, "ffn_post_conv", layout)
        self._feed_forward_query = tensors.values("ffn_res_query.weight")[None]
        # The first layer has none, and takes the embedding as it is.
        queries = tensors.optional_values("attn_res_query.weight")
        self._queries = None if queries is None else queries.reshape(-1, config.width)
        if self.is_repeat:
            assert self._queries is not None
            # The messages make the inputs of Q, K and V differ, even where they share a query.
            self._queries = np.broadcast_to(self._queries, (3, config.width)).copy()
            for_messages = tensors.values("loop_msg_query.weight").reshape(4, config.width)
            self._attention_messages = _Messages(tensors, for_messages[:3], "q", "k", "v")
            self._feed_forward_messages = _Messages(tensors, for_messages[3:], "ffn")

    @property
    def recurrences(self) -> list[Recurrence]:
        return [*self._attention.convolutions, self._after_attention, self._after_feed_forward]

    def attend(self, step: Recorder, tokens: Tokens, states: Floats, last_pass: Floats) -> Floats:
        if self._queries is None:
            inputs = step.copy(states[:, 0])[None]
        else:
            inputs = _draw(step, states, self._queries)
        if self.is_repeat:
            self._attention_messages.mix_into(step, inputs, last_pass)
        result = step.project(self._attention.output, self._attention.mix(step, tokens, inputs))
        return self._after_attention.take_in(step, tokens, result)

    def feed_forward(
        self, step: Recorder, tokens: Tokens, states: Floats, last_pass: Floats
    ) -> Floats:
        inputs = _draw(step, states, self._feed_forward_query)
        if self.is_repeat:
            self._feed_forward_messages.mix_into(step, inputs, last_pass)
        result = self._feed_forward.result(step, inputs[0], self._feed_forward_norm)
        return self._after_feed_forward.take_in(step, tokens, result)


class AttentionResidualDecoder(Decoder):
    def __init__(
        self,
        config: ModelConfig,
        residuals: AttentionResiduals,
        tensors: Tensors,
        layout: CacheLayout,
    ) -> None:
        super().__init__(config)
        self._residuals = residuals
        self._embedding = tensors.matrix("token_embd")
        self._embedding_norm = tensors.norm("token_embd_norm")
        self._final_query = tensors.values("output_res_query.weight")[None]
        self._final_norm = tensors.norm("output_norm")
        looped = residuals.looped_layers
        order = [*range(looped.stop)]
        for _ in range(residuals.passes - 1):
            order += looped
        order += range(looped.stop, len(config.mixers))
        self._layers = [
            _Layer(config, tensors, layout, index, slot, is_repeat=index in order[:slot])
            for slot, index in enumerate(order)
        ]

    @property
    def recurrences(self) -> list[Recurrence]:
        return [recurrence for layer in self._layers for recurrence in layer.recurrences]

    def record(self, step: Recorder, inputs: Inputs) -> Floats:
        """Every layer ends in a convolution, so all tokens go through all of them."""
        tokens = inputs.tokens
        block_layers = self._residuals.block_layers
        looped = self._residuals.looped_layers
        # The embedding, and then each block's sum so far.
        blocks = ceil_div(len(self.config.mixers), block_layers)
        states = step.buffer(len(inputs.ids), 1 + blocks, self.config.width)
        block_sums = states[:, 1:]
        looped_states = block_sums[:, looped.start // block_layers : looped.stop // block_layers]
        last_pass = step.buffer(*looped_states.shape)
        with step.temporaries():
            embedded = step.embed(self._embedding, inputs.ids)
            step.add(Normalize(embedded, self._embedding_norm, states[:, 0]))
        for layer in self._layers:
            if layer.is_repeat and layer.index == looped.start:
                step.add(Pointwise(looped_states, last_pass))
            block, place = divmod(layer.index, block_layers)
            own = block_sums[:, block]
            earlier = states[:, : block + 1]
            so_far = states[:, : block + 2]
            with step.temporaries():
                if place == 0:
                    step.add(Pointwise(layer.attend(step, tokens, earlier, last_pass), own))
                else:
                    result = layer.attend(step, tokens, so_far, last_pass)
                    step.add(Pointwise(result, own, residual=own))
            with step.temporaries():
                result = layer.feed_forward(step, tokens, so_far, last_pass)
                step.add(Pointwise(result, own, residual=own))
        if not len(inputs.wanted_rows):
            return states[:0, 0]
        hidden: Floats = _draw(step, inputs.keep_wanted(step, states), self._final_query)[0]
        step.add(Normalize(hidden, self._final_norm, hidden))
        return hidden
