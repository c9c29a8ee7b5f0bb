"""Separates a reply's reasoning from its answer while it streams."""

import re
from collections.abc import Iterable
from enum import Enum, auto
from typing import NamedTuple

from .call_syntaxes import HARMONY_OPENER
from .markers import CHANNEL, END, HARMONY_MARKERS, MESSAGE, START, Markers
from .text_stream import unsure_from

_TO_FUNCTION = "to=functions."
_RECIPIENT = re.compile(rf"{re.escape(_TO_FUNCTION)}([^\s<]*)")


class ReplyText(NamedTuple):
    text: str
    is_reasoning: bool = False


class Phase(Enum):
    """Where a reply is."""

    # The next token may open reasoning, or begin the answer.
    UNDECIDED = auto()
    # Within reasoning, or within the header of one of gpt-oss's messages.
    REASONING = auto()
    ANSWER = auto()


class Separator:
    """Labels the text that follows the chat `prompt`, and leaves out its markers.

    With `keeps_calls`, the header of a gpt-oss message that calls a function is part of the answer.
    """

    def __init__(self, markers: Markers, prompt: str, keeps_calls: bool = False) -> None:
        self._markers = markers
        self._keeps_calls = keeps_calls
        # The end of the text so far, while it may yet become a marker.
        self._waiting = ""
        self._closer: str | None = None
        # The header of a gpt-oss message, while it is being read.
        self._header: str | None = None
        self._last_marker = ""
        self._is_reasoning = False
        self._has_answered = False
        self._strips = False
        self._has_closed_reasoning = prompt.rstrip().endswith(tuple(markers.enclosures.values()))
        self._consume(self._opening_in(prompt), is_last=True)

    def _opening_in(self, prompt: str) -> str:
        """A template may open the reasoning itself."""
        last_message = prompt.rpartition(START)[2]
        if self._markers.has_channels and CHANNEL in last_message:
            return "" if END in last_message else last_message[last_message.index(CHANNEL) :]
        ending = prompt.rstrip()
        return next((start for start in self._markers.enclosures if ending.endswith(start)), "")

    @property
    def phase(self) -> Phase:
        # Gemma 4's short marker waits here, since it is also the start of its long one.
        has_opened = self._waiting.lstrip().startswith(tuple(self._markers.enclosures))
        if self._is_reasoning or self._header is not None or has_opened:
            return Phase.REASONING
        if self._has_answered or self._has_closed_reasoning or not self.openings():
            return Phase.ANSWER
        return Phase.UNDECIDED

    def openings(self) -> list[str]:
        """The texts that would open reasoning from here: each a marker, or the rest of one."""
        markers = list(self._markers.enclosures)
        if self._markers.has_channels:
            markers.append(START if self._last_marker == END else CHANNEL)
        begun = self._waiting.lstrip()
        return [marker.removeprefix(begun) for marker in markers if marker.startswith(begun)]

    def add(self, text: str) -> list[ReplyText]:
        return self._consume(self._waiting + text, is_last=False)

    def flush(self) -> list[ReplyText]:
        pieces = self._consume(self._waiting, is_last=True)
        if opening := self._call_opening():
            self._header = None
            pieces += self._label(opening)
        return pieces

    def _consume(self, text: str, is_last: bool) -> list[ReplyText]:
        pieces: list[ReplyText] = []
        while text:
            expected = self._expected(text)
            sure = len(text) if is_last else unsure_from(text, expected)
            start, marker = first_marker(text, expected, sure)
            before = text[:start]
            # Blanks at a reply's start may come before a marker.
            if expected and before.isspace() and not (self._has_answered or self._is_reasoning):
                if marker:
                    before = ""
                elif not is_last:
                    break
            pieces += self._label(before)
            text = text[start + len(marker) :]
            if not marker:
                break
            opening = self._call_opening() if marker == MESSAGE else ""
            self._follow(marker, is_call=bool(opening))
            if opening:
                pieces += self._label(opening + MESSAGE)
        self._waiting = text
        return pieces

    def _expected(self, text: str) -> list[str]:
        """The markers that count now. Within an answer, only control tokens do."""
        if self._closer:
            return [self._closer]
        controls = tuple(self._markers.controls.values())
        start = text.lstrip()

        def is_at_start(marker: str) -> bool:
            return not self._has_answered and start[: len(marker)] == marker[: len(start)]

        expected = list(HARMONY_MARKERS) if self._markers.has_channels else []
        # The prompt ends within the first header, so a function's name may come before any marker.
        if self._markers.has_channels and not self._last_marker and is_at_start(_TO_FUNCTION):
            expected.append(_TO_FUNCTION)
        for opener, closer in self._markers.enclosures.items():
            if is_at_start(opener) or opener.startswith(controls):
                expected.append(opener)
            if is_at_start(closer):
                expected.append(closer)
        return expected

    def _call_opening(self) -> str:
        """The function's name may come before the channel or after it."""
        recipient = _RECIPIENT.search(self._header or "")
        return HARMONY_OPENER + recipient[1] if recipient and self._keeps_calls else ""

    def _follow(self, marker: str, is_call: bool) -> None:
        header = self._header or ""
        self._header = f"{header} " if marker in (START, CHANNEL) else None
        if marker == _TO_FUNCTION:
            self._header = marker
        self._closer = self._markers.enclosures.get(marker)
        is_analysis = marker == MESSAGE and "analysis" in header and not is_call
        self._is_reasoning = bool(self._closer) or is_analysis
        is_closer = marker == MESSAGE or marker in self._markers.enclosures.values()
        self._has_closed_reasoning = is_closer and not self._is_reasoning
        self._last_marker = marker
        self._strips = True

    def _label(self, text: str) -> list[ReplyText]:
        if self._header is not None:
            self._header += text
            return []
        if self._strips:
            text = text.lstrip()
        if not text:
            return []
        self._strips = False
        if not self._is_reasoning:
            self._has_answered = True
        return [ReplyText(text, self._is_reasoning)]


def first_marker(text: str, markers: Iterable[str], end: int) -> tuple[int, str]:
    """The first marker that starts before `end`, the longest of several, and where it starts."""
    found = [(text.find(marker), marker) for marker in markers if 0 <= text.find(marker) < end]
    return min(found, key=lambda match: (match[0], -len(match[1])), default=(end, ""))
