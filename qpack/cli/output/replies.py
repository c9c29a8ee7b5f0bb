"""Prints a model's reply as it streams."""

import re
from collections.abc import Iterable
from contextlib import AbstractContextManager
from itertools import chain

from qpack.format_spec.base.workers import Progress
from qpack.loaders.decoding.request import Usage
from .display import counted, say_piece
from .progress import showing_wait

# Prefill reports only between its chunks, and a large model takes seconds for this many tokens.
_LONG_PROMPT = 128
# The control characters that a JSON string may hold unescaped.
_CONTROLS_IN_JSON = re.compile(r"[\x7f-\x9f]")


def showing_prefill() -> AbstractContextManager[Progress | None]:
    return showing_wait("Reading the prompt", "token", _LONG_PROMPT)


def say_reply(pieces: Iterable[tuple[str, bool]], echo: str = "") -> None:
    """Print `echo`, once prefill has succeeded, and then each (text, is_reasoning) and a newline.

    Whatever markers the model has, reasoning stands between <think> and </think>.
    """
    thought: str | None = None
    pieces = iter(pieces)
    first = next(pieces, ("", False))
    say_piece(echo)
    try:
        for text, is_reasoning in chain([first], pieces):
            if is_reasoning and thought is None:
                say_piece("<think>\n", dim=True)
            elif thought is not None and not is_reasoning:
                _end_reasoning(thought, "\n\n")
            thought = text if is_reasoning else None
            say_piece(text, dim=is_reasoning)
    finally:
        if thought is not None:
            _end_reasoning(thought, "")
    say_piece("\n")


def say_json(texts: Iterable[str]) -> None:
    """Print an answer that is JSON, with JSON's own escapes for what a terminal must not get."""
    for text in texts:
        say_piece(_CONTROLS_IN_JSON.sub(lambda found: f"\\u{ord(found[0]):04x}", text))
    say_piece("\n")


def describe_drafts(usage: Usage) -> str:
    share = usage.accepted_tokens / usage.drafted_tokens
    return f"{share:.0%} of {counted(usage.drafted_tokens, 'drafted token')} accepted"


def _end_reasoning(last: str, gap: str) -> None:
    newline = "" if last.endswith("\n") else "\n"
    say_piece(f"{newline}</think>{gap}", dim=True)
