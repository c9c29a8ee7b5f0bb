"""Tells a chat's commands from its messages, and carries them out."""

import os
import re
import shlex
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import click

from qpack.cli.output.display import counted, say_piece, tell
from qpack.format_spec.base.errors import UsageError
from qpack.format_spec.base.paths import as_path
from .history import load_chat
from .session import Session

_HELP = """\
/retry           answer the last message again
/clear           forget the conversation, but not the system message
/system TEXT     set the system message, or with no text, remove it
/set NAME VALUE  change an option, such as temperature; /set alone lists them
/save FILE       save the conversation as JSON
/load FILE       go on with a saved conversation
/exit, /bye      end the chat, as Ctrl-D does
/help            show this
Ctrl-C ends a reply, and Alt-Enter starts a new line. A pasted text is one message.
To send a line that starts like a command, put a backslash before it.
"""
# A path such as /usr/bin is no command, and neither is Qwen's /no_think.
_COMMAND = re.compile(r"\s*(/[a-z?][a-z0-9-]*)(?:\s+(.*))?", re.IGNORECASE | re.DOTALL)
# The arguments of `LLM.stream` that the options have other names for, and Ollama's names.
_SETTING_NAMES = {
    "n": "max_new_tokens",
    "tokens": "max_new_tokens",
    "num_predict": "max_new_tokens",
    "temp": "temperature",
    "repeat_penalty": "repetition_penalty",
}
_OPTION_NAMES = {"max_new_tokens": "count", "stop": "stops"}


class Message(NamedTuple):
    """A text for the model, whatever it looks like."""

    text: str


class Exit(Exception):
    """The user has ended the chat."""


def carry_out(session: Session, line: str | Message) -> None:
    if isinstance(line, Message):
        session.ask(line.text)
    elif command := _split_command(line):
        _run(session, *command)
    elif line.startswith("\\") and _split_command(line[1:]):
        session.ask(line[1:])
    else:
        session.ask(line)


def _split_command(line: str) -> tuple[str, str] | None:
    """A command's name and the rest of its line, or None for a message."""
    if not (found := _COMMAND.fullmatch(line)):
        return None
    name = found[1].lower()
    is_known = name in _WITH_ARGUMENT or name in _WITHOUT_ARGUMENT
    # A pasted text of several lines is no mistyped command.
    if "\n" in line.strip() and not is_known:
        return None
    return name, (found[2] or "").strip()


def _run(session: Session, name: str, argument: str) -> None:
    if name in _WITH_ARGUMENT:
        _WITH_ARGUMENT[name](session, argument)
    elif name not in _WITHOUT_ARGUMENT:
        raise UsageError(
            f"there is no command {name}; /help lists them, and \\{name} sends it as a message"
        )
    elif argument:
        raise UsageError(f"{name} takes nothing after it; \\{name} sends the line as a message")
    else:
        _WITHOUT_ARGUMENT[name](session)


def _exit(_: Session) -> None:
    raise Exit


def _help(_: Session) -> None:
    say_piece(_HELP)


def _clear(session: Session) -> None:
    session.replace(session.conversation.system_messages)
    tell("(cleared the conversation)")


def _system(session: Session, text: str) -> None:
    session.conversation.set_system(text or None)
    tell(f"({'set' if text else 'removed'} the system message)")


def _save(session: Session, name: str) -> None:
    path = _path("/save", name)
    session.save(path)
    tell(f"(saved {counted(len(session.conversation.messages), 'message')} to {path})")


def _load(session: Session, name: str) -> None:
    path = _path("/load", name)
    session.replace(load_chat(path))
    tell(f"(loaded {counted(len(session.conversation.messages), 'message')} from {path})")


def _path(command: str, name: str) -> Path:
    # A terminal puts quotes around a file that is dropped on it.
    if quoted := re.fullmatch(r"(['\"])(.*)\1", name):
        name = quoted[2]
    if not name or "\n" in name:
        raise UsageError(f"{command} needs a file, as in {command} chat.json")
    return as_path(os.path.expanduser(name), "the file")


def _set(session: Session, argument: str) -> None:
    # Ollama's form is "/set parameter NAME VALUE".
    words = re.split(r"\s*=\s*|\s+", re.sub(r"^parameter\b\s*", "", argument), maxsplit=1)
    name = words[0].lower().lstrip("-").replace("-", "_")
    name = _SETTING_NAMES.get(name, name)
    text = words[1] if len(words) > 1 else ""
    if not name:
        say_piece("".join(f"{_describe(session, name)}\n" for name in session.asked))
        return
    if name == "system":
        _system(session, text)
        return
    if name in ("think", "nothink", "no_think") and not text:
        session.asked["think"] = name == "think"
        name = "think"
    elif name not in session.asked:
        raise UsageError(f"there is no setting {words[0]}; /set lists them")
    elif text:
        session.asked[name] = _parse_value(name, text)
    else:
        raise UsageError(f"/set {words[0]} needs a value")
    tell(f"({_describe(session, name)})")


def _parse_value(name: str, text: str) -> object:
    """As the command's option of that name does. "default" takes a setting back."""
    if text == "default":
        return None
    context = click.get_current_context()
    options = {option.name: option for option in context.command.params}
    option = options[_OPTION_NAMES.get(name, name)]
    try:
        return option.process_value(context, shlex.split(text) if option.multiple else text)
    except (click.BadParameter, ValueError) as error:
        raise UsageError(f"cannot set {_spelled(name)}: {error}") from None


def _describe(session: Session, name: str) -> str:
    value = session.setting(name)
    if isinstance(value, list | tuple):
        value = shlex.join(value)
    return f"{_spelled(name)} {'default' if value is None else value}"


def _spelled(name: str) -> str:
    return "tokens" if name == "max_new_tokens" else name.replace("_", "-")


_WITH_ARGUMENT: dict[str, Callable[[Session, str], None]] = {
    "/system": _system,
    "/set": _set,
    "/save": _save,
    "/load": _load,
}
_WITHOUT_ARGUMENT: dict[str, Callable[[Session], None]] = {
    "/retry": Session.retry,
    "/clear": _clear,
    "/exit": _exit,
    "/bye": _exit,
    "/help": _help,
    "/?": _help,
}
