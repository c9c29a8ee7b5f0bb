"""Tokenizes a text that is too long to hold at once."""

from collections.abc import Iterable, Iterator

from .interface import Tokenizer

# Tokens that start this near the end of a piece of text wait for the next piece, and this much
# text before them is tokenized again with it.
_OVERLAP = 1024


def tokenize_in_pieces(tokenizer: Tokenizer, pieces: Iterable[str]) -> Iterator[list[int]]:
    """The tokens of the joined pieces. As in llama-perplexity, a control token's name is text."""
    text = ""
    done = 0
    for piece in pieces:
        text += piece
        tokens = tokenizer.encode_as_text(text)
        cut = max((at for at, _ in tokens if done <= at <= len(text) - _OVERLAP), default=done)
        yield [token for at, token in tokens if done <= at < cut]
        kept = max((at for at, _ in tokens if at <= cut - _OVERLAP), default=0)
        text = text[kept:]
        done = cut - kept
    # llama-perplexity drops a file's last newline.
    tokens = tokenizer.encode_as_text(text.removesuffix("\n"))
    yield [token for at, token in tokens if at >= done]
