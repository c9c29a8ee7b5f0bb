"""`Reply`: the text of generated tokens, as a stream."""

import time
from collections.abc import Iterator, Sequence
from typing import Any, Literal, Self

from qpack.loaders.models.tokenizer.interface import Tokenizer
from .request import Request
from .text.prompts import Prompt
from .text.reasoning import Markers, ReplyText, Separator
from .text.text_stream import UntilStop, stream_text

StopReason = Literal["end of text", "stop text", "token limit", "context length"]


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
        self._said: list[ReplyText] = []
        self._count = count
        self._stop_tokens = request.stop_tokens
        self.usage = request.usage
        self.logprobs = request.sampler.logprobs
        self._markers = None if prompt.chat is None else Markers.of_prompt(tokenizer, prompt)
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
