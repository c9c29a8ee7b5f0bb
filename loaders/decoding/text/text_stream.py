"""Streaming detokenization and stop strings."""

import codecs
import re
from collections.abc import Mapping, Sequence
from itertools import compress

from qpack.loaders.models.tokenizer.interface import Tokenizer

_REPLACEMENT = "\N{REPLACEMENT CHARACTER}"
# A character has at most 4 bytes, so an unfinished one lies within this many tokens.
_UNFINISHED_TOKENS = 3
# SentencePiece's token for a byte.
_BYTE_TOKEN = re.compile("<0x([0-9A-F]{2})>")


class Detokenizer:
    """Gives the text that follows `prompt`, without control tokens other than the `kept` ones.

    A token decoded alone can lose its leading space, or be part of a character, so each is decoded
    after the piece before it, and waits until its last character is whole or never can be.
    """

    def __init__(
        self, tokenizer: Tokenizer, prompt: Sequence[int], kept: Mapping[int, str] | None = None
    ) -> None:
        self._tokenizer = tokenizer
        self._vocabulary = len(tokenizer)
        self._kept = kept or {}
        self._context = list(prompt)
        self._waiting: list[int] = []
        self._bytes = codecs.getincrementaldecoder("utf-8")(errors="replace")

    def add(self, token: int) -> str:
        if token in self._kept:
            return self.flush() + self._kept[token]
        byte = self._byte_of(token)
        if byte is None:
            return self._bytes.decode(b"", final=True) + self._add_piece(token)
        # The tokenizer would spoil a whole run of byte tokens if one of them were out of place.
        text = self._release() + self._bytes.decode(bytes([byte]))
        self._context = [token]
        return text

    def flush(self) -> str:
        return self._release() + self._bytes.decode(b"", final=True)

    def _byte_of(self, token: int) -> int | None:
        if token >= self._vocabulary:
            return None
        spelled = _BYTE_TOKEN.fullmatch(self._tokenizer.token(token))
        # In another kind of vocabulary, such a token is the text that it spells.
        if not spelled or len(self._tokenizer.decode([token])) > 1:
            return None
        return int(spelled[1], 16)

    def _add_piece(self, token: int) -> str:
        self._waiting.append(token)
        text = self._text_of(self._waiting)
        if text and not text.endswith(_REPLACEMENT):
            self._context = self._waiting
            self._waiting = []
            return text
        early = self._waiting[:-_UNFINISHED_TOKENS]
        late = self._waiting[-_UNFINISHED_TOKENS:]
        settled = self._text_of(early)
        unsettled = self._tokenizer.decode(late)
        # The early tokens are settled if no character lies across the cut.
        if settled and unsettled and settled + unsettled == text:
            self._context = early
            self._waiting = late
            return settled
        return ""

    def _release(self) -> str:
        text = self._text_of(self._waiting)
        self._waiting = []
        return text

    def _text_of(self, ids: list[int]) -> str:
        if not ids:
            return ""
        decode = self._tokenizer.decode
        return decode(self._context + ids)[len(decode(self._context)) :]


class StopFinder:
    """Passes text on up to the first stop string, holding back what could start one."""

    def __init__(self, stops: Sequence[str]) -> None:
        self.found: str | None = None
        self._stops = stops
        self._waiting = ""
        # For each character that is waiting, whether it is to be passed on.
        self._are_shown: list[bool] = []

    @property
    def has_stopped(self) -> bool:
        return self.found is not None

    def add(self, text: str, is_shown: bool = True) -> str:
        """A text that is not shown, such as a control token's, may be part of a stop string."""
        if self.has_stopped:
            return ""
        self._waiting += text
        self._are_shown += [is_shown] * len(text)
        if present := [stop for stop in self._stops if stop in self._waiting]:
            self.found = min(present, key=self._waiting.index)
            return self._take(self._waiting.index(self.found))
        return self._take(unsure_from(self._waiting, self._stops))

    def flush(self) -> str:
        return "" if self.has_stopped else self._take(len(self._waiting))

    def _take(self, length: int) -> str:
        taken = "".join(compress(self._waiting[:length], self._are_shown))
        self._waiting = self._waiting[length:]
        del self._are_shown[:length]
        return taken


def unsure_from(text: str, markers: Sequence[str]) -> int:
    """Where the end of `text` begins that more text could turn into one of the `markers`."""
    for at in range(max(0, len(text) - max(map(len, markers), default=0)), len(text)):
        if any(marker.startswith(text[at:]) and marker != text[at:] for marker in markers):
            return at
    return len(text)
