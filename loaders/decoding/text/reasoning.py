"""Separates a reply's reasoning from its answer while it streams."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any, NamedTuple

from qpack.loaders.models.tokenizer.interface import Tokenizer
from qpack.loaders.models.tokenizer.rendering import REASONING_FIELDS, chat_template_of
from .prompts import Prompt
from .text_stream import Detokenizer, unsure_from

# The markers that open reasoning, each with the one that closes it.
_ENCLOSURES = {
    "<think>": "</think>",
    "[THINK]": "[/THINK]",
    "<|channel>thought": "<channel|>",
    "<|channel>": "<channel|>",
    "<seed:think>": "</seed:think>",
    "<mm:think>": "</mm:think>",
    "<|START_THINKING|>": "<|END_THINKING|>",
    "<|inner_prefix|>": "<|inner_suffix|>",
}
# gpt-oss writes messages: <|start|>assistant<|channel|>analysis<|message|>...<|end|>.
_START, _CHANNEL, _MESSAGE, _END = "<|start|>", "<|channel|>", "<|message|>", "<|end|>"


class ReplyText(NamedTuple):
    text: str
    is_reasoning: bool = False


@dataclass(frozen=True)
class Markers:
    """How a model marks its reasoning. `controls` are the markers that decoding would leave out."""

    enclosures: dict[str, str]
    has_channels: bool
    controls: dict[int, str]
    takes_blocks: bool

    @staticmethod
    def of_prompt(tokenizer: Tokenizer, prompt: Prompt) -> "Markers":
        """A text to continue has none."""
        if prompt.chat is None:
            return Markers({}, has_channels=False, controls={}, takes_blocks=False)
        template = chat_template_of(tokenizer)

        def is_known(marker: str) -> bool:
            return marker in template or tokenizer.has_token(marker)

        enclosures = {start: end for start, end in _ENCLOSURES.items() if is_known(end)}
        has_channels = is_known(_CHANNEL) and is_known(_MESSAGE)
        names = {
            *enclosures,
            *enclosures.values(),
            *[_START, _CHANNEL, _MESSAGE, _END] * has_channels,
        }
        controls = {
            index: token for index, token in tokenizer.control_tokens().items() if token in names
        }
        # Mistral's templates take reasoning as a block of the content.
        takes_blocks = "[THINK]" in enclosures and bool(re.search("== *.thinking.", template))
        return Markers(enclosures, has_channels, controls, takes_blocks)

    def message(self, reasoning: str, answer: str) -> dict[str, Any]:
        """A reply as a message for the chat template, which decides whether to keep `reasoning`."""
        if reasoning and self.takes_blocks:
            blocks = [{"type": "thinking", "thinking": reasoning}, {"type": "text", "text": answer}]
            return {"role": "assistant", "content": blocks}
        fields = REASONING_FIELDS if reasoning else ()
        return {"role": "assistant", "content": answer} | dict.fromkeys(fields, reasoning)


class Phase(Enum):
    """Where a reply is."""

    # The next token may open reasoning, or begin the answer.
    UNDECIDED = auto()
    # Within reasoning, or within the header of one of gpt-oss's messages.
    REASONING = auto()
    ANSWER = auto()


class Separator:
    """Labels the text that follows the chat `prompt`, and leaves out its markers."""

    def __init__(self, markers: Markers, prompt: str) -> None:
        self._markers = markers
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
        last_message = prompt.rpartition(_START)[2]
        if self._markers.has_channels and _CHANNEL in last_message:
            return "" if _END in last_message else last_message[last_message.index(_CHANNEL) :]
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
            markers.append(_START if self._last_marker == _END else _CHANNEL)
        begun = self._waiting.lstrip()
        return [marker.removeprefix(begun) for marker in markers if marker.startswith(begun)]

    def separate(self, texts: Iterable[str]) -> Iterator[ReplyText]:
        for text in texts:
            yield from self.add(text)
        yield from self.flush()

    def add(self, text: str) -> list[ReplyText]:
        return self._consume(self._waiting + text, is_last=False)

    def flush(self) -> list[ReplyText]:
        return self._consume(self._waiting, is_last=True)

    def _consume(self, text: str, is_last: bool) -> list[ReplyText]:
        pieces: list[ReplyText] = []
        while text:
            expected = self._expected(text)
            sure = len(text) if is_last else unsure_from(text, expected)
            start, marker = _first_marker(text, expected, sure)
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
            self._follow(marker)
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

        expected = [_START, _CHANNEL, _MESSAGE, _END] if self._markers.has_channels else []
        for opener, closer in self._markers.enclosures.items():
            if is_at_start(opener) or opener.startswith(controls):
                expected.append(opener)
            if is_at_start(closer):
                expected.append(closer)
        return expected

    def _follow(self, marker: str) -> None:
        header = self._header or ""
        self._header = header if marker in (_START, _CHANNEL) else None
        self._closer = self._markers.enclosures.get(marker)
        self._is_reasoning = bool(self._closer) or (marker == _MESSAGE and "analysis" in header)
        is_closer = marker == _MESSAGE or marker in self._markers.enclosures.values()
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


def _first_marker(text: str, markers: Iterable[str], end: int) -> tuple[int, str]:
    """The first marker that starts before `end`, the longest of several, and where it starts."""
    found = [(text.find(marker), marker) for marker in markers if 0 <= text.find(marker) < end]
    return min(found, key=lambda match: (match[0], -len(match[1])), default=(end, ""))


class ReasoningTracker:
    """Follows a reply's tokens, for a sampler that constrains only the answer.

    A text to continue, and a model without markers for reasoning, are in their answer at once.
    An answer may start with blank lines, which a `Reply` leaves out after reasoning.
    """

    def __init__(self, tokenizer: Tokenizer, prompt: Prompt) -> None:
        markers = Markers.of_prompt(tokenizer, prompt)
        self._tokenizer = tokenizer
        self._detokenizer = Detokenizer(tokenizer, prompt.ids, markers.controls)
        self._separator = Separator(markers, prompt.chat or "")

    @property
    def phase(self) -> Phase:
        return self._separator.phase

    def opening_tokens(self) -> list[int]:
        """While the phase is UNDECIDED, the next tokens that open reasoning or go on opening it."""
        if self.phase is not Phase.UNDECIDED:
            return []
        tokens = set()
        for opening in self._separator.openings():
            ids = self._tokenizer.encode(opening, add_special_tokens=False)
            tokens.add(ids[0])
        return sorted(tokens)

    def add(self, token: int) -> None:
        self._separator.add(self._detokenizer.add(token))
