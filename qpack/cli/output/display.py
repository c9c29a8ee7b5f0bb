"""Everything that the commands print. Text is shown as it is: never as markup or control codes."""

import json
import math
import os
import re
import sys
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, TextIO

import msgspec

from qpack.format_spec.base.errors import QpackError, printable
from qpack.system.console import is_broken_pipe, is_terminal

# rich is slow to import, so only what draws with it waits for that.
if TYPE_CHECKING:
    from rich.console import Console
    from rich.text import Text

# Only a terminal has a right edge. In a pipe, each row stays on one line, for grep.
_PIPE_WIDTH = 1 << 20
_CONTROLS = re.compile(r"(?!\r\n)[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def console(*, stderr: bool = False) -> "Console":
    from rich.console import Console

    stream = sys.stderr if stderr else sys.stdout
    width = None if is_terminal(stream) else _PIPE_WIDTH
    return Console(stderr=stderr, width=width, markup=False, emoji=False, highlight=False)


def say(line: str = "") -> None:
    _write_out(printable(line))


def say_piece(text: str, dim: bool = False) -> None:
    """Print part of a streamed text, keeping its tabs and newlines. Only a terminal dims it."""
    text = _CONTROLS.sub(lambda found: printable(found[0]), text)
    if dim and is_terminal(sys.stdout) and os.environ.get("TERM") != "dumb":
        text = f"\x1b[2m{text}\x1b[0m"
    _write_out(text, end="")


def tell(line: str) -> None:
    """Print a line on stderr. If stderr is closed, the command still continues."""
    try:
        print(_encodable(printable(line), sys.stderr), file=sys.stderr, flush=True)
    except OSError:
        abandon(sys.stderr)


def abandon(stream: TextIO) -> None:
    """Point a broken stream at /dev/null, or Python would retry the write at exit and complain."""
    with open(os.devnull, "wb") as nowhere:
        os.dup2(nowhere.fileno(), stream.fileno())


def print_json(result: object) -> None:
    """Print structs, dataclasses or plain data as JSON. Infinities and NaN become null."""
    _write_out(json.dumps(_finite(msgspec.to_builtins(result)), indent=2))


def print_table(
    header: Sequence[str] | None,
    rows: Iterable[Sequence[object]],
    *,
    right: Collection[int] = (),
    indent: int = 0,
) -> None:
    """Print a table. Columns in `right` are right-aligned; the others wrap to fit a terminal."""
    from rich.table import Table

    cells = [[_cell(value) for value in row] for row in rows]
    table = Table(box=None, show_header=header is not None, pad_edge=False)
    for index in range(len(header) if header else max(map(len, cells), default=0)):
        table.add_column(
            _cell(header[index] if header else ""),
            justify="right" if index in right else "left",
            no_wrap=index in right,
            overflow="fold",
        )
    for row in cells:
        table.add_row(*row)
    screen = console()
    drawn = screen.render_lines(
        table, screen.options.update_width(screen.width - indent), pad=False
    )
    lines = ["".join(segment.text for segment in line) for line in drawn]
    _write_out("\n".join((" " * indent + line).rstrip() for line in lines))


def print_facts(facts: Mapping[str, object]) -> None:
    """Print labels and their values, leaving out the empty ones."""
    print_table(None, [(label, value) for label, value in facts.items() if value not in (None, "")])


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def format_support(is_supported: bool | None, why_not: str) -> str:
    if is_supported is None:
        return f"unknown: {why_not}"
    return "yes" if is_supported else f"no: {why_not}"


def format_shape(shape: Sequence[int]) -> str:
    return " x ".join(map(str, shape)) or "scalar"


def _cell(value: object) -> "Text":
    from rich.text import Text

    return Text(_encodable(printable(str(value)), sys.stdout))


def _encodable(text: str, stream: TextIO) -> str:
    encoding = stream.encoding or "utf-8"
    return text.encode(encoding, "backslashreplace").decode(encoding)


def _write_out(text: str, end: str = "\n") -> None:
    try:
        print(_encodable(text, sys.stdout), end=end, flush=True)
    except OSError as error:
        if is_broken_pipe(error):
            raise BrokenPipeError from error
        abandon(sys.stdout)
        raise QpackError(f"cannot write to standard output: {error.strerror}") from error


def _finite(value: object) -> object:
    if isinstance(value, dict):
        return {key: _finite(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_finite(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value
