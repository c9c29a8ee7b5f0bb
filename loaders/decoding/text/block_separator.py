"""Separates reasoning from the answer where each is a block of its own, as Inkling writes them."""

from .markers import BLOCK_CALL, BLOCK_END, BLOCK_MARKERS, BLOCK_START, BLOCK_THINKING, Markers
from .separator import Phase, ReplyText, Separator, first_marker
from .text_stream import unsure_from


class BlockSeparator:
    """A block is a header, a marker of its kind, its text, and an end marker.

    With `keeps_calls`, a call's markers stay in the answer.
    """

    def __init__(self, prompt: str, keeps_calls: bool) -> None:
        self._keeps_calls = keeps_calls
        self._waiting = ""
        # The marker of the open block's kind, or empty within a header. A template may open one.
        _, self._kind = max((prompt.rfind(marker), marker) for marker in BLOCK_MARKERS)
        if self._kind in (BLOCK_START, BLOCK_END) or self._kind not in prompt:
            self._kind = ""
        # What precedes the first marker is a header only if a marker does come.
        self._unmarked: str | None = ""

    @property
    def phase(self) -> Phase:
        return Phase.REASONING if self._kind in ("", BLOCK_THINKING) else Phase.ANSWER

    def openings(self) -> list[str]:
        """None is needed, since a reply starts in a header."""
        return []

    def add(self, text: str) -> list[ReplyText]:
        text = self._waiting + text
        return self._consume(text, unsure_from(text, BLOCK_MARKERS))

    def flush(self) -> list[ReplyText]:
        pieces = self._consume(self._waiting, len(self._waiting))
        if self._unmarked:
            pieces.append(ReplyText(self._unmarked))
            self._unmarked = ""
        return pieces

    def _consume(self, text: str, sure: int) -> list[ReplyText]:
        self._waiting = text[sure:]
        text = text[:sure]
        pieces = []
        while text:
            start, marker = first_marker(text, BLOCK_MARKERS, len(text))
            if self._kind:
                pieces.append(ReplyText(text[:start], self._kind == BLOCK_THINKING))
            elif self._unmarked is not None:
                self._unmarked += text[:start]
            text = text[start + len(marker) :]
            if not marker:
                break
            if self._keeps_calls and BLOCK_CALL in (marker, self._kind):
                pieces.append(ReplyText(BLOCK_END if self._kind == BLOCK_CALL else marker))
            self._kind = "" if marker in (BLOCK_START, BLOCK_END) else marker
            self._unmarked = None
        return [piece for piece in pieces if piece.text]


def separator_for(
    markers: Markers, prompt: str, keeps_calls: bool = False
) -> Separator | BlockSeparator:
    if markers.writes_blocks:
        return BlockSeparator(prompt, keeps_calls)
    return Separator(markers, prompt, keeps_calls)
