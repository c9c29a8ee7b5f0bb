"""`Reply`: the text and the tool calls of generated tokens, as a stream."""

import time
from collections import deque
from collections.abc import Iterator, Sequence
from typing import Literal, Self

from qpack.loaders.models.chat.messages import Message
from qpack.loaders.models.tokenizer.interface import Tokenizer
from .request import Request
from .sampling.sampler import TokenLogprobs
from .text.prompts import Prompt
from .text.reply_parser import ReplyEvent, ReplyParser
from .text.separator import ReplyText
from .text.tool_calls import ToolCall

StopReason = Literal["end of text", "stop text", "token limit", "context length", "closed"]


class Reply(Iterator[str]):
    """The answer's text, piece by piece. Its attributes describe what has been generated so far."""

    def __init__(
        self,
        tokenizer: Tokenizer,
        prompt: Prompt,
        request: Request,
        tokens: Iterator[int],
        count: int,
        stops: Sequence[str],
    ) -> None:
        self.tokens: list[int] = []
        self.seconds: list[float] = []
        self.tool_calls: list[ToolCall] = []
        self.usage = request.usage
        # The sampler's list may be ahead of the tokens that have been read.
        self._sampled_logprobs = request.sampler.logprobs
        self.logprobs: list[TokenLogprobs] | None = None if self._sampled_logprobs is None else []
        self.is_finished = False
        self._source = tokens
        self._count = count
        self._room = request.count
        self._stop_tokens = request.stop_tokens
        self._parser = ReplyParser(tokenizer, prompt, stops)
        self._said: list[ReplyText] = []
        self._unread: deque[ReplyEvent] = deque()
        self._is_cut_short = False

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> str:
        return next(piece.text for piece in self.pieces() if not piece.is_reasoning)

    def pieces(self) -> Iterator[ReplyText]:
        """The reasoning too, as pairs of a text and whether it is reasoning."""
        return (event for event in self.events() if isinstance(event, ReplyText))

    def events(self) -> Iterator[ReplyEvent]:
        """The `pieces`, and among them each tool call, as a dict, once it is whole."""
        while self._unread or not self.is_finished:
            if self._unread:
                yield self._unread.popleft()
            else:
                self._take_token()

    def advance(self) -> list[ReplyEvent]:
        """Take one token, unless the reply `is_finished`, and return the events not yet read."""
        if not self.is_finished:
            self._take_token()
        events = list(self._unread)
        self._unread.clear()
        return events

    def close(self) -> None:
        """End the reply where it is, and let the model go on to others."""
        if not self.is_finished:
            self._is_cut_short = True
            self._finish()

    def interrupt(self) -> None:
        """For an `LLM`'s reply that another thread is reading: make it end within a step."""
        self._is_cut_short = True
        self._close_source()

    def _close_source(self) -> None:
        if close := getattr(self._source, "close", None):
            close()

    def _take_token(self) -> None:
        asked = time.perf_counter()
        try:
            token = next(self._source, None)
        except BaseException:
            self.close()
            raise
        if token is not None:
            self.seconds.append(time.perf_counter() - asked)
            if self.logprobs is not None and self._sampled_logprobs:
                self.logprobs.append(self._sampled_logprobs[len(self.tokens)])
            self.tokens.append(token)
        if token is None or token in self._stop_tokens:
            self._finish()
            return
        self._note(self._parser.add(token))
        if self._parser.has_stopped or len(self.tokens) == self._room:
            self._finish()

    def _finish(self) -> None:
        self.is_finished = True
        self._close_source()
        self._note(self._parser.flush())

    def _note(self, events: list[ReplyEvent]) -> None:
        self._unread += events
        for event in events:
            if isinstance(event, ReplyText):
                self._said.append(event)
            else:
                self.tool_calls.append(event)

    @property
    def text(self) -> str:
        return "".join(piece.text for piece in self._said if not piece.is_reasoning)

    @property
    def reasoning(self) -> str:
        return "".join(piece.text for piece in self._said if piece.is_reasoning).rstrip()

    @property
    def message(self) -> Message:
        """The reply as a message for the next turn, with reasoning where the template wants it."""
        message = self._parser.markers.message(self.reasoning, self.text)
        return message | {"tool_calls": list(self.tool_calls)} if self.tool_calls else message

    @property
    def stopped_by(self) -> StopReason:
        """Why a finished reply ended."""
        if self._parser.has_stopped:
            return "stop text"
        if self._is_cut_short:
            return "closed"
        if self.tokens and self.tokens[-1] in self._stop_tokens:
            return "end of text"
        return "token limit" if len(self.tokens) == self._count else "context length"

    @property
    def stop_text(self) -> str | None:
        """The one of the `stop` strings that ended it."""
        return self._parser.stop_text

    @property
    def tokens_per_second(self) -> float | None:
        """Without the first token, which is prefill's, and the time that the caller takes."""
        return len(later) / sum(later) if (later := self.seconds[1:]) else None
