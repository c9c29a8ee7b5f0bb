"""The standard streams, and the shell that the user types into."""

import errno
import io
import os
import re
import select
import shlex
import sys
import time
from collections.abc import Iterable
from contextlib import suppress
from typing import TextIO

if sys.platform == "win32":
    from . import win32

END_OF_INPUT = "Ctrl-Z and Enter" if sys.platform == "win32" else "Ctrl-D"
NULL_DEVICE = "NUL" if sys.platform == "win32" else os.devnull

_SHELLS = {"sh", "bash", "dash", "zsh", "fish", "cmd", "powershell", "pwsh"}
_SECONDS_BETWEEN_LOOKS = 0.01
# Neither cmd nor PowerShell gives these a meaning.
_PLAIN_WORD = re.compile(r"[\w.:/\\-]+")


def is_terminal(stream: TextIO) -> bool:
    """Windows' `isatty` is true of NUL as well."""
    if sys.platform == "win32":
        return stream.isatty() and win32.is_console(stream.fileno())
    else:
        return stream.isatty()


def prepare_output() -> None:
    """Give pipes and files the same bytes on Windows as elsewhere, whatever its code page."""
    if sys.platform == "win32":
        for stream in (sys.stdout, sys.stderr):
            if not isinstance(stream, io.TextIOWrapper):
                continue
            if is_terminal(stream):
                win32.enable_escape_codes(stream.fileno())
            else:
                encoding = None if os.environ.get("PYTHONIOENCODING") else "utf-8"
                stream.reconfigure(encoding=encoding, errors=stream.errors, newline="\n")


def quoted(word: str) -> str:
    """For a command that the user will paste. Windows' cmd knows only double quotes."""
    return f'"{word}"' if sys.platform == "win32" else f"'{word}'"


def command_line(words: Iterable[str]) -> str:
    """A command that the user will paste, with quotes around the words that need them."""
    if sys.platform == "win32":
        return " ".join(word if _PLAIN_WORD.fullmatch(word) else quoted(word) for word in words)
    else:
        return shlex.join(words)


def is_broken_pipe(error: OSError) -> bool:
    """Whether a write failed because its reader has left."""
    return error.errno == errno.EPIPE or (sys.platform == "win32" and error.errno == errno.EINVAL)


def wait_for_pipe(fd: int, seconds: float) -> bool:
    """Whether the pipe gets data, or is closed, within that time."""
    if sys.platform == "win32":
        deadline = time.monotonic() + seconds
        while not win32.pipe_is_ready(fd):
            if time.monotonic() > deadline:
                return False
            time.sleep(_SECONDS_BETWEEN_LOOKS)
        return True
    else:
        return bool(select.select([fd], [], [], seconds)[0])


def is_fed_by_a_pipeline(fd: int) -> bool:
    """Whether the pipe is the output of a command that the same shell has started."""
    import psutil

    with suppress(psutil.Error, OSError):
        if sys.platform == "win32":
            creator = win32.creator_of_pipe(fd)
            return creator is not None and _is_shell(psutil.Process(creator).name())
        elif sys.platform == "darwin":
            # It does not tell who has a pipe open.
            parent = psutil.Process(os.getppid())
            return _is_shell(parent.name()) and len(parent.children()) > 1
        else:
            for process in psutil.Process(os.getppid()).children(recursive=True):
                with suppress(OSError):
                    output = os.stat(f"/proc/{process.pid}/fd/1")
                    if process.pid != os.getpid() and os.path.samestat(output, os.fstat(fd)):
                        return True
    return False


def _is_shell(program: str) -> bool:
    return program.lower().removesuffix(".exe") in _SHELLS
