"""What `LLM` and `qpack.hf.Generator` share: from a call's arguments to its `Reply`."""

import sys
import threading
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, cast

from qpack.format_spec.base.errors import QpackError, bad_value
from qpack.format_spec.base.workers import Progress
from qpack.loaders.models.generation_keys import SamplingOptions
from .generation_settings import Defaults, GenerationSettings
from .memory_errors import explaining_memory_errors
from .reply import Reply
from .request import Request
from .sampling.options import choose_sampling, is_count, read_logit_bias
from .sampling.sampler import Constraint, Sampler
from .text.prompts import (
    Messages,
    Prompt,
    Tools,
    check_prompt,
    encode_prompt,
    warn_unless_switchable,
)
from .text.reasoning import ReasoningTracker

if TYPE_CHECKING:
    from .sampling.schema import SchemaVocabulary


class TextGenerator(ABC):
    """Threads that share one take turns, a token at a time."""

    def __init__(self, context: int) -> None:
        self.context = context
        self._lock = threading.RLock()
        self._has_checked_switch = False
        self._schema_lock = threading.Lock()
        self._schema_vocabulary: SchemaVocabulary | None = None

    @abstractmethod
    def _settings(self) -> GenerationSettings: ...

    @abstractmethod
    def _tokens(self, request: Request) -> Iterator[int]: ...

    def stream(
        self,
        prompt: str | Messages | Sequence[int] | Prompt,
        max_new_tokens: int | None = None,
        *,
        stop: str | Sequence[str] | None = (),
        think: bool | None = None,
        tools: Tools | None = None,
        chat_template_kwargs: Mapping[str, object] | None = None,
        schema: Mapping[str, object] | None = None,
        do_sample: bool | None = None,
        temperature: float | None = None,
        top_k: int | None = None,
        top_p: float | None = None,
        min_p: float | None = None,
        repetition_penalty: float | None = None,
        repeat_last_n: int | None = None,
        presence_penalty: float | None = None,
        frequency_penalty: float | None = None,
        logit_bias: Mapping[int, float] | Mapping[str, float] | None = None,
        logprobs: int | None = None,
        seed: int | None = None,
        progress: Progress | None = None,
        _defaults: Defaults | None = None,
    ) -> Reply:
        """Continue a text or a list of token ids, or answer chat messages, as an iterator of text.

        It ends at a stop token, before a `stop` string, after `max_new_tokens` or when the context
        is full. `think`, `tools` and `chat_template_kwargs` go to the chat template. A JSON
        `schema` holds the answer, after any reasoning. `logprobs` is how many of the likeliest
        tokens to report beside each chosen one. `progress` is called during prefill, with the
        tokens done and their total.

        Sampling options default to the model's. The repetition penalty covers the last
        `repeat_last_n` tokens, and the other two penalties and `logit_bias` are OpenAI's.
        """
        settings = self._settings()
        # The commands have defaults of their own.
        defaults = _defaults or settings.defaults
        stops = _stop_texts(stop) or defaults.stops
        count = max_new_tokens
        if count is None:
            count = defaults.max_new_tokens or sys.maxsize
        if not is_count(count):
            raise bad_value("max_new_tokens", max_new_tokens, "a whole number from 0")
        if not (logprobs is None or is_count(logprobs)):
            raise bad_value("logprobs", logprobs, "a whole number from 0")
        if not (progress is None or callable(progress)):
            raise bad_value("progress", progress, "a function")
        given = SamplingOptions(
            do_sample=do_sample,
            temperature=temperature,
            top_k=top_k,
            top_p=top_p,
            min_p=min_p,
            repetition_penalty=repetition_penalty,
            presence_penalty=presence_penalty,
            frequency_penalty=frequency_penalty,
            repeat_last_n=repeat_last_n,
            seed=seed,
        )
        biases = read_logit_bias(logit_bias, settings.vocabulary)
        sampling = choose_sampling(given, defaults.sampling, biases)
        if not isinstance(prompt, Prompt):
            if _starts_with_message(prompt):
                prompt = defaults.with_opening(cast(Messages, prompt))
            prompt = encode_prompt(
                settings.tokenizer, prompt, self.context, think, tools, chat_template_kwargs
            )
        if think is not None and prompt.chat is not None and not self._has_checked_switch:
            self._has_checked_switch = True
            warn_unless_switchable(settings.tokenizer, think)
        check_prompt(prompt.ids, self.context, settings.vocabulary)
        constraint = None if schema is None else self._constraint(schema, settings, prompt)
        request = Request(
            prompt=list(prompt.ids),
            count=min(int(count), self.context - len(prompt.ids)),
            sampler=Sampler(sampling, prompt.ids, settings.suppressed, logprobs, constraint),
            stop_tokens=settings.stop_tokens,
            progress=progress,
            system_tokens=prompt.system_tokens,
        )
        with self._lock, explaining_memory_errors():
            tokens = self._in_turn(self._tokens(request))
        try:
            return Reply(settings.tokenizer, prompt, request, tokens, count, stops)
        except BaseException:
            _close(tokens)
            raise

    def _constraint(
        self, schema: object, settings: GenerationSettings, prompt: Prompt
    ) -> Constraint:
        from .sampling.schema import SchemaConstraint, SchemaVocabulary, grammar_of

        grammar = grammar_of(schema)
        with self._schema_lock:
            vocabulary = self._schema_vocabulary
            # transformers can resize a model's embedding.
            if vocabulary is None or vocabulary.rows != settings.vocabulary:
                vocabulary = SchemaVocabulary(settings.tokenizer, settings.vocabulary)
                self._schema_vocabulary = vocabulary
        reasoning = ReasoningTracker(settings.tokenizer, prompt)
        return SchemaConstraint(vocabulary, grammar, reasoning, settings.stop_tokens)

    def _in_turn(self, tokens: Iterator[int]) -> Iterator[int]:
        return _LockedTokens(tokens, self._lock)


class _LockedTokens(Iterator[int]):
    """Takes each token under a lock. Unlike a generator, it passes `close` on before it starts."""

    def __init__(self, tokens: Iterator[int], lock: "threading.RLock") -> None:
        self._tokens = tokens
        self._lock = lock

    def __next__(self) -> int:
        with self._lock, explaining_memory_errors():
            token = next(self._tokens, None)
        if token is None:
            raise StopIteration
        return token

    def close(self) -> None:
        with self._lock:
            _close(self._tokens)


class LatestStream:
    """For a model with a single KV cache, in which each new stream ends the one before it."""

    def __init__(self) -> None:
        self._latest = object()

    def begin(self, tokens: Iterator[int]) -> Iterator[int]:
        self._latest = object()
        return self._until_replaced(self._latest, tokens)

    def _until_replaced(self, call: object, tokens: Iterator[int]) -> Iterator[int]:
        while call is self._latest:
            token = next(tokens, None)
            if token is None:
                return
            yield token
        raise QpackError("a later call has ended this stream; read each before starting the next")


def _close(tokens: Iterator[int]) -> None:
    if hasattr(tokens, "close"):
        tokens.close()


def _starts_with_message(prompt: object) -> bool:
    return isinstance(prompt, Sequence) and len(prompt) > 0 and isinstance(prompt[0], Mapping)


def _stop_texts(stop: str | Sequence[str] | None) -> Sequence[str]:
    if stop is None:
        return ()
    texts = [stop] if isinstance(stop, str) else stop
    if not (isinstance(texts, Sequence) and all(isinstance(text, str) and text for text in texts)):
        raise bad_value("stop", stop, "a string that is not empty, or a list of them")
    return texts
