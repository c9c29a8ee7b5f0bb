"""`Engine`: a loaded model, which runs steps on batches of sequences."""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from qpack.format_spec.base.errors import UsageError
from qpack.format_spec.base.workers import Progress
from qpack.loaders.cpu.program import CpuOperators, cache_dtype
from qpack.loaders.models.header import Header
from qpack.loaders.models.model_config import ModelConfig
from qpack.loaders.operators.base import Floats, Program, aligned_zeros
from .caches import CacheLayout, Sequence
from .decoder import Decoder, Inputs
from .output_layer import OutputLayer
from .recorder import Recorder
from .tensors import Tensors

# A longer prompt runs in chunks, so that the memory for activations does not grow with it.
MOST_STEP_TOKENS = 512
# Chunks are shorter if their activations would take more than this, or than that share of the
# weights if it is more.
_ACTIVATION_BYTES = 64 << 20
_ACTIVATION_SHARE = 0.01
# Steps of this many shapes stay recorded.
_KEPT_STEPS = 8


@dataclass(frozen=True)
class Feed:
    """Tokens to add to a sequence. The results of the last `wanted` of them are needed."""

    sequence: Sequence
    tokens: list[int]
    wanted: int = 1


@dataclass(frozen=True)
class _RecordedStep:
    inputs: Inputs
    program: Program
    hidden: Floats


class Engine:
    """Runs in one thread at a time. No sequence may be longer than `context`.

    `options` are those of `qpack.load`, whose result is `weights`.
    """

    def __init__(self, header: Header, config: ModelConfig, context: int, **options: Any) -> None:
        self.config = config
        self.context = context
        self.tensors = Tensors.load(header, config.tensors, config.norm_epsilon, **options)
        self.weights = self.tensors.model
        with ExitStack() as unless_built:
            unless_built.callback(self.weights.close)
            self.cache_layout = CacheLayout(cache_dtype(self.weights))
            self._decoder = Decoder(config, self.tensors, context, self.cache_layout)
            self._backend = CpuOperators(self.weights, self.cache_layout.layers.values())
            self.output_layer = OutputLayer(config, self.tensors, self._backend)
            self.step_tokens, scratch_bytes = self._plan_steps()
            self._scratch = aligned_zeros([scratch_bytes], np.uint8)
            unless_built.pop_all()
        self._steps: dict[tuple[int, int], _RecordedStep] = {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Free the weights. Later steps raise."""
        self.weights.close()
        self._steps = {}

    def new_sequence(self) -> Sequence:
        return Sequence(self.cache_layout)

    def logits(self, feeds: Iterable[Feed], progress: Progress | None = None) -> Floats:
        """The wanted tokens' logits, in the order of the feeds. They are not checked for NaN."""
        return self.output_layer.logits(self.hidden_states(feeds, progress))

    def hidden_states(self, feeds: Iterable[Feed], progress: Progress | None = None) -> Floats:
        """Add the tokens to their sequences, and return what the output layer takes.

        They share steps of at most `step_tokens`. `progress` gets the tokens done, and the total.
        """
        feeds = list(feeds)
        self._check(feeds)
        total = sum(len(feed.tokens) for feed in feeds)
        hidden = np.empty((sum(feed.wanted for feed in feeds), self.config.width), np.float32)
        rows = 0
        for index, batch in enumerate(_cut_into_steps(feeds, self.step_tokens)):
            if progress:
                progress(index * self.step_tokens, total)
            found = self._step(batch)
            hidden[rows : rows + len(found)] = found
            rows += len(found)
        if progress:
            progress(total, total)
        return hidden

    def _check(self, feeds: list[Feed]) -> None:
        """The kernels trust their ids and positions."""
        if len({id(feed.sequence) for feed in feeds}) < len(feeds):
            raise UsageError("a batch may have each sequence only once")
        for feed in feeds:
            if not 0 <= feed.wanted <= len(feed.tokens):
                raise UsageError(f"{len(feed.tokens)} tokens have no {feed.wanted} results")
            length = len(feed.sequence.tokens) + len(feed.tokens)
            if length > self.context:
                raise UsageError(f"{length:,} tokens do not fit a context of {self.context:,}")
            for token in feed.tokens:
                if not 0 <= token < self.config.vocabulary:
                    vocabulary = self.config.vocabulary
                    raise UsageError(f"the model has {vocabulary:,} tokens, so no token {token}")

    def _step(self, feeds: list[Feed]) -> Floats:
        """Run one step. Its result lasts until the next."""
        count = sum(len(feed.tokens) for feed in feeds)
        step = self._recorded(count, sum(feed.wanted for feed in feeds))
        runs = []
        wanted_runs = []
        wanted_rows: list[int] = []
        end = 0
        for feed in feeds:
            positions = feed.sequence.begin_step(len(feed.tokens))
            runs.append((feed.sequence.memory, positions))
            wanted_runs.append((feed.sequence.memory, positions[len(positions) - feed.wanted :]))
            end += len(feed.tokens)
            wanted_rows += range(end - feed.wanted, end)
        inputs = step.inputs
        inputs.ids[:] = [token for feed in feeds for token in feed.tokens]
        inputs.wanted_rows[:] = wanted_rows
        inputs.tokens.fill(runs)
        inputs.positions[:] = inputs.tokens.batch.positions
        if inputs.wanted_tokens is not inputs.tokens:
            inputs.wanted_tokens.fill(wanted_runs)
        step.program.run()
        for feed in feeds:
            feed.sequence.end_step(feed.tokens)
        return step.hidden

    def _recorded(self, count: int, wanted: int) -> _RecordedStep:
        step = self._steps.pop((count, wanted), None)
        if step is None:
            recorder = Recorder(self._scratch)
            inputs = Inputs(count, wanted)
            hidden = self._decoder.record(recorder, inputs)
            step = _RecordedStep(inputs, self._backend.prepare(recorder.operators, count), hidden)
        if len(self._steps) == _KEPT_STEPS:
            least_recent = next(iter(self._steps))
            del self._steps[least_recent]
        self._steps[count, wanted] = step
        return step

    def _plan_steps(self) -> tuple[int, int]:
        """The most tokens in a step, and the bytes of their activations, by dry runs."""
        weight_bytes = sum(weight.nbytes for weight in self.weights.values())
        budget = max(_ACTIVATION_BYTES, _ACTIVATION_SHARE * weight_bytes)
        count = MOST_STEP_TOKENS
        while True:
            dry_run = Recorder(None)
            self._decoder.record(dry_run, Inputs(count, count))
            if dry_run.peak_bytes <= budget or count == 1:
                return count, dry_run.peak_bytes
            count //= 2


def _cut_into_steps(feeds: list[Feed], most: int) -> Iterator[list[Feed]]:
    """Batches of `most` tokens, but for the last. A feed that does not fit goes on in the next."""
    batch = []
    room = most
    for feed in feeds:
        start = 0
        while start < len(feed.tokens):
            end = min(start + room, len(feed.tokens))
            first_wanted = max(len(feed.tokens) - feed.wanted, start)
            batch.append(Feed(feed.sequence, feed.tokens[start:end], max(end - first_wanted, 0)))
            room -= end - start
            start = end
            if not room:
                yield batch
                batch = []
                room = most
    if batch:
        yield batch
