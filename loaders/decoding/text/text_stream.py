"""Streaming detokenization and stop strings."""

from collections.abc import Iterable, Iterator, Mapping, Sequence

from qpack.loaders.models.tokenizer.interface import Tokenizer

_REPLACEMENT = "\N{REPLACEMENT CHARACTER}"
# A character has at most 4 bytes, so an unfinished one lies within this many tokens.
_UNFINISHED_TOKENS = 3


class Detokenizer:
    """Gives the text that follows `prompt`, without control tokens other than the `kept` ones.

    A token decoded alone can lose its leading space, or be part of a character, so each is decoded
    after the piece before it, and waits until its last character is whole or never can be.
    """

    def __init__(
        self, tokenizer: Tokenizer, prompt: Sequence[int], kept: Mapping[int, str] | None = None
    ) -> None:
        self._tokenizer = tokenizer
        self._kept = kept or {}
        self._context = list(prompt)
        self._waiting: list[int] = []

    def add(self, token: int) -> str:
        if token in self._kept:
            return self.flush() + self._kept[token]
        self._waiting.append(token)
        text = self._text_of(self._waiting)
        if text and not text.endswith(_REPLACEMENT):
            self._context = self._waiting
            self._waiting = []
            return text
        early = self._waiting[:-_UNFINISHED_TOKENS]
        late = self._waiting[-_UNFINISHED_TOKENS:]
        settled = self._text_of(early)
        unsettled = self._tokenizer.decode(late)
        # The early tokens are settled if no character lies across the cut.
        if settled and unsettled and settled + unsettled == text:
            self._context = early
            self._waiting = late
            return settled
        return ""

    def flush(self) -> str:
        text = self._text_of(self._waiting)
        self._waiting = []
        return text

    def _text_of(self, ids: list[int]) -> str:
        decode = self._tokenizer.decode
        return decode(self._context + ids)[len(decode(self._context)) :]


def stream_text(
    tokenizer: Tokenizer,
    prompt: Sequence[int],
    tokens: Iterable[int],
    kept: Mapping[int, str] | None = None,
) -> Iterator[str]:
    detokenizer = Detokenizer(tokenizer, prompt, kept)
    yield from filter(None, map(detokenizer.add, tokens))
    yield from filter(None, [detokenizer.flush()])


class UntilStop:
    """Streams text up to the first stop string, holding back whatever could be the start of one."""

    def __init__(self, pieces: Iterable[str], stops: Sequence[str]) -> None:
        self._pieces, self._stops = pieces, stops
        self.has_stopped = False

    def __iter__(self) -> Iterator[str]:
        waiting = ""
        for piece in self._pieces:
            waiting += piece
            if found := [waiting.index(stop) for stop in self._stops if stop in waiting]:
                waiting, self.has_stopped = waiting[: min(found)], True
                break
            if sure := unsure_from(waiting, self._stops):
                yield waiting[:sure]
                waiting = waiting[sure:]
        if waiting:
            yield waiting


def unsure_from(text: str, markers: Sequence[str]) -> int:
    """Where the end of `text` begins that more text could turn into one of the `markers`."""
    for at in range(max(0, len(text) - max(map(len, markers), default=0)), len(text)):
        if any(marker.startswith(text[at:]) and marker != text[at:] for marker in markers):
            return at
    return len(text)
