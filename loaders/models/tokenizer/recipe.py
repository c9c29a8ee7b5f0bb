"""Reads and validates a GGUF's tokenizer metadata, without a tokenizer library."""

from dataclasses import dataclass
from typing import Any

from qpack.format_spec.base.errors import first_and_more, option
from qpack.loaders.models.header import Header
from .splitting import SPLITTINGS, Splitting
from .templates import read_templates
from .vocabulary import Vocabulary

_ROLES = {"bos_token": "bos", "eos_token": "eos", "unk_token": "unknown", "pad_token": "padding"}
_NFC = "tokenizer.ggml.normalizer.nfc"


@dataclass(frozen=True)
class Bpe:
    splitting: Splitting
    merges: list[tuple[str, str]]


@dataclass(frozen=True)
class SentencePiece:
    scores: list[float]
    adds_space: bool


@dataclass(frozen=True)
class Recipe:
    """Everything needed to build a tokenizer.

    `roles` maps transformers' names, such as "bos_token", to ids. `warnings` are warnings to show.
    """

    model: Bpe | SentencePiece
    vocabulary: Vocabulary
    roles: dict[str, int]
    adds_bos: bool
    adds_eos: bool
    normalizes_nfc: bool
    strips_after_markers: bool
    chat_template: str | dict[str, str] | None
    warnings: list[str]


def read_recipe(header: Header, embedding_rows: int) -> Recipe:
    kind = header.get("tokenizer.ggml.model", str, "none")
    if kind not in ("gpt2", "gemma4", "llama"):
        header.refuse(f"its tokenizer is {kind!r}, not BPE or SentencePiece; {_advice()}")
    vocabulary = _checked_vocabulary(header, embedding_rows)
    tokens, warnings = vocabulary.tokens, _ignored_normalizers(header)
    model = (
        _sentencepiece(header, tokens) if kind == "llama" else _bpe(header, vocabulary, warnings)
    )
    roles = {name: i for name, role in _ROLES.items() if (i := vocabulary.role(role)) is not None}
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
        normalizes_nfc=header.get(_NFC, bool, False),
        # Phi-3 strips spaces after special tokens. No key says so, and llama.cpp also uses the
        # name.
        strips_after_markers="phi-3" in name or "phi3" in name,
        chat_template=read_templates(header, bos, as_text),
        warnings=warnings,
    )


def _checked_vocabulary(header: Header, embedding_rows: int) -> Vocabulary:
    tokens = header.get("tokenizer.ggml.tokens", list[str])
    if not 0 < len(tokens) <= embedding_rows:
        header.refuse(f"it has {len(tokens)} tokens for {embedding_rows} rows of embeddings")
    _for_each_token(header, "token_type", int, len(tokens))
    try:
        "".join(tokens).encode()
    except UnicodeEncodeError:
        header.refuse(f"not all of its tokens are UTF-8; {_advice()}")
    return Vocabulary(header, embedding_rows)


def _ignored_normalizers(header: Header) -> list[str]:
    return [
        f"sets {key!r}, but text is not normalized in that way"
        for key in header.metadata
        if key.startswith("tokenizer.ggml.normalizer.") and key != _NFC and header.metadata[key]
    ]


def _adds_bos(header: Header, model: Bpe | SentencePiece) -> bool:
    if isinstance(model, Bpe) and model.splitting is SPLITTINGS["gemma4"]:
        return True  # Early files say otherwise, and the model fails without one.
    default = isinstance(model, SentencePiece) or model.splitting.adds_bos
    return bool(header.get("tokenizer.ggml.add_bos_token", bool, default))


def _bpe(header: Header, vocabulary: Vocabulary, warnings: list[str]) -> Bpe:
    name = header.get("tokenizer.ggml.pre", str, "")
    if header.get("tokenizer.ggml.model", str) == "gemma4":
        name = "gemma4"
    elif name in ("", "default"):
        warnings.append("names no pre-tokenizer, so GPT-2's is used")
        name = "gpt-2"
    elif name not in SPLITTINGS:
        header.refuse(f"its pre-tokenizer {name!r} is unknown; {_advice()}")
    if header.get(key := "tokenizer.ggml.metaspace.prepend_scheme", str, "never") != "never":
        header.refuse(f"it sets {key!r}; {_advice()}")
    merges, broken, known = [], [], vocabulary.ids
    # If a merge is listed twice, its first position counts.
    for merge in dict.fromkeys(header.get("tokenizer.ggml.merges", list[str])):
        cut = merge.find(" ", 1)
        left, right = merge[:cut], merge[cut + 1 :]
        if cut > 0 and left in known and right in known and left + right in known:
            merges.append((left, right))
        else:
            broken.append(merge)
    if broken and not merges:
        header.refuse(f"no merge fits its tokens, from the merge {broken[0]!r} on; {_advice()}")
    if broken:
        merge = first_and_more(list(map(repr, broken)))
        warnings.append(f"lacks tokens for some merges, which are skipped: {merge}")
    return Bpe(SPLITTINGS[name], merges)


def _sentencepiece(header: Header, tokens: list[str]) -> SentencePiece:
    scores = _for_each_token(header, "scores", float, len(tokens))
    return SentencePiece(scores, header.get("tokenizer.ggml.add_space_prefix", bool, True))


def _for_each_token(header: Header, key: str, kind: Any, count: int) -> list[Any]:
    values: list[Any] = header.get(f"tokenizer.ggml.{key}", list[kind], [kind()] * count)
    if len(values) < count:
        header.refuse(f"its 'tokenizer.ggml.{key}' has {len(values)} items, not {count}")
    return values[:count]


def _advice() -> str:
    return f"name another with {option('tokenizer')}"
