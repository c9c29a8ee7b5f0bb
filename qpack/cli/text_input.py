"""Reads prompts from standard input, and stops at one that is too long for the context."""

import codecs
import io
import os
import stat
import sys
from collections.abc import Iterable, Iterator
from functools import partial

from qpack.format_spec.base.errors import UsageError, warn
from qpack.loaders.decoding.model_file import ModelFile
from qpack.loaders.decoding.text.prompts import CHARACTERS_AT_ONCE, TokenCounter
from qpack.system import console
from .output.display import tell

_SECONDS_FOR_A_PIPE = 3


def read_prompt(file: ModelFile, context: int, given: str | None) -> str:
    """Standard input, and then the text that is `given` with -p, joined as `ollama run` does."""
    if given is not None:
        return _after_piped_text(given, file, context)
    if console.is_terminal(sys.stdin):
        tell(f"type the prompt, and end it with {console.END_OF_INPUT}")
    text = _text_of(_chunks_of_input(), file, context)
    if not text.strip():
        raise UsageError("standard input is empty; pipe a prompt into it, or give one with -p")
    return text.removesuffix("\n")


def _after_piped_text(given: str, file: ModelFile, context: int) -> str:
    descriptor = _descriptor_of_input()
    if descriptor is not None and not _has_input(descriptor):
        return given
    piped = _text_of(_chunks_of_input(), file, context)
    if piped.strip():
        return f"{piped} {given}" if given else piped.removesuffix("\n")
    # It is no error, since ssh and CI services hand down empty pipes too.
    if descriptor is not None:
        warn("standard input is empty, so the prompt is only -p")
    return given


def read_lines(file: ModelFile, context: int) -> Iterator[str | UsageError]:
    """Each line, or the reason why it is skipped."""
    while start := sys.stdin.buffer.readline(CHARACTERS_AT_ONCE):
        chunks = _chunks_of_line(start)
        try:
            line: str | UsageError = _text_of(chunks, file, context).removesuffix("\n")
        except UsageError as error:
            line = error
        yield line
        for _ in chunks:
            pass


def _descriptor_of_input() -> int | None:
    """None if a program that calls the command has put its input in memory."""
    try:
        return sys.stdin.fileno()
    except io.UnsupportedOperation:
        return None


def _has_input(descriptor: int) -> bool:
    """Whether standard input is meant to be read, though -p gives a prompt.

    A script or a service may hand down a pipe that nobody will ever write to or close.
    """
    status = os.fstat(descriptor)
    if not (stat.S_ISFIFO(status.st_mode) or stat.S_ISSOCK(status.st_mode)):
        return stat.S_ISREG(status.st_mode)
    if console.wait_for_pipe(descriptor, _SECONDS_FOR_A_PIPE):
        return True
    if console.is_fed_by_a_pipeline(descriptor):
        tell("waiting for standard input")
        return True
    warn(
        f"nothing came from standard input in {_SECONDS_FOR_A_PIPE} s, so the prompt is only -p; "
        f"add < {console.NULL_DEVICE} to skip this wait"
    )
    return False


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
    """The text, without a BOM or CRs. Invalid UTF-8 is refused on tokenizing, as in arguments."""
    counter = TokenCounter(context)
    pieces: list[str] = []
    for piece in codecs.iterdecode(chunks, "utf-8", "surrogateescape"):
        # Counting is a piece behind, so that a short text does not wait for the tokenizer.
        if pieces:
            counter.add(file.tokenizer, pieces[-1].replace("\r\n", "\n"))
        pieces.append(piece)
    return "".join(pieces).removeprefix("\N{BYTE ORDER MARK}").replace("\r\n", "\n")
