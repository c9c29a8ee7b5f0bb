"""Reads prompts from standard input, and stops at one that is too long for the context."""

import codecs
import re
import sys
from collections.abc import Iterable, Iterator
from functools import partial

from qpack.format_spec.base.errors import UsageError
from qpack.loaders.decoding.model_file import ModelFile
from qpack.loaders.decoding.text.prompts import CHARACTERS_AT_ONCE, TokenCounter
from .output.display import tell


def read_prompt(file: ModelFile, context: int) -> str:
    if sys.stdin.isatty():
        tell("type the prompt, and end it with Ctrl-D")
    return _text_of(_chunks_of_input(), file, context)


def read_lines(file: ModelFile, context: int) -> Iterator[str | UsageError]:
    """Each line, or the reason why it is skipped."""
    while start := sys.stdin.buffer.readline(CHARACTERS_AT_ONCE):
        chunks = _chunks_of_line(start)
        try:
            line: str | UsageError = _text_of(chunks, file, context)
        except UsageError as error:
            line = error
        yield line
        for _ in chunks:
            pass


def _chunks_of_input() -> Iterator[bytes]:
    # On a terminal, reading on after a short chunk would wait for a second Ctrl-D.
    for chunk in iter(partial(sys.stdin.buffer.read, CHARACTERS_AT_ONCE), b""):
        yield chunk
        if len(chunk) < CHARACTERS_AT_ONCE:
            return


def _chunks_of_line(chunk: bytes) -> Iterator[bytes]:
    while chunk:
        yield chunk
        if chunk.endswith(b"\n"):
            return
        chunk = sys.stdin.buffer.readline(CHARACTERS_AT_ONCE)


def _text_of(chunks: Iterable[bytes], file: ModelFile, context: int) -> str:
    """The text, less a final newline. Invalid UTF-8 is refused on tokenizing, as in arguments."""
    counter = TokenCounter(context)
    pieces: list[str] = []
    for piece in codecs.iterdecode(chunks, "utf-8", "surrogateescape"):
        # Counting is a piece behind, so that a short text does not wait for the tokenizer.
        if pieces:
            counter.add(file.tokenizer, pieces[-1])
        pieces.append(piece)
    return re.sub(r"\r?\n\Z", "", "".join(pieces).removeprefix("\N{BYTE ORDER MARK}"))
