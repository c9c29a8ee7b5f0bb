"""From a reply's tokens, one at a time, to its reasoning, its answer and its tool calls."""

from collections.abc import Sequence
from typing import TypeAlias

from qpack.loaders.models.tokenizer.interface import Tokenizer
from .block_separator import separator_for
from .call_syntaxes import HARMONY_OPENER
from .markers import BLOCK_CALL
from .prompts import Prompt
from .separator import Phase, ReplyText
from .text_stream import Detokenizer, StopFinder
from .tool_calls import CallFinder, ToolCall

ReplyEvent: TypeAlias = ReplyText | ToolCall
# These calls start in a header, which a separator would otherwise leave out.
_HEADER_OPENERS = (HARMONY_OPENER, BLOCK_CALL)


class ReplyParser:
    """The `stops` end only the answer, but for those that spell a marker of reasoning."""

    def __init__(self, tokenizer: Tokenizer, prompt: Prompt, stops: Sequence[str]) -> None:
        self.markers = prompt.markers(tokenizer)
        call_format = prompt.call_format
        kept = {**self.markers.controls, **(call_format.controls if call_format else {})}
        self._detokenizer = Detokenizer(tokenizer, prompt.ids, kept)
        keeps_calls = call_format is not None and call_format.syntax.opener in _HEADER_OPENERS
        self._separator = separator_for(self.markers, prompt.chat or "", keeps_calls)
        self._calls = CallFinder(call_format) if call_format else None
        marker_stops = [stop for stop in stops if self._spells_marker(stop)]
        self._marker_stops = StopFinder(marker_stops)
        self._answer_stops = StopFinder([stop for stop in stops if stop not in marker_stops])
        # These are never shown, but a stop text spells them.
        self._hidden = {
            index: token
            for index, token in (tokenizer.control_tokens() if stops else {}).items()
            if token and index not in kept and any(token in stop for stop in stops)
        }

    def _spells_marker(self, stop: str) -> bool:
        return any(marker in stop for marker in self.markers.spellings)

    @property
    def has_stopped(self) -> bool:
        return self._marker_stops.has_stopped or self._answer_stops.has_stopped

    @property
    def stop_text(self) -> str | None:
        return self._answer_stops.found or self._marker_stops.found

    def add(self, token: int) -> list[ReplyEvent]:
        if token not in self._hidden:
            text = self._marker_stops.add(self._detokenizer.add(token))
            return self._events(self._separator.add(text))
        events = self._release_text()
        if self._separator.phase is Phase.REASONING:
            return events
        return events + self._answer(self._answer_stops.add(self._hidden[token], is_shown=False))

    def flush(self) -> list[ReplyEvent]:
        """All that was held back, once the reply has ended."""
        events = self._release_text() + self._answer(self._answer_stops.flush())
        return events + (_as_events(self._calls.flush()) if self._calls else [])

    def _release_text(self) -> list[ReplyEvent]:
        text = self._marker_stops.add(self._detokenizer.flush()) + self._marker_stops.flush()
        return self._events(self._separator.add(text) + self._separator.flush())

    def _events(self, pieces: list[ReplyText]) -> list[ReplyEvent]:
        events: list[ReplyEvent] = []
        for piece in pieces:
            if not piece.is_reasoning:
                events += self._answer(self._answer_stops.add(piece.text))
            elif not self._answer_stops.has_stopped:
                events.append(piece)
        return events

    def _answer(self, text: str) -> list[ReplyEvent]:
        if not text:
            return []
        return _as_events(self._calls.add(text)) if self._calls else [ReplyText(text)]


def _as_events(found: list[str | ToolCall]) -> list[ReplyEvent]:
    return [ReplyText(item) if isinstance(item, str) else item for item in found]
