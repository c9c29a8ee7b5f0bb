"""The tokenizer of a folder that has a tokenizer.json, as transformers saves it."""

import json
import threading
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import tokenizers

from .decoding import without_alias
from .escaping import encode_escaped
from .interface import Tokenizer

VOCABULARY_FILE = "tokenizer.json"
# A later one overrides an earlier one.
_SETTINGS_FILES = ("special_tokens_map.json", "tokenizer_config.json")
_TEMPLATE_FILE = "chat_template.jinja"
FILES = (VOCABULARY_FILE, *_SETTINGS_FILES, _TEMPLATE_FILE)


class FolderTokenizer(Tokenizer):
    def __init__(self, folder: Path) -> None:
        self._backend = tokenizers.Tokenizer.from_file(str(folder / VOCABULARY_FILE))
        self._backend.no_truncation()
        self._backend.no_padding()
        # The backend keeps, as its own state, whether control tokens are matched.
        self._lock = threading.Lock()
        settings: dict[str, Any] = {}
        for name in _SETTINGS_FILES:
            if (folder / name).is_file():
                settings |= json.loads((folder / name).read_bytes())
        self.chat_template = _chat_template(folder, settings)
        self.special_tokens = _special_tokens(settings)
        self._add_missing_tokens(settings)
        self.bos_id = self._id_of("bos_token")
        self.eos_id = self._id_of("eos_token")

    def _add_missing_tokens(self, settings: dict[str, Any]) -> None:
        """The settings may list added tokens, and give roles, that tokenizer.json does not."""
        added = {token.content for token in self._backend.get_added_tokens_decoder().values()}
        listed = settings.get("added_tokens_decoder", {})
        for index in sorted(listed, key=int):
            if listed[index]["content"] not in added:
                self._backend.add_tokens([tokenizers.AddedToken(**listed[index])])
        known = self._backend.get_added_tokens_decoder().values()
        controls = {token.content for token in known if token.special}
        self._backend.add_special_tokens(
            [token for token in self.special_tokens.values() if token not in controls]
        )

    def _id_of(self, role: str) -> int | None:
        token = self.special_tokens.get(role)
        return None if token is None else self._backend.token_to_id(token)

    def __len__(self) -> int:
        return int(self._backend.get_vocab_size())

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        with self._lock:
            self._backend.encode_special_tokens = False
            return list(self._backend.encode(text, add_special_tokens=add_special_tokens).ids)

    def encode_as_text(self, text: str) -> list[tuple[int, int]]:
        with self._lock:
            self._backend.encode_special_tokens = True
            found = self._backend.encode(text, add_special_tokens=False)
        return list(zip([start for start, _ in found.offsets], found.ids, strict=True))

    def encode_escaped(self, text: str) -> list[int]:
        return encode_escaped(self._backend, text)

    def decode(self, ids: Sequence[int], skip_special_tokens: bool = True) -> str:
        return str(self._backend.decode(list(ids), skip_special_tokens=skip_special_tokens))

    def token(self, index: int) -> str:
        return without_alias(str(self._backend.id_to_token(index)))

    def control_tokens(self) -> dict[int, str]:
        added = self._backend.get_added_tokens_decoder()
        return {
            index: without_alias(token.content) for index, token in added.items() if token.special
        }

    @cached_property
    def added_spellings(self) -> frozenset[str]:
        added = self._backend.get_added_tokens_decoder()
        return frozenset(token.content for token in added.values())


def _chat_template(folder: Path, settings: dict[str, Any]) -> str | dict[str, str] | None:
    if (folder / _TEMPLATE_FILE).is_file():
        return (folder / _TEMPLATE_FILE).read_text("utf-8")
    stated: str | list[dict[str, str]] | None = settings.get("chat_template")
    if isinstance(stated, list):
        return {entry["name"]: entry["template"] for entry in stated}
    return stated


def _special_tokens(settings: dict[str, Any]) -> dict[str, str]:
    """Each is written as its text, or as a record that has the text as its content."""
    extra = settings.get("extra_special_tokens")
    named = settings | extra if isinstance(extra, dict) else settings
    tokens = {}
    for name, value in named.items():
        token = value.get("content") if isinstance(value, dict) else value
        if name.endswith("_token") and isinstance(token, str):
            tokens[name] = token
    return tokens
