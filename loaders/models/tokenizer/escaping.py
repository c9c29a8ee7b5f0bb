"""Keeps text that spells a control token from becoming that token.

A mark is put inside each such spelling before a chat template sees it. The tokenizer looks for its
added tokens first, so it finds only the template's. Its normalizer then removes the marks, and the
text is tokenized as if no such token existed.
"""

import re
import secrets
from collections import defaultdict
from collections.abc import Iterable, Mapping
from functools import lru_cache
from typing import TypeVar, cast

import tokenizers
from tokenizers import normalizers

_Json = TypeVar("_Json")

# Digits come unchanged through a template's filters, and no message can hold ones it cannot guess.
MARK = str(10**30 + secrets.randbelow(10**30))
# Converters make some control tokens user-defined so that they are printed, such as gpt-oss's
# <|start|> and Gemma 4's <|tool_call>. Tags such as <think> are meant to be written in messages.
_CONTROL_SPELLING = re.compile(r"<[|\uff5c].+>|<.+[|\uff5c]>|<(start|end)_of_turn>|\[/?INST\]")
# A template may join these to the next, and so complete a spelling.
_JOINED_FIELDS = ("content", "text")


def looks_like_control(token: str) -> bool:
    return bool(_CONTROL_SPELLING.fullmatch(token))


class Escaper:
    """Marks the `spellings` of tokens wherever they are in messages, tools or other JSON."""

    def __init__(self, spellings: Iterable[str]) -> None:
        endings = defaultdict(list)
        self._beginnings: set[str] = set()
        for spelling in spellings:
            if len(spelling) > 1 and not spelling.isspace():
                endings[spelling[0]].append(re.escape(spelling[1:]))
                self._beginnings.update(spelling[:end] for end in range(1, len(spelling)))
        self._longest = max(map(len, self._beginnings), default=0)
        # This matches only a spelling's first character, since spellings may overlap.
        choices = [f"{re.escape(first)}(?={'|'.join(rests)})" for first, rests in endings.items()]
        self._first_characters = re.compile("|".join(choices) or "(?!)")

    @staticmethod
    @lru_cache(maxsize=8)
    def of(spellings: frozenset[str]) -> "Escaper":
        return Escaper(spellings)

    def escape(self, value: _Json) -> _Json:
        return cast(_Json, self._escape(value, is_joined=False))

    def _escape(self, value: object, is_joined: bool) -> object:
        if isinstance(value, str):
            text = self._first_characters.sub(rf"\g<0>{MARK}", value)
            return self._with_marked_end(text) if is_joined else text
        if isinstance(value, Mapping):
            return {
                self.escape(key): self._escape(item, is_joined=key in _JOINED_FIELDS)
                for key, item in value.items()
            }
        if isinstance(value, list | tuple):
            return [self.escape(item) for item in value]
        return value

    def _with_marked_end(self, text: str) -> str:
        trimmed = text.rstrip()
        if any(trimmed[-length:] in self._beginnings for length in range(1, self._longest + 1)):
            return trimmed + MARK + text[len(trimmed) :]
        return text


def unescape(text: str) -> str:
    return text.replace(MARK, "")


def unescaping(normalizer: normalizers.Normalizer | None) -> normalizers.Normalizer:
    """A `tokenizers` normalizer that first removes the marks."""
    removal = normalizers.Replace(MARK, "")
    return removal if normalizer is None else normalizers.Sequence([removal, normalizer])


def encode_escaped(backend: tokenizers.Tokenizer, text: str) -> list[int]:
    """Tokenize with another's `backend`, which is left as it is. Its model is not copied."""
    twin = tokenizers.Tokenizer(backend.model)
    twin.normalizer = unescaping(backend.normalizer)
    twin.pre_tokenizer = backend.pre_tokenizer
    added = backend.get_added_tokens_decoder()
    twin.add_tokens([_matched_before_unescaping(token) for token in added.values()])
    own_ids = {twin.token_to_id(token.content): index for index, token in added.items()}
    return [own_ids.get(index, index) for index in twin.encode(text).ids]


def _matched_before_unescaping(token: tokenizers.AddedToken) -> tokenizers.AddedToken:
    if not (token.special or token.content.startswith(("<", "["))):
        return token
    return tokenizers.AddedToken(
        token.content,
        single_word=token.single_word,
        lstrip=token.lstrip,
        rstrip=token.rstrip,
        normalized=False,
    )
