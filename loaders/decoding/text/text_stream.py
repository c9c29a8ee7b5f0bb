"""Streaming detokenization and stop strings."""

from collections.abc import Iterable, Iterator, Mapping, Sequence

from qpack.loaders.models.tokenizer.interface import Tokenizer

_REPLACEMENT = "\N{REPLACEMENT CHARACTER}"
# A character has at most 4 bytes, so an unfinished one lies within this many tokens.
_UNFINISHED_TOKENS = 3


def stream_text(
    tokenizer: Tokenizer,
    prompt: Sequence[int],
    tokens: Iterable[int],
    kept: Mapping[int, str] | None = None,
) -> Iterator[str]:
    """Pieces of the text that follows `prompt`, without special tokens other than the `kept` ones.

    A token decoded alone can lose its leading space, or be part of a character, so each is decoded
    after the piece before it, and waits until its last character is whole or never can be.
    """
    context = list(prompt)
    waiting: list[int] = []

    def text_of(ids: list[int]) -> str:
        return tokenizer.decode(context + ids)[len(tokenizer.decode(context)) :]

    piece = ""
    for token in tokens:
        if kept and token in kept:
            yield piece + kept[token]
            waiting = []
            piece = ""
            continue
        waiting.append(token)
        piece = text_of(waiting)
        if piece and not piece.endswith(_REPLACEMENT):
            yield piece
            context = waiting
            waiting = []
            piece = ""
        elif len(waiting) > _UNFINISHED_TOKENS:
            early = waiting[:-_UNFINISHED_TOKENS]
            late = waiting[-_UNFINISHED_TOKENS:]
            settled = text_of(early)
            # The early tokens are settled if no character lies across the cut.
            if settled and tokenizer.decode(late) and settled + tokenizer.decode(late) == piece:
                yield settled
                context = early
                waiting = late
                piece = piece[len(settled) :]
    if piece:
        yield piece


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
