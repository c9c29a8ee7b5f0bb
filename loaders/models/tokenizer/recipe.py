"""Reads and validates a GGUF's tokenizer metadata, without a tokenizer library."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from gguf import TokenType
from numpy.typing import NDArray

from qpack.format_spec.base.errors import option, warn
from qpack.format_spec.gguf.strings import Strings
from qpack.loaders.models.header import Header
from .merges import split_merge
from .splitting import SPLITTINGS, Splitting
from .templates import read_templates
from .vocabulary import SPACE, Vocabulary

_ROLES = {"bos_token": "bos", "eos_token": "eos", "unk_token": "unknown", "pad_token": "padding"}
_NORMALIZER = "tokenizer.ggml.normalizer."
_NORMALIZERS = ("nfc", "lowercase", "strip_accents")
# A file in which none of the first merges fits has merges of another vocabulary.
_MERGES_CHECKED = 1000


@dataclass(frozen=True)
class Bpe:
    splitting: Splitting
    merges: Strings


@dataclass(frozen=True)
class SentencePiece:
    scores: NDArray[np.floating]
    adds_space: bool
    has_lost_scores: bool

    def scores_of(self, ids: dict[str, int]) -> dict[str, float]:
        return dict(zip(ids, self.scores[list(ids.values())].tolist(), strict=True))


@dataclass(frozen=True)
class Recipe:
    """Everything needed to build a tokenizer.

    `roles` maps transformers' names, such as "bos_token", to ids.
    """

    model: Bpe | SentencePiece
    vocabulary: Vocabulary
    roles: dict[str, int]
    adds_bos: bool
    adds_eos: bool
    normalizers: frozenset[str]
    strips_after_markers: bool
    chat_template: str | dict[str, str] | None

    @property
    def prefers_whole_words(self) -> bool:
        return isinstance(self.model, Bpe) and self.model.splitting.prefers_whole_words


def read_recipe(header: Header, embedding_rows: int) -> Recipe:
    kind = header.get("tokenizer.ggml.model", str, "none")
    if kind not in ("gpt2", "gemma4", "llama"):
        header.refuse(f"its tokenizer is {kind!r}, not BPE or SentencePiece; {_advice()}")
    vocabulary = _checked_vocabulary(header, embedding_rows)
    tokens = vocabulary.tokens
    model = _sentencepiece(header, vocabulary) if kind == "llama" else _bpe(header, tokens)
    role_ids = {name: vocabulary.role(role) for name, role in _ROLES.items()}
    roles = {name: index for name, index in role_ids.items() if index is not None}
    adds_bos = "bos_token" in roles and _adds_bos(header, model)
    bos = tokens[roles["bos_token"]] if adds_bos else None
    # Ordinary text gets no role in the tokenizer, so templates get these as variables instead.
    as_text = {name: tokens[index] for name, index in roles.items() if vocabulary.is_text(index)}
    name = header.get("general.name", str, "").lower()
    return Recipe(
        model=model,
        vocabulary=vocabulary,
        roles=roles,
        adds_bos=adds_bos,
        adds_eos="eos_token" in roles and header.get("tokenizer.ggml.add_eos_token", bool, False),
        normalizers=_normalizers(header),
        # Phi-3 strips spaces after special tokens. No key says so, and llama.cpp also uses the
        # name.
        strips_after_markers="phi-3" in name or "phi3" in name,
        chat_template=read_templates(header, bos, as_text),
    )


def warn_of_lost_scores(header: Header, recipe: Recipe) -> None:
    if isinstance(recipe.model, SentencePiece) and recipe.model.has_lost_scores:
        warn(f"{header.path} gives all tokens equal scores, so their order is taken instead")


def _checked_vocabulary(header: Header, embedding_rows: int) -> Vocabulary:
    tokens = header.strings("tokenizer.ggml.tokens")
    if not 0 < len(tokens) <= embedding_rows:
        header.refuse(f"it has {len(tokens)} tokens for {embedding_rows} rows of embeddings")
    _for_each_token(header, "token_type", int, len(tokens))
    if not tokens.are_utf8():
        header.refuse(f"not all of its tokens are UTF-8; {_advice()}")
    return Vocabulary(header, embedding_rows)


def _normalizers(header: Header) -> frozenset[str]:
    keys = [key for key in header.metadata if key.startswith(_NORMALIZER) and header.metadata[key]]
    for key in keys:
        if key.removeprefix(_NORMALIZER) not in _NORMALIZERS:
            header.refuse(f"it sets {key!r}, and qpack cannot normalize in that way; {_advice()}")
    return frozenset(key.removeprefix(_NORMALIZER) for key in keys if header.get(key, bool))


def _adds_bos(header: Header, model: Bpe | SentencePiece) -> bool:
    if isinstance(model, Bpe) and model.splitting is SPLITTINGS["gemma4"]:
        return True  # Early files say otherwise, and the model fails without one.
    default = isinstance(model, SentencePiece) or model.splitting.adds_bos
    return bool(header.get("tokenizer.ggml.add_bos_token", bool, default))


def _bpe(header: Header, tokens: Strings) -> Bpe:
    name = header.get("tokenizer.ggml.pre", str, "") or "default"
    if header.get("tokenizer.ggml.model", str) == "gemma4":
        name = "gemma4"
    elif name not in SPLITTINGS:
        header.refuse(f"its pre-tokenizer {name!r} is unknown; {_advice()}")
    if header.get(key := "tokenizer.ggml.metaspace.prepend_scheme", str, "never") != "never":
        header.refuse(f"it sets {key!r}; {_advice()}")
    merges = header.strings("tokenizer.ggml.merges")
    first = merges.first(_MERGES_CHECKED).tolist()
    if first and not any(split_merge(line, tokens) for line in first):
        header.refuse(f"no merge fits its tokens, from the merge {first[0]!r} on; {_advice()}")
    return Bpe(SPLITTINGS[name], merges)


def _sentencepiece(header: Header, vocabulary: Vocabulary) -> SentencePiece:
    scores = _for_each_token(header, "scores", float, len(vocabulary.tokens))
    adds_space = header.get("tokenizer.ggml.add_space_prefix", bool, True)
    merged = scores[(vocabulary.types == TokenType.NORMAL) & ~vocabulary.are_characters()]
    # A file converted from a tokenizer.json has one score throughout.
    has_lost_scores = len(merged) > 1 and bool(np.all(merged == merged[0]))
    if has_lost_scores:
        scores = _scores_by_order(vocabulary.tokens)
    return SentencePiece(scores, adds_space, has_lost_scores)


def _scores_by_order(tokens: Strings) -> NDArray[np.floating]:
    """SentencePiece lists its tokens by falling score, but merges runs of spaces last."""
    scores = -np.arange(len(tokens), dtype=np.float64)
    scores[[not token.strip(SPACE) for token in tokens.tolist()]] = -len(tokens)
    return scores


def _for_each_token(header: Header, name: str, kind: Any, count: int) -> NDArray[Any]:
    key = f"tokenizer.ggml.{name}"
    values = header.numbers(key, kind) if key in header.metadata else np.zeros(count, kind)
    if len(values) < count:
        header.refuse(f"its {key!r} has {len(values)} items, not {count}")
    return values[:count]


def _advice() -> str:
    return f"name another with {option('tokenizer')}"
