"""Streaming detokenization and stop strings."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any


def stream_text(tokenizer: Any, prompt: Sequence[int], tokens: Iterable[int]) -> Iterator[str]:
    """Pieces of the text that follows `prompt`, without its special tokens.

    A token decoded alone can lose its leading space, or be part of a character, so each is decoded
    after the piece before it, and waits until its last character is whole.
    """

    def decode(ids: list[int]) -> str:
        return str(tokenizer.decode(ids, skip_special_tokens=True))

    context, waiting, piece = list(prompt), [], ""
    for token in tokens:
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
            unsure = (at for at in range(len(waiting)) if self._starts_a_stop(waiting[at:]))
            if sure := next(unsure, len(waiting)):
                yield waiting[:sure]
                waiting = waiting[sure:]
        if waiting:
            yield waiting

    def _starts_a_stop(self, text: str) -> bool:
        return any(stop.startswith(text) for stop in self._stops)
