"""Turn tokens into text as they come."""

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
