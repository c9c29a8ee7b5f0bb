"""Writes a request's deltas as vLLM would: as one body, or as the chunks of a stream."""

import secrets
import time
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Iterator

from qpack.loaders.decoding.sampling.sampler import TokenLogprobs
from .choices import Choice, Delta
from .parameters import ChatParameters, CompletionParameters, Parameters, StreamOptions
from .served_model import ServedModel

Json = dict[str, object]

# JSON has no minus infinity.
_LEAST_LOGPROB = -9999.0


class Writer(ABC):
    id_prefix: str
    whole_object: str
    chunk_object: str

    def __init__(
        self, model: ServedModel, asked: Parameters, choices: list[Choice], has_logprobs: bool
    ) -> None:
        self.choices = choices
        self.is_streamed = asked.stream
        self._choices_per_prompt = asked.n
        self._returns_ids = asked.return_token_ids
        self._names_tokens_by_id = asked.return_tokens_as_token_ids
        self._stream_options = asked.stream_options or StreamOptions()
        self._has_logprobs = has_logprobs
        self._spellings = model.spellings if has_logprobs else []
        self._header: Json = {
            "id": f"{self.id_prefix}-{secrets.token_hex(8)}",
            "object": self.chunk_object if asked.stream else self.whole_object,
            "created": int(time.time()),
            "model": model.names[0],
        }
        # Each of these is by the index of a choice that has begun.
        self._generated_tokens: Counter[int] = Counter()
        self._cached_tokens: dict[int, int] = {}

    @abstractmethod
    def _whole_choice(self, delta: Delta) -> Json: ...

    @abstractmethod
    def _chunks_of(self, delta: Delta, is_first: bool) -> Iterator[Json]: ...

    def whole(self, deltas: list[Delta]) -> Json:
        """Each choice has one delta."""
        for delta in deltas:
            self._count(delta)
        in_order = sorted(deltas, key=lambda delta: delta.index)
        return self._header | {
            "choices": [self._whole_choice(delta) for delta in in_order],
            "service_tier": None,
            "system_fingerprint": None,
            "usage": self._usage(self.choices),
        }

    def chunks(self, delta: Delta) -> Iterator[Json]:
        is_first = delta.index not in self._cached_tokens
        self._count(delta)
        options = self._stream_options
        for chunk in self._chunks_of(delta, is_first):
            if options.include_usage and options.continuous_usage_stats:
                chunk["usage"] = self._usage([self.choices[delta.index]])
            yield chunk

    def last_chunks(self) -> Iterator[Json]:
        if self._stream_options.include_usage:
            yield self._header | {"choices": [], "usage": self._usage(self.choices)}

    def _count(self, delta: Delta) -> None:
        self._generated_tokens[delta.index] += len(delta.tokens)
        self._cached_tokens[delta.index] = delta.cached_tokens

    def _usage(self, choices: list[Choice]) -> Json:
        """A prompt counts once, and so does what its choices reuse from each other."""
        prompt_tokens = 0
        cached_tokens = 0
        for start in range(0, len(choices), self._choices_per_prompt):
            siblings = choices[start : start + self._choices_per_prompt]
            prompt_tokens += len(siblings[0].prompt)
            cached_tokens += min(self._cached_tokens[choice.index] for choice in siblings)
        completion_tokens = sum(self._generated_tokens[choice.index] for choice in choices)
        return {
            "prompt_tokens": prompt_tokens,
            "total_tokens": prompt_tokens + completion_tokens,
            "completion_tokens": completion_tokens,
            "prompt_tokens_details": {"cached_tokens": cached_tokens},
        }

    def _choice(self, delta: Delta, logprobs: Json | None, /, **content: object) -> Json:
        return {
            "index": delta.index,
            **content,
            "logprobs": logprobs,
            "finish_reason": delta.finish_reason,
            "stop_reason": delta.stop_reason,
            "token_ids": delta.tokens if self._returns_ids else None,
        }

    def _prompt_ids(self, index: int) -> Json:
        return {"prompt_token_ids": self.choices[index].prompt if self._returns_ids else None}

    def _is_worth_a_chunk(self, delta: Delta) -> bool:
        """Whether it is, even with no text."""
        return bool(delta.finish_reason or self._has_logprobs or self._returns_ids)

    def _token_text(self, token: int) -> str:
        if self._names_tokens_by_id:
            return f"token_id:{token}"
        return self._spellings[token].decode(errors="replace")


class ChatWriter(Writer):
    id_prefix = "chatcmpl"
    whole_object = "chat.completion"
    chunk_object = "chat.completion.chunk"

    def __init__(self, model: ServedModel, asked: ChatParameters) -> None:
        super().__init__(model, asked, model.chat_choices(asked), asked.logprobs)
        self._shows_reasoning = asked.include_reasoning
        self._streamed_calls: Counter[int] = Counter()

    def whole(self, deltas: list[Delta]) -> Json:
        return super().whole(deltas) | self._prompt_ids(0)

    def _whole_choice(self, delta: Delta) -> Json:
        reasoning = delta.reasoning.rstrip() if self._shows_reasoning else ""
        has_only_other_parts = not delta.text and (delta.tool_calls or delta.reasoning)
        message: Json = {
            "role": "assistant",
            "content": None if has_only_other_parts else delta.text,
            "refusal": None,
            "audio": None,
            "function_call": None,
            "reasoning": reasoning or None,
        }
        if delta.tool_calls:
            message["tool_calls"] = delta.tool_calls
        return self._choice(delta, self._logprobs(delta), message=message)

    def _chunks_of(self, delta: Delta, is_first: bool) -> Iterator[Json]:
        if is_first:
            opening = {"role": "assistant", "content": ""}
            choice = self._choice(Delta(delta.index), None, delta=opening)
            yield self._header | {"choices": [choice]} | self._prompt_ids(0)
        parts: Json = {}
        if delta.reasoning and self._shows_reasoning:
            parts["reasoning"] = delta.reasoning
        if delta.text:
            parts["content"] = delta.text
        if delta.tool_calls:
            numbered = enumerate(delta.tool_calls, self._streamed_calls[delta.index])
            parts["tool_calls"] = [{**call, "index": number} for number, call in numbered]
            self._streamed_calls[delta.index] += len(delta.tool_calls)
        if parts or self._is_worth_a_chunk(delta):
            choice = self._choice(delta, self._logprobs(delta), delta=parts or {"content": ""})
            yield self._header | {"choices": [choice]}

    def _logprobs(self, delta: Delta) -> Json | None:
        if not self._has_logprobs:
            return None
        content = []
        for scored in delta.logprobs:
            assert isinstance(scored, TokenLogprobs)
            top = [self._describe(token, logprob) for token, logprob in scored.top.items()]
            content.append(self._describe(scored.token, scored.logprob) | {"top_logprobs": top})
        return {"content": content}

    def _describe(self, token: int, logprob: float) -> Json:
        return {
            "token": self._token_text(token),
            "logprob": max(logprob, _LEAST_LOGPROB),
            "bytes": list(self._spellings[token]),
        }


class CompletionWriter(Writer):
    id_prefix = "cmpl"
    whole_object = "text_completion"
    chunk_object = "text_completion"

    def __init__(self, model: ServedModel, asked: CompletionParameters) -> None:
        super().__init__(model, asked, model.completion_choices(asked), asked.logprobs is not None)
        self._text_offsets: Counter[int] = Counter()

    def _whole_choice(self, delta: Delta) -> Json:
        choice = self._choice(delta, self._logprobs(delta), text=delta.text)
        return choice | self._prompt_ids(delta.index)

    def _chunks_of(self, delta: Delta, is_first: bool) -> Iterator[Json]:
        if delta.text or self._is_worth_a_chunk(delta):
            choice = self._whole_choice(delta)
            if not is_first:
                choice["prompt_token_ids"] = None
            yield self._header | {"choices": [choice]}

    def _logprobs(self, delta: Delta) -> Json | None:
        if not self._has_logprobs:
            return None
        offsets = []
        texts = []
        logprobs: list[float | None] = []
        tops: list[dict[str, float] | None] = []
        for scored in delta.logprobs:
            if isinstance(scored, TokenLogprobs):
                texts.append(self._token_text(scored.token))
                logprobs.append(max(scored.logprob, _LEAST_LOGPROB))
                tops.append(self._top(scored))
            else:
                texts.append(self._token_text(scored))
                logprobs.append(None)
                tops.append(None)
            offsets.append(self._text_offsets[delta.index])
            self._text_offsets[delta.index] += len(texts[-1])
        return {
            "text_offset": offsets,
            "token_logprobs": logprobs,
            "tokens": texts,
            "top_logprobs": tops,
        }

    def _top(self, scored: TokenLogprobs) -> dict[str, float]:
        """The chosen token is always among them. Of tokens with one text, the likeliest counts."""
        top: dict[str, float] = {}
        for token, logprob in [(scored.token, scored.logprob), *scored.top.items()]:
            text = self._token_text(token)
            top[text] = max(logprob, top.get(text, _LEAST_LOGPROB))
        return top


def model_list(model: ServedModel, created: int) -> Json:
    card = {
        "object": "model",
        "created": created,
        "owned_by": "qpack",
        "root": model.names[0],
        "parent": None,
        "max_model_len": model.context,
        "permission": [],
    }
    return {"object": "list", "data": [{"id": name} | card for name in model.names]}
