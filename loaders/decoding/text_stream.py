"""Streaming detokenization and stop strings."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any


def stream_text(
    tokenizer: Any,
    prompt: Sequence[int],
    tokens: Iterable[int],
    kept: Mapping[int, str] | None = None,
) -> Iterator[str]:
    """Pieces of the text that follows `prompt`, without special tokens other than the `kept` ones.

    A token decoded alone can lose its leading space, or be part of a character, so each is decoded
    after the piece before it, and waits until its last character is whole.
    """

    def decode(ids: list[int]) -> str:
        return str(tokenizer.decode(ids, skip_special_tokens=True))

    context, waiting, piece = list(prompt), list[int](), ""
    for token in tokens:
        if kept and token in kept:
            yield piece + kept[token]
            waiting, piece = [], ""
            continue
        waiting.append(token)
        piece = decode(context + waiting)[len(decode(context)) :]
        if piece and not piece.endswith("\N{REPLACEMENT CHARACTER}"):
            yield piece
            context, waiting, piece = waiting, [], ""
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
