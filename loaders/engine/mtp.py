"""The multi-token prediction (MTP) layer: from a hidden state and the next token, the one after."""

from abc import ABC, abstractmethod
from functools import partial
from typing import NamedTuple

import numpy as np

from qpack.format_spec.base.sizes import pieces_of
from qpack.loaders.core.recent import Recent
from qpack.loaders.models.model_config import MixerConfig, ModelConfig
from qpack.loaders.operators.backend import OperatorBackend
from qpack.loaders.operators.base import Floats, Program
from qpack.loaders.operators.elementwise import Normalize
from qpack.loaders.operators.matmul import Matmul
from .caches import CacheLayout, Sequence
from .decoder import Layer
from .inputs import Inputs
from .mixers.build import build_mixer
from .output_layer import output_linear
from .recorder import Recorder
from .rope import Rope
from .tensors import Tensors

_STEP_TOKENS = 256
_KEPT_STEPS = 24


class MtpLayer(ABC):
    """The block after the model's last. It reads `input_size` numbers of each position."""

    def __init__(self, config: ModelConfig, input_size: int) -> None:
        self.config = config
        self.input_size = input_size

    @abstractmethod
    def record(self, step: Recorder, inputs: Inputs, previous: Floats) -> tuple[Floats, Floats]:
        """The wanted tokens' hidden states and logits. `previous` has the hidden states to read."""

    def dry_run(self, dtype: str) -> Recorder:
        """Its largest step, whose first buffer holds the hidden states to read."""
        step = Recorder(None, dtype)
        self.record(step, Inputs(_STEP_TOKENS, 1), step.buffer(_STEP_TOKENS, self.input_size))
        return step


class PlainMtpLayer(MtpLayer):
    """DeepSeek-V3's kind. Its embedding, final norm and output may be the model's."""

    def __init__(
        self,
        config: ModelConfig,
        mixer: MixerConfig,
        tensors: Tensors,
        context: int,
        layout: CacheLayout,
    ) -> None:
        super().__init__(config, config.width)
        index = len(config.mixers)
        own = tensors.of_layer(index)
        if own.present("nextn.embed_tokens"):
            self._embedding = own.matrix("nextn.embed_tokens")
        else:
            self._embedding = tensors.matrix("token_embd")
        self._embedding_norm = own.norm("nextn.enorm")
        self._hidden_norm = own.norm("nextn.hnorm")
        self._projection = own.linear("nextn.eh_proj")
        rope_of = partial(Rope, context=context)
        self._layer = Layer(config, own, build_mixer(mixer, index, own, rope_of, layout))
        if own.present("nextn.shared_head_norm"):
            self._final_norm = own.norm("nextn.shared_head_norm")
        else:
            self._final_norm = tensors.norm("output_norm")
        if own.present("nextn.shared_head_head"):
            self._output = own.linear("nextn.shared_head_head")
        else:
            self._output = output_linear(tensors)

    def record(self, step: Recorder, inputs: Inputs, previous: Floats) -> tuple[Floats, Floats]:
        count, width = previous.shape
        hidden = step.embed(self._embedding, inputs.ids)
        with step.temporaries():
            joined = step.buffer(count, 2 * width)
            step.add(Normalize(hidden, self._embedding_norm, joined[:, :width]))
            step.add(Normalize(previous, self._hidden_norm, joined[:, width:]))
            step.add(Matmul(self._projection, joined, hidden))
        logits = step.buffer(len(inputs.wanted_rows), self.config.vocabulary, dtype=np.float32)
        layer = self._layer
        with step.temporaries():
            mixed = layer.mixer.mix(step, inputs.tokens, hidden, layer.mixer_norm)
            if not len(logits):
                return hidden[:0], logits
            hidden = inputs.keep_wanted(step, hidden)
            layer.add_mixed(step, hidden, inputs.keep_wanted(step, mixed))
        with step.temporaries():
            layer.add_feed_forward(step, hidden, None)
        step.add(Normalize(hidden, self._final_norm, hidden))
        step.add(Matmul(self._output, hidden, logits))
        return hidden, logits


class Prediction(NamedTuple):
    """`hidden` has one row. It stands in for the model's own at the next position."""

    hidden: Floats
    logits: Floats


class _RecordedStep(NamedTuple):
    inputs: Inputs
    program: Program
    previous: Floats
    hidden: Floats
    logits: Floats


class Mtp:
    """Runs an `MtpLayer`. At a position, it takes the hidden state there and the next token.

    Its KV cache lies in a sequence's pages, but it leaves the sequence's length as it is.
    """

    def __init__(self, layer: MtpLayer, backend: OperatorBackend) -> None:
        self._layer = layer
        self._backend = backend
        nbytes = layer.dry_run(backend.dtype).peak_bytes
        self._scratch = backend.memory.array([nbytes], np.uint8, "the MTP layer's activations")
        self._steps: Recent[_RecordedStep] = Recent(_KEPT_STEPS)

    def take_in(self, sequence: Sequence, start: int, tokens: list[int], hidden: Floats) -> None:
        """Fill its KV cache at the positions from `start` on."""
        for piece in pieces_of(len(tokens), _STEP_TOKENS):
            rows = slice(piece.start, piece.stop)
            self._run(sequence, start + piece.start, tokens[rows], hidden[rows], wanted=0)

    def predict(
        self, sequence: Sequence, start: int, tokens: list[int], hidden: Floats
    ) -> Prediction:
        """Like `take_in`, with the logits of the token that follows the last of these."""
        early = max(len(tokens) - _STEP_TOKENS, 0)
        self.take_in(sequence, start, tokens[:early], hidden[:early])
        step = self._run(sequence, start + early, tokens[early:], hidden[early:], wanted=1)
        read = self._backend.memory.read
        return Prediction(read(step.hidden).astype(np.float32), read(step.logits)[0].copy())

    def _run(
        self, sequence: Sequence, start: int, tokens: list[int], hidden: Floats, wanted: int
    ) -> _RecordedStep:
        count = len(tokens)
        if start + count > len(sequence.tokens):
            sequence.reserve(start + count - len(sequence.tokens))
        step = self._steps.get((count, wanted), partial(self._record, count, wanted))
        self._backend.memory.write(step.previous, hidden)
        step.inputs.fill(tokens, [(sequence.memory, range(start, start + count))], [wanted])
        try:
            step.program.run()
        finally:
            step.inputs.forget_sequences()
        return step

    def _record(self, count: int, wanted: int) -> _RecordedStep:
        recorder = Recorder(self._scratch, self._backend.dtype)
        inputs = Inputs(count, wanted)
        previous = recorder.buffer(count, self._layer.input_size)
        hidden, logits = self._layer.record(recorder, inputs, previous)
        program = self._backend.prepare(recorder.operators, count, inputs.arrays)
        return _RecordedStep(inputs, program, previous, hidden, logits)
