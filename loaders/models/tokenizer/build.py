"""Builds a `tokenizers` backend from GGUF metadata, to tokenize as llama.cpp does."""

from typing import Any

from gguf import TokenType
from tokenizers import AddedToken, Regex, Tokenizer, models, normalizers, pre_tokenizers, processors

from qpack.format_spec.base.errors import warn
from qpack.loaders.models.header import Header
from .decoding import SPACE, byte_level_decoder, sentencepiece_decoder
from .merges import has_contested_ties, implied_merges
from .recipe import Bpe, Recipe, SentencePiece
from .vocabulary import MATCHED_WHOLE, SPECIAL

_NEVER_STRIPPING = ("<unk>", "<s>", "<|endoftext|>")


def build_backend(header: Header, recipe: Recipe) -> Any:
    for doubt in recipe.warnings:
        warn(f"{header.path} {doubt}")
    model = recipe.model
    backend = _bpe(recipe, model) if isinstance(model, Bpe) else _scored(header, recipe, model)
    backend.add_tokens(_added_tokens(recipe))
    return backend


def _bpe(recipe: Recipe, model: Bpe) -> Any:
    splitting, vocabulary = model.splitting, recipe.vocabulary
    backend = Tokenizer(
        models.BPE(
            vocabulary.ids,
            model.merges,
            ignore_merges=splitting.prefers_whole_words,
            byte_fallback=not splitting.is_byte_level,
        )
    )
    steps: list[Any] = [pre_tokenizers.Split(Regex(p), "isolated") for p in splitting.patterns]
    if splitting.is_byte_level:
        steps.append(pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False))
        backend.normalizer = _normalizer(recipe)
        backend.decoder = byte_level_decoder(vocabulary)
    else:
        backend.normalizer = _normalizer(recipe, normalizers.Replace(" ", SPACE))
        backend.decoder = sentencepiece_decoder(vocabulary, adds_space=False)
    backend.pre_tokenizer = pre_tokenizers.Sequence(steps)
    return backend


def _scored(header: Header, recipe: Recipe, model: SentencePiece) -> Any:
    vocabulary, unknown = recipe.vocabulary, recipe.roles.get("unk_token")
    scores = dict(zip(vocabulary.tokens, model.scores, strict=True))
    merges = implied_merges(scores)
    pieces = {token: scores[token] for token in vocabulary.of_types(TokenType.NORMAL)}
    if has_contested_ties(merges, pieces):
        warn(
            f"{header.path} gives tokens equal scores, so their order decides how text is tokenized"
        )
    unk_token = None if unknown is None else vocabulary.tokens[unknown]
    backend = Tokenizer(models.BPE(vocabulary.ids, merges, unk_token=unk_token, byte_fallback=True))
    prefix = [normalizers.Prepend(SPACE)] * model.adds_space
    backend.normalizer = _normalizer(recipe, normalizers.Replace(" ", SPACE), *prefix)
    backend.decoder = sentencepiece_decoder(vocabulary, model.adds_space)
    return backend


def _normalizer(recipe: Recipe, *steps: Any) -> Any:
    all_steps = [normalizers.NFC()] * recipe.normalizes_nfc + list(steps)
    return normalizers.Sequence(all_steps) if all_steps else None


def _added_tokens(recipe: Recipe) -> list[AddedToken]:
    return [
        AddedToken(
            token,
            normalized=False,
            special=kind in SPECIAL,
            rstrip=recipe.strips_after_markers and token not in _NEVER_STRIPPING,
        )
        for token, kind in zip(recipe.vocabulary.tokens, recipe.vocabulary.types, strict=True)
        if kind in MATCHED_WHOLE
    ]


def framing(recipe: Recipe) -> Any:
    """A post-processor that adds BOS and EOS by id, as the tokenizer may not know their roles."""

    def framed(text: str, part: int) -> list[str]:
        names = [*["bos_token"] * recipe.adds_bos, text, *["eos_token"] * recipe.adds_eos]
        return [f"{name}:{part}" for name in names]

    known = [
        {"id": name, "ids": [index], "tokens": [recipe.vocabulary.tokens[index]]}
        for name, index in recipe.roles.items()
    ]
    return processors.TemplateProcessing(framed("$A", 0), framed("$A", 0) + framed("$B", 1), known)
