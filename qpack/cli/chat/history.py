"""Saved chats: JSON lists of OpenAI's messages. Every field of a message is kept as it is."""

import json
import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import count
from pathlib import Path

from qpack.cli.output.display import tell
from qpack.format_spec.base.errors import QpackError, UsageError, os_errors
from qpack.format_spec.base.paths import as_path
from qpack.format_spec.base.text_file import read_text
from qpack.loaders.decoding.text.prompts import Messages
from qpack.system import files


class HistoryFile:
    """The file of `--history`. `messages` are what it held when it was last read or written."""

    def __init__(self, name: str) -> None:
        self.path = as_path(name, "--history")
        self.messages = _read_before_writing(self.path)

    def save(self, messages: Messages, replaces: bool) -> None:
        """If they are another conversation, which `replaces` the file's, that is kept beside it."""
        if json.dumps(_read_before_writing(self.path)) not in (json.dumps(self.messages), "[]"):
            raise UsageError(
                f"another program has changed {self.path}, so it is left as it is; "
                "/save FILE keeps this conversation"
            )
        if replaces and self.messages:
            names = (self.path.with_stem(f"{self.path.stem}.{number}") for number in count(1))
            kept = next(name for name in names if not os.path.lexists(name))
            _write(kept, self.messages)
            tell(f"(the earlier conversation is kept in {kept})")
        _write(self.path, messages)
        self.messages = messages


def load_chat(path: Path) -> Messages:
    """An empty file is an empty chat."""
    with _as_usage_error():
        pieces = read_text(path)
        text = next(pieces, "")
        # A model's file, named by mistake, should not be read to its end.
        if text.strip() and not text.lstrip().startswith("["):
            raise _not_a_chat(path, "it must be a JSON list of messages")
        text += "".join(pieces)
    if not text.strip():
        return []
    try:
        messages: Messages = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise _not_a_chat(path, f"its JSON is damaged ({error})") from None
    for number, message in enumerate(messages, 1):
        if not (isinstance(message, dict) and isinstance(message.get("role"), str)):
            raise _not_a_chat(path, f'its item {number} is not a message with a "role"')
    return messages


def save_chat(path: Path, messages: Messages) -> None:
    """It replaces only a file that is a saved chat."""
    _read_before_writing(path)
    _write(path, messages)


def _read_before_writing(path: Path) -> Messages:
    target = Path(os.path.realpath(path))
    exists = os.path.exists(target)
    if exists and not os.path.isfile(target):
        raise UsageError(f"cannot write {path}: it is not a regular file")
    if not os.path.isdir(target.parent):
        raise UsageError(f"cannot write {path}: there is no folder {target.parent}")
    if not os.access(target.parent, os.W_OK) or (exists and not os.access(target, os.W_OK)):
        raise UsageError(f"cannot write {path}: Permission denied")
    return load_chat(path) if exists else []


def _write(path: Path, messages: Messages) -> None:
    """Whatever happens, the file has either its old content or all of the new."""
    text = json.dumps(list(messages), ensure_ascii=False, indent=2) + "\n"
    target = Path(os.path.realpath(path))
    with (
        _as_usage_error(),
        os_errors(f"write {path}"),
        tempfile.TemporaryDirectory(prefix=".qpack-", dir=target.parent) as folder,
    ):
        draft = Path(folder, target.name)
        # Half of a surrogate pair, which JavaScript may have saved, goes back as the same escape.
        with draft.open("w", encoding="utf-8", errors="backslashreplace", newline="\n") as file:
            if target.exists():
                old = target.stat()
                files.copy_owner(file.fileno(), old)
                files.copy_mode(file.fileno(), old)
            else:
                draft.chmod(0o600)
            file.write(text)
            file.flush()
            files.sync(file.fileno())
        files.replace(draft, target)
        files.sync_folder(target.parent)


def _not_a_chat(path: Path, reason: str) -> UsageError:
    return UsageError(f"{path} is not a saved chat, and is left as it is: {reason}")


@contextmanager
def _as_usage_error() -> Iterator[None]:
    """A chat goes on after one of those, so the user can name another file."""
    try:
        yield
    except QpackError as error:
        raise UsageError(str(error)) from error
