"""A transformers tokenizer from GGUF metadata, which cuts text as llama.cpp does."""

import os
from dataclasses import dataclass
from typing import Any

from gguf import TokenType
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers
from transformers import AutoTokenizer, PreTrainedTokenizerBase, PreTrainedTokenizerFast

from qpack.format_spec.base.errors import UsageError, warn
from qpack.loaders.arrays import describe
from ..header import Header
from .vocabulary import special_id

_ADVICE = "name another with tokenizer= (--tokenizer on the command line)"
_SPACE = "\N{LOWER ONE EIGHTH BLOCK}"
_ROLES = {"bos_token": "bos", "eos_token": "eos", "unk_token": "unknown", "pad_token": "padding"}


@dataclass(frozen=True)
class _Splitting:
    """How a byte-level vocabulary cuts text into words, which a file gives only by name."""

    patterns: tuple[str, ...]
    prefers_whole_words: bool = False
    adds_bos: bool = False


_SUFFIX = "'s|'t|'re|'ve|'m|'ll|'d"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_SYMBOLS = r" ?[^\s\p{L}\p{N}]+"
_BLANKS = r"\s+(?!\S)|\s+"
_LINES = rf"\s*[\r\n]+|{_BLANKS}"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_GPT2 = rf"{_SUFFIX}| ?\p{{L}}+| ?\p{{N}}+|{_SYMBOLS}|{_BLANKS}"
_LLAMA3 = rf"(?i:{_SUFFIX})|{_LEAD}\p{{L}}+|\p{{N}}{{1,3}}|{_SYMBOLS}[\r\n]*|{_LINES}"
_QWEN2 = _LLAMA3.replace("{1,3}", "")
_TEKKEN = (
    rf"{_LEAD}{_UPPER}*{_LOWER}+|{_LEAD}{_UPPER}+{_LOWER}*|\p{{N}}|{_SYMBOLS}[\r\n/]*|{_LINES}"
)
_SPLITTINGS = {
    name: splitting
    for names, splitting in {
        "gpt-2 mpt olmo phi-2": _Splitting((_GPT2,)),
        "smollm starcoder refact": _Splitting((r"\p{N}", _GPT2)),
        "llama-bpe llama3 llama-v3 pixtral": _Splitting((_LLAMA3,), True, True),
        "smaug-bpe dbrx": _Splitting((_LLAMA3,)),
        "qwen2 deepseek-r1-qwen megrez": _Splitting((_QWEN2,)),
        "tekken": _Splitting((_TEKKEN,), True, True),
    }.items()
    for name in names.split()
}


def given_tokenizer(tokenizer: object) -> Any:
    if isinstance(tokenizer, PreTrainedTokenizerBase):
        return tokenizer
    if not isinstance(tokenizer, str | os.PathLike):
        raise UsageError(f"tokenizer is {describe(tokenizer)}, not a tokenizer, name or folder")
    try:
        return AutoTokenizer.from_pretrained(tokenizer)
    except (OSError, ValueError) as error:
        raise UsageError(f"cannot load the tokenizer {str(tokenizer)!r}: {error}") from error


def read_tokenizer(header: Header, config: Any) -> Any:
    kind = header.get("tokenizer.ggml.model", str, "none")
    if kind not in ("gpt2", "llama"):
        header.refuse(f"its tokenizer is {kind!r}, not BPE or SentencePiece; {_ADVICE}")
    tokens = header.get("tokenizer.ggml.tokens", list[str])
    if not 0 < len(tokens) <= config.vocab_size:
        header.refuse(f"it has {len(tokens)} tokens for {config.vocab_size} rows of embeddings")
    types = _for_each_token(header, "token_type", int, [TokenType.NORMAL] * len(tokens))
    ids = {name: special_id(header, role, len(tokens)) for name, role in _ROLES.items()}
    special = {name: None if index is None else tokens[index] for name, index in ids.items()}
    try:
        "".join(tokens).encode()
    except UnicodeEncodeError:
        header.refuse(f"not all of its tokens are UTF-8; {_ADVICE}")
    vocab = {token: index for index, token in enumerate(tokens)}
    if kind == "gpt2":
        splitting = _splitting(header)
        backend, adds_bos = _byte_level(header, vocab, splitting), splitting.adds_bos
    else:
        backend, adds_bos = _sentencepiece(header, tokens, vocab, special["unk_token"]), True
    backend.add_tokens(
        [
            AddedToken(token, normalized=False, special=type_ != TokenType.USER_DEFINED)
            for token, type_ in zip(tokens, types, strict=True)
            if type_ in (TokenType.UNKNOWN, TokenType.CONTROL, TokenType.USER_DEFINED)
        ]
    )
    # transformers copies the backend through JSON, and Llama 3's merges would take it a second.
    complete, backend.model = backend.model, models.BPE(vocab, [])
    tokenizer = PreTrainedTokenizerFast(  # type: ignore[no-untyped-call]
        tokenizer_object=backend,
        add_bos_token=header.get("tokenizer.ggml.add_bos_token", bool, adds_bos),
        add_eos_token=header.get("tokenizer.ggml.add_eos_token", bool, False),
        chat_template=_chat_templates(header),
        model_max_length=config.max_position_embeddings,
        model_input_names=["input_ids", "attention_mask"],
        clean_up_tokenization_spaces=False,
        padding_side="left",
        **special,
    )
    tokenizer.backend_tokenizer.model = complete
    return tokenizer


def _splitting(header: Header) -> _Splitting:
    name = header.get("tokenizer.ggml.pre", str, "default")
    if name == "default":
        warn(f"{header.path} does not say how to cut text into words, so GPT-2's way is used")
        return _SPLITTINGS["gpt-2"]
    if name not in _SPLITTINGS:
        header.refuse(f"its pre-tokenizer {name!r} is unknown; {_ADVICE}")
    return _SPLITTINGS[name]


def _byte_level(header: Header, vocab: dict[str, int], splitting: _Splitting) -> Any:
    merges = _listed_merges(header, vocab)
    backend = Tokenizer(models.BPE(vocab, merges, ignore_merges=splitting.prefers_whole_words))
    words = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in splitting.patterns]
    spelling = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    backend.pre_tokenizer = pre_tokenizers.Sequence([*words, spelling])
    backend.decoder = decoders.ByteLevel()
    return backend


def _sentencepiece(
    header: Header, tokens: list[str], vocab: dict[str, int], unknown: str | None
) -> Any:
    merges = _implied_merges(header, tokens)
    backend = Tokenizer(models.BPE(vocab, merges, unk_token=unknown, byte_fallback=True))
    encoding: list[Any] = [normalizers.Replace(" ", _SPACE)]
    decoding: list[Any] = [decoders.Replace(_SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
    if header.get("tokenizer.ggml.add_space_prefix", bool, True):
        encoding.append(normalizers.Prepend(_SPACE))
        decoding.append(decoders.Strip(" ", left=1))
    backend.normalizer = normalizers.Sequence(encoding)
    backend.decoder = decoders.Sequence(decoding)
    return backend


def _listed_merges(header: Header, vocab: dict[str, int]) -> list[tuple[str, str]]:
    merges = []
    for merge in header.get("tokenizer.ggml.merges", list[str]):
        left, _, right = merge.partition(" ")
        if not (left in vocab and right in vocab and left + right in vocab):
            header.refuse(f"its merge {merge!r} is not of two tokens into a third; {_ADVICE}")
        merges.append((left, right))
    return merges


def _implied_merges(header: Header, tokens: list[str]) -> list[tuple[str, str]]:
    """SentencePiece joins the two neighbours that make the token with the best score."""
    scores = _for_each_token(header, "scores", float, [0.0] * len(tokens))
    known, lengths = set(tokens), sorted({len(token) for token in tokens})
    # Of equal scores the leftmost wins. In a run of spaces, that is the longest piece so far.
    ranked = sorted(
        (-score, -cut, token[:cut], token[cut:])
        for token, score in zip(tokens, scores, strict=True)
        for cut in lengths
        if 0 < cut < len(token) and token[:cut] in known and token[cut:] in known
    )
    return [(left, right) for *_, left, right in ranked]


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
