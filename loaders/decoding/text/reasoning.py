"""Separates a reply's reasoning from its answer while it streams."""

import re
from collections.abc import Generator, Iterable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

from qpack.loaders.models.tokenizer.interface import Tokenizer
from qpack.loaders.models.tokenizer.rendering import REASONING_FIELDS, chat_template_of
from .text_stream import unsure_from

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
    def of(tokenizer: Tokenizer) -> "Markers":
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


class Separator:
    """Labels the text that follows the chat `prompt`, and leaves out its markers."""

    def __init__(self, markers: Markers, prompt: str) -> None:
        self._markers = markers
        self._closer: str | None = None
        # The header of a gpt-oss message, while it is being read.
        self._header: str | None = None
        self._is_reasoning = self._has_answered = self._strips = False
        # A template may open the reasoning itself.
        opened = [start for start in markers.enclosures if prompt.rstrip().endswith(start)]
        self._opening = opened[0] if opened else ""
        if markers.has_channels and _CHANNEL in (last := prompt.rpartition(_START)[2]):
            self._opening = "" if _END in last else last[last.index(_CHANNEL) :]

    def separate(self, texts: Iterable[str]) -> Iterator[ReplyText]:
        for _ in self._scan([self._opening]):
            pass
        return self._scan(texts)

    def _scan(self, texts: Iterable[str]) -> Iterator[ReplyText]:
        waiting = ""
        for text in texts:
            waiting = yield from self._consume(waiting + text, is_last=False)
        yield from self._consume(waiting, is_last=True)

    def _consume(self, text: str, is_last: bool) -> Generator[ReplyText, None, str]:
        """Yield the pieces of `text`. Returns its end, if that may yet become a marker."""
        while text:
            expected = self._expected(text)
            sure = len(text) if is_last else unsure_from(text, expected)
            found = [(text.find(one), -len(one), one) for one in expected if one in text]
            at, _, marker = min([one for one in found if one[0] < sure], default=(sure, 0, ""))
            before = text[:at]
            # Blanks at a reply's start may come before a marker.
            if expected and before.isspace() and not (self._has_answered or self._is_reasoning):
                if not (marker or is_last):
                    break
                before = "" if marker else before
            yield from self._label(before)
            text = text[at + len(marker) :]
            if not marker:
                break
            self._follow(marker)
        return text

    def _expected(self, text: str) -> list[str]:
        """The markers that count now. Within an answer, only control tokens do."""
        if self._closer:
            return [self._closer]
        controls, start = self._markers.controls.values(), text.lstrip()

        def is_at_start(marker: str) -> bool:
            return not self._has_answered and start[: len(marker)] == marker[: len(start)]

        return [
            *[_START, _CHANNEL, _MESSAGE, _END] * self._markers.has_channels,
            *filter(is_at_start, self._markers.enclosures.values()),
            *(
                marker
                for marker in self._markers.enclosures
                if is_at_start(marker) or marker.startswith(tuple(controls))
            ),
        ]

    def _follow(self, marker: str) -> None:
        header, self._header = self._header or "", None
        self._closer = self._markers.enclosures.get(marker)
        self._is_reasoning = bool(self._closer) or (marker == _MESSAGE and "analysis" in header)
        if marker in (_START, _CHANNEL):
            self._header = header
        self._strips = True

    def _label(self, text: str) -> Iterator[ReplyText]:
        if self._header is not None:
            self._header += text
        elif text := text.lstrip() if self._strips else text:
            self._strips = False
            self._has_answered |= not self._is_reasoning
            yield ReplyText(text, self._is_reasoning)
