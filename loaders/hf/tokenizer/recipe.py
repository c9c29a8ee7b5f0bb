"""What a GGUF says of its tokenizer, checked. Reading it needs no tokenizer library."""

from dataclasses import dataclass
from typing import Any

from gguf import TokenType

from ..header import Header
from .splitting import SPLITTINGS
from .vocabulary import special_id

UNSTATED = "default"

_ADVICE = "name another with tokenizer= (--tokenizer on the command line)"
_ROLES = {"bos_token": "bos", "eos_token": "eos", "unk_token": "unknown", "pad_token": "padding"}


@dataclass(frozen=True)
class ByteLevel:
    splitting: str
    merges: list[tuple[str, str]]


@dataclass(frozen=True)
class SentencePiece:
    scores: list[float]
    adds_space: bool


@dataclass(frozen=True)
class Recipe:
    """`special` goes by transformers' names. `adds_bos` is None where the file does not say."""

    model: ByteLevel | SentencePiece
    tokens: list[str]
    types: list[int]
    special: dict[str, str | None]
    adds_bos: bool | None
    adds_eos: bool
    chat_template: str | dict[str, str] | None


def read_recipe(header: Header, embedding_rows: int) -> Recipe:
    kind = header.get("tokenizer.ggml.model", str, "none")
    if kind not in ("gpt2", "llama"):
        header.refuse(f"its tokenizer is {kind!r}, not BPE or SentencePiece; {_ADVICE}")
    tokens = header.get("tokenizer.ggml.tokens", list[str])
    if not 0 < len(tokens) <= embedding_rows:
        header.refuse(f"it has {len(tokens)} tokens for {embedding_rows} rows of embeddings")
    types = _for_each_token(header, "token_type", int, [TokenType.NORMAL] * len(tokens))
    ids = {name: special_id(header, role, len(tokens)) for name, role in _ROLES.items()}
    try:
        "".join(tokens).encode()
    except UnicodeEncodeError:
        header.refuse(f"not all of its tokens are UTF-8; {_ADVICE}")
    return Recipe(
        model=_byte_level(header, tokens) if kind == "gpt2" else _sentencepiece(header, tokens),
        tokens=tokens,
        types=types,
        special={name: None if index is None else tokens[index] for name, index in ids.items()},
        adds_bos=header.get("tokenizer.ggml.add_bos_token", bool, None),
        adds_eos=header.get("tokenizer.ggml.add_eos_token", bool, False),
        chat_template=_chat_templates(header),
    )


def _byte_level(header: Header, tokens: list[str]) -> ByteLevel:
    name = header.get("tokenizer.ggml.pre", str, UNSTATED)
    if name != UNSTATED and name not in SPLITTINGS:
        header.refuse(f"its pre-tokenizer {name!r} is unknown; {_ADVICE}")
    return ByteLevel(name, _listed_merges(header, set(tokens)))


def _sentencepiece(header: Header, tokens: list[str]) -> SentencePiece:
    scores = _for_each_token(header, "scores", float, [0.0] * len(tokens))
    return SentencePiece(scores, header.get("tokenizer.ggml.add_space_prefix", bool, True))


def _listed_merges(header: Header, vocab: set[str]) -> list[tuple[str, str]]:
    merges = []
    for merge in header.get("tokenizer.ggml.merges", list[str]):
        left, _, right = merge.partition(" ")
        if not (left in vocab and right in vocab and left + right in vocab):
            header.refuse(f"its merge {merge!r} is not of two tokens into a third; {_ADVICE}")
        merges.append((left, right))
    return merges


def _for_each_token(header: Header, key: str, kind: Any, default: list[Any]) -> list[Any]:
    values: list[Any] = header.get(f"tokenizer.ggml.{key}", list[kind], default)
    if len(values) != len(default):
        header.refuse(f"its 'tokenizer.ggml.{key}' has {len(values)} items, not {len(default)}")
    return values


def _chat_templates(header: Header) -> str | dict[str, str] | None:
    key = "tokenizer.chat_template"
    default: str | None = header.get(key, str, None)
    named = {
        name: header.get(f"{key}.{name}", str) for name in header.get(f"{key}s", list[str], [])
    }
    return named | ({"default": default} if default else {}) if named else default
