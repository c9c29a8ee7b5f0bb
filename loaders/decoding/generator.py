"""`qpack.hf.Generator`: text from a Decoder, as a stream."""

import sys
import threading
import time
from collections.abc import Collection, Iterator, Sequence
from typing import Any, Literal, Self

from qpack.format_spec.base.errors import QpackError, UsageError, bad_value, option, warn
from qpack.loaders.core.arrays import describe
from qpack.loaders.models.tokenizer.interface import Tokenizer
from qpack.loaders.models.tokenizer.wrapped import WrappedTokenizer
from .decoder import Decoder
from .prompts import Messages, Prompt, encode_prompt, warn_unless_switchable
from .reasoning import Markers, ReplyText, Separator
from .sampling import choose_sampling, is_count
from .text_stream import UntilStop, stream_text

StopReason = Literal["end of text", "stop text", "token limit", "context length"]


class Reply(Iterator[str]):
    """The answer's text, piece by piece. Its attributes describe what has been generated so far."""

    def __init__(
        self,
        tokenizer: Tokenizer,
        prompt: Prompt,
        tokens: Iterator[int],
        count: int,
        stop_tokens: Collection[int],
        stops: Sequence[str],
    ) -> None:
        self.tokens: list[int] = []
        self.seconds: list[float] = []
        self._said: list[ReplyText] = []
        self._count, self._stop_tokens = count, stop_tokens
        self._markers = None if prompt.chat is None else Markers.of(tokenizer)
        controls = self._markers.controls if self._markers else {}
        texts = stream_text(tokenizer, prompt.ids, self._timed(tokens), controls)
        self._texts = UntilStop(texts, stops)
        self._pieces: Iterator[ReplyText] = map(ReplyText, self._texts)
        if self._markers:
            self._pieces = Separator(self._markers, prompt.chat or "").separate(self._texts)

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> str:
        return next(piece.text for piece in self.pieces() if not piece.is_reasoning)

    def pieces(self) -> Iterator[ReplyText]:
        """The reasoning too, as pairs of a text and whether it is reasoning."""
        for piece in self._pieces:
            self._said.append(piece)
            yield piece

    @property
    def text(self) -> str:
        return "".join(piece.text for piece in self._said if not piece.is_reasoning)

    @property
    def reasoning(self) -> str:
        return "".join(piece.text for piece in self._said if piece.is_reasoning).rstrip()

    @property
    def message(self) -> dict[str, Any]:
        """The reply as a message for the next turn, with reasoning where the template wants it."""
        if self._markers is None:
            return {"role": "assistant", "content": self.text}
        return self._markers.message(self.reasoning, self.text)

    @property
    def stopped_by(self) -> StopReason:
        """Why a finished reply ended."""
        if self._texts.has_stopped:
            return "stop text"
        if self.tokens and self.tokens[-1] in self._stop_tokens:
            return "end of text"
        return "token limit" if len(self.tokens) == self._count else "context length"

    @property
    def tokens_per_second(self) -> float | None:
        """Without the first token, which is prefill's, and the time that the caller takes."""
        return len(later) / sum(later) if (later := self.seconds[1:]) else None

    def _timed(self, tokens: Iterator[int]) -> Iterator[int]:
        asked = time.perf_counter()
        for token in tokens:
            self.seconds.append(time.perf_counter() - asked)
            self.tokens.append(token)
            if token not in self._stop_tokens:
                yield token
            asked = time.perf_counter()


class Generator:
    """Generates text from a model of `from_pretrained`, with the decoder of `qpack generate`.

    `context` is the most tokens that a prompt and its reply may have: by default, the model's
    limit. The KV cache grows as needed. With `keep_cache`, a call prefills only what its prompt
    does not share with the previous prompt and reply.
    """

    def __init__(
        self, model: Any, tokenizer: Any, *, context: int | None = None, keep_cache: bool = True
    ) -> None:
        self._model, self._tokenizer, self._keeps_cache = _unwrapped(model), tokenizer, keep_cache
        self.context = context_for(self._model, context)
        self._decoder: Decoder | None = None
        self._built_for: object = None
        self._lock, self._latest = threading.Lock(), object()
        self._has_checked_switch = False

    def stream(
        self,
        prompt: str | Messages | Prompt,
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
    ) -> Reply:
        """Continue a text, or answer a list of chat messages. Returns an iterator of text.

        It ends at a stop token, before a `stop` string, after `max_new_tokens` or when the context
        is full. `think` sets the chat template's switch for reasoning. Sampling options default to
        the model's `generation_config`. A new call ends the previous call's stream.
        """
        stops = [stop] if isinstance(stop, str) else stop
        if not (isinstance(stops, Sequence) and all(one and isinstance(one, str) for one in stops)):
            raise bad_value("stop", stop, "a string that is not empty, or a list of them")
        if not is_count(count := sys.maxsize if max_new_tokens is None else max_new_tokens):
            raise bad_value("max_new_tokens", max_new_tokens, "a whole number from 0")
        config = self._model.generation_config
        rules = {"temperature": temperature, "top_k": top_k, "top_p": top_p, "min_p": min_p}
        sampling = choose_sampling(config, do_sample, repetition_penalty, seed, **rules)
        tokenizer = WrappedTokenizer(self._tokenizer)
        if think is not None and not (self._has_checked_switch or isinstance(prompt, str)):
            self._has_checked_switch = True
            warn_unless_switchable(tokenizer, think)
        if not isinstance(prompt, Prompt):
            prompt = encode_prompt(tokenizer, prompt, self.context, think)
        eos = config.eos_token_id
        stop_tokens = list(eos) if isinstance(eos, Sequence) else [eos]
        with self._lock:
            self._latest = call = object()
            decoder = self._current_decoder()
            decoder.sample_by(sampling)
            tokens = self._until_replaced(call, decoder.generate(prompt.ids, count, stop_tokens))
        return Reply(tokenizer, prompt, tokens, count, stop_tokens, stops)

    @property
    def _replays_graph(self) -> bool:
        return self._decoder is not None and self._decoder.replays_graph

    def _current_decoder(self) -> Decoder:
        """The decoder, made again if its steps or its KV cache no longer fit the model."""
        if self._built_for != (state := _state_of(self._model)):
            self._decoder = None
        if self._decoder is None:
            self._decoder = Decoder(self._model, self.context, remembers=self._keeps_cache)
            self._built_for = state
        return self._decoder

    def _until_replaced(self, call: object, tokens: Iterator[int]) -> Iterator[int]:
        while True:
            with self._lock:
                if call is not self._latest:
                    raise QpackError("a later call has ended this stream; use a Generator for each")
                token = next(tokens, None)
            if token is None:
                return
            yield token


def context_for(model: Any, asked: int | None) -> int:
    most: int = model.config.max_position_embeddings
    if asked is None:
        return most
    if not is_count(asked) or asked < 2:
        raise bad_value("context", asked, "a whole number from 2")
    if asked > most:
        warn(f"{option('context', asked)} is more than the model has, so the context is {most:,}")
    return min(asked, most)


def _unwrapped(model: Any) -> Any:
    """The model inside any PeftModel. It has the adapter's layers."""
    if not hasattr(model, "qpack_architecture"):
        raise UsageError(f"model is {describe(model)}; it must come from qpack.hf.from_pretrained")
    if not hasattr(model, "get_base_model"):
        return model
    if model.active_peft_config.is_prompt_learning:
        raise UsageError("a Generator cannot add an adapter's virtual tokens; use model.generate")
    return model.get_base_model()


def _state_of(model: Any) -> object:
    """A value that changes with the model's dtype, hooks and adapters, and as they are trained."""
    settings = ("_active_adapter", "_disable_adapters", "scaling")
    modules = [
        (type(one), *one._forward_hooks, *one._forward_pre_hooks, *map(vars(one).get, settings))
        for one in model.modules()
    ]
    values = [(id(one), one.is_inference() or one._version) for one in model.parameters()]
    return repr((model.dtype, model.generation_config.suppress_tokens, modules, values))
