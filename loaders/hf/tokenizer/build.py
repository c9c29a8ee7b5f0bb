"""A transformers tokenizer from GGUF metadata, which cuts text as llama.cpp does."""

import os
from typing import Any

from gguf import TokenType
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers
from transformers import AutoTokenizer, PreTrainedTokenizerBase, PreTrainedTokenizerFast

from qpack.format_spec.base.errors import UsageError, warn
from qpack.loaders.arrays import describe
from ..header import Header
from .recipe import UNSTATED, ByteLevel, SentencePiece, read_recipe
from .splitting import SPLITTINGS, Splitting

_SPACE = "\N{LOWER ONE EIGHTH BLOCK}"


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
    recipe = read_recipe(header, config.vocab_size)
    tokens, model = recipe.tokens, recipe.model
    vocab = {token: index for index, token in enumerate(tokens)}
    if isinstance(model, ByteLevel):
        splitting = _splitting(header, model.splitting)
        backend, adds_bos = _byte_level(vocab, model.merges, splitting), splitting.adds_bos
    else:
        backend, adds_bos = _sentencepiece(model, tokens, vocab, recipe.special["unk_token"]), True
    backend.add_tokens(
        [
            AddedToken(token, normalized=False, special=type_ != TokenType.USER_DEFINED)
            for token, type_ in zip(tokens, recipe.types, strict=True)
            if type_ in (TokenType.UNKNOWN, TokenType.CONTROL, TokenType.USER_DEFINED)
        ]
    )
    # transformers copies the backend through JSON, and Llama 3's merges would take it a second.
    complete, backend.model = backend.model, models.BPE(vocab, [])
    tokenizer = PreTrainedTokenizerFast(  # type: ignore[no-untyped-call]
        tokenizer_object=backend,
        add_bos_token=adds_bos if recipe.adds_bos is None else recipe.adds_bos,
        add_eos_token=recipe.adds_eos,
        chat_template=recipe.chat_template,
        model_max_length=config.max_position_embeddings,
        model_input_names=["input_ids", "attention_mask"],
        clean_up_tokenization_spaces=False,
        padding_side="left",
        **recipe.special,
    )
    tokenizer.backend_tokenizer.model = complete
    return tokenizer


def _splitting(header: Header, name: str) -> Splitting:
    if name == UNSTATED:
        warn(f"{header.path} does not say how to cut text into words, so GPT-2's way is used")
        return SPLITTINGS["gpt-2"]
    return SPLITTINGS[name]


def _byte_level(vocab: dict[str, int], merges: list[tuple[str, str]], splitting: Splitting) -> Any:
    backend = Tokenizer(models.BPE(vocab, merges, ignore_merges=splitting.prefers_whole_words))
    words = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in splitting.patterns]
    spelling = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    backend.pre_tokenizer = pre_tokenizers.Sequence([*words, spelling])
    backend.decoder = decoders.ByteLevel()
    return backend


def _sentencepiece(
    model: SentencePiece, tokens: list[str], vocab: dict[str, int], unknown: str | None
) -> Any:
    merges = _implied_merges(tokens, model.scores)
    backend = Tokenizer(models.BPE(vocab, merges, unk_token=unknown, byte_fallback=True))
    encoding: list[Any] = [normalizers.Replace(" ", _SPACE)]
    decoding: list[Any] = [decoders.Replace(_SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
    if model.adds_space:
        encoding.append(normalizers.Prepend(_SPACE))
        decoding.append(decoders.Strip(" ", left=1))
    backend.normalizer = normalizers.Sequence(encoding)
    backend.decoder = decoders.Sequence(decoding)
    return backend


def _implied_merges(tokens: list[str], scores: list[float]) -> list[tuple[str, str]]:
    """SentencePiece joins the two neighbours that make the token with the best score."""
    known, lengths = set(tokens), sorted({len(token) for token in tokens})
    # Of equal scores the leftmost wins. In a run of spaces, that is the longest piece so far.
    ranked = sorted(
        (-score, -cut, token[:cut], token[cut:])
        for token, score in zip(tokens, scores, strict=True)
        for cut in lengths
        if 0 < cut < len(token) and token[:cut] in known and token[cut:] in known
    )
    return [(left, right) for *_, left, right in ranked]
