"""`Choice`: one of a request's replies, which a thread reads from the model."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

from qpack.loaders.decoding.reply import Reply
from qpack.loaders.decoding.sampling.sampler import TokenLogprobs
from qpack.loaders.decoding.text.reply_parser import ReplyEvent
from qpack.loaders.decoding.text.separator import ReplyText
from qpack.loaders.decoding.text.tool_calls import ToolCall


@dataclass
class Delta:
    """What the choice `index` has added. Its last one has a `finish_reason`."""

    index: int
    text: str = ""
    reasoning: str = ""
    tool_calls: list[ToolCall] = field(default_factory=list)
    tokens: list[int] = field(default_factory=list)
    # If the prompt is echoed, its tokens come first. Nothing predicts its first, which is an id.
    logprobs: list[TokenLogprobs | int] = field(default_factory=list)
    cached_tokens: int = 0
    finish_reason: str | None = None
    stop_reason: str | int | None = None


@dataclass(frozen=True)
class Echo:
    """A prompt to repeat before its reply. `score` gives its tokens' logprobs, a step at a time."""

    text: str
    score: Callable[[], Iterator[list[TokenLogprobs | int]]] | None


@dataclass(eq=False)
class Choice:
    """`start` queues its reply in the scheduler."""

    index: int
    prompt: list[int]
    start: Callable[[], Reply]
    eos: int | None
    echo: Echo | None = None
    # As in OpenAI's API, this is "stop" if the request named the function.
    reason_after_calls: str = "tool_calls"
    ends_at_first_call: bool = False
    _reply: Reply | None = None
    _is_cancelled: bool = False

    def cancel(self) -> None:
        """Any thread may call it. `read` then ends within a step."""
        self._is_cancelled = True
        if (reply := self._reply) is not None:
            reply.interrupt()

    def read(self, post: Callable[[Delta], None], is_streamed: bool) -> None:
        """Post a delta for each token, or else one for the whole reply."""
        delta = self._echoed()
        is_scored = bool(delta.logprobs)
        reply = self.start()
        self._reply = reply
        if self._is_cancelled:
            reply.interrupt()
        try:
            while delta.finish_reason is None:
                self._advance(reply, delta)
                # Scoring leaves the prompt in the cache, but it did have to run.
                delta.cached_tokens = 0 if is_scored else reply.usage.cached_tokens
                if is_streamed and delta.finish_reason is None:
                    post(delta)
                    delta = Delta(self.index)
        finally:
            reply.close()
            self._reply = None
        post(delta)

    def _echoed(self) -> Delta:
        delta = Delta(self.index)
        if self.echo is None:
            return delta
        delta.text = self.echo.text
        for scores in self.echo.score() if self.echo.score else ():
            if self._is_cancelled:
                break
            delta.logprobs += scores
        return delta

    def _advance(self, reply: Reply, delta: Delta) -> None:
        taken = len(reply.tokens)
        for event in reply.advance():
            _add(event, delta)
            if delta.tool_calls and self.ends_at_first_call:
                reply.close()
                break
        delta.tokens += reply.tokens[taken:]
        if reply.logprobs is not None:
            delta.logprobs += reply.logprobs[taken:]
        if reply.is_finished:
            self._finish(reply, delta)

    def _finish(self, reply: Reply, delta: Delta) -> None:
        if reply.stopped_by in ("token limit", "context length"):
            delta.finish_reason = "length"
        else:
            delta.finish_reason = self.reason_after_calls if reply.tool_calls else "stop"
        if reply.stopped_by == "end of text" and reply.tokens[-1] != self.eos:
            delta.stop_reason = reply.tokens[-1]
        else:
            delta.stop_reason = reply.stop_text


def _add(event: ReplyEvent, delta: Delta) -> None:
    if not isinstance(event, ReplyText):
        delta.tool_calls.append(event)
    elif event.is_reasoning:
        delta.reasoning += event.text
    else:
        delta.text += event.text
