"""What `LLM` and `qpack.hf.Generator` share: from a call's arguments to its `Reply`."""

import sys
import threading
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence

from qpack.format_spec.base.errors import QpackError, bad_value, option, warn
from qpack.format_spec.base.workers import Progress
from .generation_settings import GenerationSettings
from .memory_errors import explaining_memory_errors
from .reply import Reply
from .request import Request
from .sampling.sampler import Sampler, choose_sampling, is_count
from .text.prompts import Messages, Prompt, check_prompt, encode_prompt, warn_unless_switchable


class TextGenerator(ABC):
    """Threads that share one take turns, a token at a time."""

    def __init__(self, context: int) -> None:
        self.context = context
        self._lock = threading.RLock()
        self._has_checked_switch = False

    @abstractmethod
    def _settings(self) -> GenerationSettings: ...

    @abstractmethod
    def _tokens(self, request: Request) -> Iterator[int]: ...

    def stream(
        self,
        prompt: str | Messages | Sequence[int] | Prompt,
        max_new_tokens: int | None = None,
        *,
        stop: str | Sequence[str] = (),
        think: bool | None = None,
        do_sample: bool | None = None,
        temperature: float | None = None,
        top_k: int | None = None,
        top_p: float | None = None,
        min_p: float | None = None,
        repetition_penalty: float | None = None,
        seed: int | None = None,
        progress: Progress | None = None,
    ) -> Reply:
        """Continue a text or a list of token ids, or answer chat messages, as an iterator of text.

        It ends at a stop token, before a `stop` string, after `max_new_tokens` or when the context
        is full. `think` sets the chat template's switch for reasoning. Sampling options default to
        the model's. `progress` is called during prefill, with the tokens done and their total.
        """
        stops = _stop_texts(stop)
        count = sys.maxsize if max_new_tokens is None else max_new_tokens
        if not is_count(count):
            raise bad_value("max_new_tokens", max_new_tokens, "a whole number from 0")
        if not (progress is None or callable(progress)):
            raise bad_value("progress", progress, "a function")
        settings = self._settings()
        rules = {"temperature": temperature, "top_k": top_k, "top_p": top_p, "min_p": min_p}
        sampling = choose_sampling(settings.sampling, do_sample, repetition_penalty, seed, **rules)
        if not isinstance(prompt, Prompt):
            prompt = encode_prompt(settings.tokenizer, prompt, self.context, think)
        if think is not None and prompt.chat is not None and not self._has_checked_switch:
            self._has_checked_switch = True
            warn_unless_switchable(settings.tokenizer, think)
        check_prompt(prompt.ids, self.context, settings.vocabulary)
        request = Request(
            prompt=list(prompt.ids),
            count=min(int(count), self.context - len(prompt.ids)),
            sampler=Sampler(sampling, prompt.ids, settings.suppressed),
            stop_tokens=settings.stop_tokens,
            progress=progress,
        )
        with self._lock, explaining_memory_errors():
            tokens = self._in_turn(self._tokens(request))
        return Reply(settings.tokenizer, prompt, request, tokens, count, stops)

    def _in_turn(self, tokens: Iterator[int]) -> Iterator[int]:
        while True:
            with self._lock, explaining_memory_errors():
                token = next(tokens, None)
            if token is None:
                return
            yield token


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


def context_for(most: int, asked: int | None) -> int:
    """The context of a model that allows `most` tokens."""
    if asked is None:
        return most
    if not is_count(asked) or asked < 2:
        raise bad_value("context", asked, "a whole number from 2")
    if asked > most:
        warn(f"{option('context', asked)} is more than the model has, so the context is {most:,}")
    return min(int(asked), most)


def _stop_texts(stop: str | Sequence[str]) -> Sequence[str]:
    texts = [stop] if isinstance(stop, str) else stop
    if not (isinstance(texts, Sequence) and all(isinstance(text, str) and text for text in texts)):
        raise bad_value("stop", stop, "a string that is not empty, or a list of them")
    return texts
