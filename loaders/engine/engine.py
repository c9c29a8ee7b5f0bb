"""`Engine`: a loaded model, which runs steps on batches of sequences."""

from collections.abc import Callable, Collection, Generator, Iterable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import cache, partial
from itertools import accumulate
from typing import Literal, NamedTuple, Self, TypeAlias, Unpack

import numpy as np
from numpy.typing import NDArray

from qpack.format_spec.base.errors import UsageError
from qpack.format_spec.base.workers import Progress
from qpack.loaders.core.recent import Recent
from qpack.loaders.load import LoadOptions, for_side_file
from qpack.loaders.lora.adapter import Adapter
from qpack.loaders.lora.weights import AdapterWeights
from qpack.loaders.models.header import Header
from qpack.loaders.models.model_config import ModelConfig
from qpack.loaders.models.mtp import MtpConfig
from qpack.loaders.operators.base import Floats, Program
from qpack.loaders.operators.elementwise import Argmax, Pointwise
from .caches import CacheLayout, Sequence
from .dry_run import largest_step
from .inputs import Inputs
from .mtp import Mtp
from .not_finite import NotFiniteError, not_finite
from .output_layer import OutputLayer
from .processors import backend_for, settings_for
from .recorder import Recorder
from .residuals.build import build_decoder, build_mtp_layer
from .rollback import MOST_DRAFT_STEP_TOKENS, Rollback
from .tensors import Tensors

# Steps of this many shapes stay recorded. Batches and drafts make many short ones that come again,
# while a long one has large inputs, and takes far longer to run than to record.
_KEPT_SHORT_STEPS = 48
_KEPT_LONG_STEPS = 4
_SHORT_STEP_TOKENS = 128
# Where a step ends. One that ends with a token also starts from the token that the last one chose.
_Result: TypeAlias = Literal["hidden states", "MTP input", "logits", "token"]


@dataclass(frozen=True)
class Feed:
    """Tokens to add to a sequence. The results of the last `wanted` of them are needed.

    `Engine.rollback` can take any of the last `drafted` back, until the next step.
    """

    sequence: Sequence
    tokens: list[int]
    wanted: int = 1
    drafted: int = 0

    @property
    def draft(self) -> list[int]:
        return self.tokens[len(self.tokens) - self.drafted :]

    def with_draft(self, draft: list[int]) -> "Feed":
        return Feed(self.sequence, self.tokens + draft, self.wanted + len(draft), len(draft))


class Results(NamedTuple):
    """The logits of a feed's wanted tokens, and perhaps the MTP layer's input for every token."""

    logits: Floats
    hidden: Floats | None


class Choice(NamedTuple):
    """The likeliest token, and its logit. That is NaN if any logit is."""

    token: int
    logit: float


class _StepShape(NamedTuple):
    tokens: int
    wanted: int
    result: _Result
    saves_inputs: bool


@dataclass(frozen=True)
class _RecordedStep:
    inputs: Inputs
    program: Program
    result: Floats


class Engine:
    """Runs in one thread at a time. No sequence may be longer than `context`.

    `device` and `options` are those of `qpack.load`, whose result is `weights`. `dtype` is that of
    the activations and the KV cache on a GPU. Given `mtp`, it loads that layer too, which
    runs without the adapter `lora`.
    """

    def __init__(
        self,
        header: Header,
        config: ModelConfig,
        context: int,
        device: object = "cpu",
        dtype: object = None,
        mtp: MtpConfig | None = None,
        lora: Adapter | None = None,
        **options: Unpack[LoadOptions],
    ) -> None:
        self.config = config
        self.context = context
        names = config.tensors
        if mtp is not None and mtp.is_in(header):
            names += mtp.tensors
        self.weights, self.tensors = Tensors.load(
            header, names, config.norm_epsilon, device, **options
        )
        with ExitStack() as opened:
            opened.callback(self.weights.close)
            if mtp is not None and not mtp.is_in(header):
                self._load_side_file(mtp, device, options, opened)
            settings = settings_for(header, self.weights, dtype)
            self.dtype = settings.dtype
            self.cache_layout = CacheLayout(settings.cache_dtype)
            adapter = None
            if lora is not None:
                adapter = AdapterWeights(lora, settings.cache_dtype, config.expert_gate)
                opened.callback(adapter.close)
            adapted = replace(self.tensors, adapter=adapter)
            self._decoder = build_decoder(config, adapted, context, self.cache_layout)
            mtp_layer = None
            if mtp is not None:
                mtp_layer = build_mtp_layer(
                    config, mtp.mixer, self.tensors, context, self.cache_layout
                )
            caches = self.cache_layout.layers.values()
            self.backend = backend_for(self.weights, self.dtype, caches, context)
            opened.callback(self.backend.close)
            self.output_layer = OutputLayer(config, adapted, self.backend)
            if adapter is not None:
                adapter.load(device, options)
            weight_bytes = sum(weight.nbytes for weight in self.tensors.weights.values())
            largest = largest_step(self._decoder, settings, weight_bytes, context)
            self.step_tokens = largest.tokens
            self._reads_tables = bool(largest.inputs.table_rows)
            self._memory = self.backend.memory
            scratch_bytes = largest.recorder.peak_bytes
            self._scratch = self._memory.array([scratch_bytes], np.uint8, "the activations")
            # A token's id and then its logit, side by side so that one copy fetches both.
            self._choice = self._memory.array([2], np.int64, "the chosen token")
            self._penalties = self._memory.array([1, config.vocabulary], np.float32, "the logits")
            self.mtp = None if mtp_layer is None else Mtp(mtp_layer, self.backend)
            self.rollback = Rollback(
                self._decoder.recurrences, self.cache_layout, self.backend, self._scratch
            )
            self._opened = opened.pop_all()
        # The call of `greedy_choices` that those two buffers now belong to.
        self._chooser: object = None
        self._short_steps: Recent[_RecordedStep] = Recent(_KEPT_SHORT_STEPS)
        self._long_steps: Recent[_RecordedStep] = Recent(_KEPT_LONG_STEPS)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Free the weights, and on a GPU all sequences' caches. Later steps raise."""
        self._opened.close()
        self._short_steps.clear()
        self._long_steps.clear()
        self.rollback.clear()

    def new_sequence(self) -> Sequence:
        return Sequence(self.cache_layout, self._memory)

    def not_finite(self) -> NotFiniteError:
        """The error to raise for logits of this model that are not finite."""
        return not_finite(self.weights, self.dtype)

    def logits(self, feeds: Iterable[Feed], progress: Progress | None = None) -> Floats:
        """The wanted tokens' logits, in the order of the feeds. They are not checked for NaN."""
        feeds = list(feeds)
        if sum(feed.wanted for feed in feeds) > self.output_layer.rows_at_once:
            return self.output_layer.logits(self.hidden_states(feeds, progress))
        return self._results(feeds, "logits", self.config.vocabulary, progress)

    def hidden_states(self, feeds: Iterable[Feed], progress: Progress | None = None) -> Floats:
        """Add the tokens to their sequences, and return what the output layer takes.

        They share steps of at most `step_tokens`. `progress` gets the tokens done, and the total.
        """
        return self._results(list(feeds), "hidden states", self.config.width, progress)

    def step(self, feeds: list[Feed], with_hidden: bool = False) -> list[Results]:
        """Like `logits`, with each feed's apart."""
        wanted = [feed.wanted for feed in feeds]
        if not with_hidden:
            return [Results(logits, None) for logits in _split(self.logits(feeds), wanted)]
        whole = [replace(feed, wanted=len(feed.tokens)) for feed in feeds]
        hidden = self._results(whole, "MTP input", self._decoder.mtp_input_size, None)
        by_feed = _split(hidden, [len(feed.tokens) for feed in feeds])
        last = [rows[len(rows) - count :] for rows, count in zip(by_feed, wanted, strict=True)]
        logits = self.output_layer.logits(
            np.concatenate([hidden[:0], *last])[:, : self.config.width]
        )
        return list(map(Results, _split(logits, wanted), by_feed))

    def greedy_choices(
        self, sequence: Sequence, token: int, count: int, suppressed: Collection[int] = ()
    ) -> Generator[Choice, bool | None, None]:
        """Add `token` to the sequence, and then each of `count` choices but the last.

        No token in `suppressed` is chosen. A GPU starts on the next step before the host has this
        one's choice, so the sequence may hold a choice as soon as it is yielded. If it is sent
        True, the choice that it then yields is its last. A step that reads rows of a table from the
        file needs its token on the host, and so does not start early.
        """
        self._check_length(len(sequence.tokens) + count)
        self._check_ids([token])
        if not count:
            return
        chooser = object()
        looks_ahead = self.backend.looks_ahead and not self._reads_tables

        def continue_from(token: int) -> None:
            self._chooser = None
            self._memory.write(self._choice[:1], np.array([token]))
            self._suppress(suppressed)
            self._chooser = chooser

        continue_from(token)
        read = self._choose_later(sequence, token)
        sequence.end_step([token])
        for _ in range(count - 1):
            if not looks_ahead:
                stops = yield read()
            if self._chooser is not chooser:
                continue_from(read().token)
            read_next = self._choose_later(sequence, 0 if looks_ahead else read().token)
            sequence.end_step([read().token])
            if looks_ahead:
                stops = yield read()
            read = read_next
            if stops:
                break
        yield read()

    def _load_side_file(
        self, mtp: MtpConfig, device: object, options: LoadOptions, opened: ExitStack
    ) -> None:
        """Its copies of the embedding and the output layer are left out."""
        options = for_side_file(options)
        epsilon = self.config.norm_epsilon
        weights, tensors = Tensors.load(mtp.header, mtp.tensors, epsilon, device, **options)
        opened.callback(weights.close)
        self.tensors = replace(self.tensors, weights=self.tensors.weights | tensors.weights)

    def _suppress(self, tokens: Collection[int]) -> None:
        penalties = np.zeros(self._penalties.shape, np.float32)
        penalties[0, list(tokens)] = -np.inf
        self._memory.write(self._penalties, penalties)

    def _choose_later(self, sequence: Sequence, token: int) -> Callable[[], Choice]:
        """Begin a step on the token that was chosen last. Only tables need its id as `token`."""
        self._begin_step([Feed(sequence, [token])], "token")
        read = self._memory.read_later(self._choice)
        return cache(lambda: _as_choice(read()))

    def _results(
        self, feeds: list[Feed], result: _Result, size: int, progress: Progress | None
    ) -> Floats:
        self._check(feeds)
        total = sum(len(feed.tokens) for feed in feeds)
        results = np.empty((sum(feed.wanted for feed in feeds), size), np.float32)
        rows = 0
        for index, batch in enumerate(_cut_into_steps(feeds, self.step_tokens)):
            if progress:
                progress(index * self.step_tokens, total)
            buffer = self._begin_step(batch, result)
            for feed in batch:
                feed.sequence.end_step(feed.tokens)
            if len(buffer):
                results[rows : rows + len(buffer)] = self._memory.read(buffer)
                rows += len(buffer)
        if progress:
            progress(total, total)
        return results

    def _check(self, feeds: list[Feed]) -> None:
        """The kernels trust their ids and positions."""
        if len({id(feed.sequence) for feed in feeds}) < len(feeds):
            raise UsageError("a batch may have each sequence only once")
        most = min(MOST_DRAFT_STEP_TOKENS, self.step_tokens)
        if any(feed.drafted for feed in feeds) and sum(len(feed.tokens) for feed in feeds) > most:
            raise UsageError(f"a batch with drafts may have only {most} tokens")
        for feed in feeds:
            if not 0 <= feed.wanted <= len(feed.tokens):
                raise UsageError(f"{len(feed.tokens)} tokens have no {feed.wanted} results")
            self._check_length(len(feed.sequence.tokens) + len(feed.tokens))
            self._check_ids(feed.tokens)

    def _check_length(self, length: int) -> None:
        if length > self.context:
            raise UsageError(f"{length:,} tokens do not fit a context of {self.context:,}")

    def _check_ids(self, tokens: list[int]) -> None:
        vocabulary = self.config.vocabulary
        for token in tokens:
            if not 0 <= token < vocabulary:
                raise UsageError(f"the model has {vocabulary:,} tokens, so no token {token}")

    def _begin_step(self, feeds: list[Feed], result: _Result) -> Floats:
        """Run or queue one step, and return its result's buffer. The caller ends the step."""
        ids = [token for feed in feeds for token in feed.tokens]
        wanted = [feed.wanted for feed in feeds]
        saves_inputs = self._save_states(feeds)
        shape = _StepShape(len(ids), sum(wanted), result, saves_inputs)
        steps = self._short_steps if len(ids) <= _SHORT_STEP_TOKENS else self._long_steps
        step = steps.get(shape, partial(self._record, shape))
        for rows in step.inputs.table_rows:
            rows.fill((feed.sequence.tokens, feed.tokens) for feed in feeds)
        runs = [
            (feed.sequence.memory, feed.sequence.begin_step(len(feed.tokens))) for feed in feeds
        ]
        step.inputs.fill(ids, runs, wanted)
        try:
            step.program.run()
        finally:
            step.inputs.forget_sequences()
        return step.result

    def _save_states(self, feeds: list[Feed]) -> bool:
        """Whether some recurrent states will take in a draft, and so may have to go back."""
        first_rows = {}
        row = 0
        for feed in feeds:
            if feed.drafted and self.cache_layout.state_size:
                first_rows[feed.sequence] = row
            row += len(feed.tokens)
        self.rollback.save(first_rows)
        return bool(first_rows)

    def _record(self, shape: _StepShape) -> _RecordedStep:
        count, wanted, result, saves_inputs = shape
        recorder = Recorder(self._scratch, self.dtype)
        inputs = Inputs(count, wanted, self._choice[:1] if result == "token" else None)
        if saves_inputs:
            inputs.tokens.saved_inputs = self.rollback.inputs[:count]
        record = self._decoder.record_for_mtp if result == "MTP input" else self._decoder.record
        buffer = record(recorder, inputs)
        operators = recorder.operators
        if wanted and result in ("logits", "token"):
            output, buffer = self.output_layer.record(buffer)
            operators += output
        if result == "token":
            operators.append(Pointwise(buffer, buffer, residual=self._penalties))
            operators.append(Argmax(buffer, self._choice[:1], _logit_in(self._choice)))
        return _RecordedStep(inputs, self.backend.prepare(operators, count, inputs.arrays), buffer)


def _logit_in(choice: NDArray[np.int64]) -> Floats:
    return choice[1:].view(np.float32)[:1]


def _as_choice(numbers: NDArray[np.int64]) -> Choice:
    return Choice(int(numbers[0]), float(_logit_in(numbers)[0]))


def _split(rows: Floats, counts: list[int]) -> list[Floats]:
    ends = accumulate(counts)
    return [rows[end - count : end] for count, end in zip(counts, ends, strict=True)]


def _cut_into_steps(feeds: list[Feed], most: int) -> Iterator[list[Feed]]:
    """Batches of `most` tokens, but for the last. A feed that does not fit goes on in the next."""
    batch = []
    room = most
    for feed in feeds:
        start = 0
        while start < len(feed.tokens):
            end = min(start + room, len(feed.tokens))
            first_wanted = max(len(feed.tokens) - feed.wanted, start)
            wanted = max(end - first_wanted, 0)
            batch.append(Feed(feed.sequence, feed.tokens[start:end], wanted, feed.drafted))
            room -= end - start
            start = end
            if not room:
                yield batch
                batch = []
                room = most
    if batch:
        yield batch
