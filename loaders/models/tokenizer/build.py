"""Builds a `tokenizers` backend from GGUF metadata, to tokenize as llama.cpp does."""

from typing import Any

from tokenizers import AddedToken, Regex, Tokenizer, models, normalizers, pre_tokenizers

from .decoding import byte_level_decoder, sentencepiece_decoder
from .merges import Merge
from .recipe import Bpe, Recipe, SentencePiece
from .vocabulary import MATCHED_WHOLE, SPACE, SPECIAL

_NEVER_STRIPPING = ("<unk>", "<s>", "<|endoftext|>")


def build_model(
    recipe: Recipe, ids: dict[str, int], merges: list[Merge], **options: Any
) -> models.BPE:
    """A BPE model of these tokens and merges. The `options` are those of `models.BPE`."""
    if isinstance(recipe.model, Bpe):
        falls_back = not recipe.model.splitting.is_byte_level
        return models.BPE(ids, merges, byte_fallback=falls_back, **options)
    unknown = recipe.roles.get("unk_token")
    unk_token = None if unknown is None else recipe.vocabulary.tokens[unknown]
    return models.BPE(ids, merges, unk_token=unk_token, byte_fallback=True, **options)


def build_backend(recipe: Recipe, model: models.BPE) -> Tokenizer:
    """All that surrounds a `model`, which must have the added tokens. It adds no BOS or EOS."""
    backend = Tokenizer(model)
    steps = _normalizers(recipe)
    if isinstance(recipe.model, SentencePiece):
        steps.append(normalizers.Replace(" ", SPACE))
        if recipe.model.adds_space:
            steps.append(normalizers.Prepend(SPACE))
        backend.decoder = sentencepiece_decoder(recipe.model.adds_space)
    else:
        splitting = recipe.model.splitting
        splits: list[pre_tokenizers.PreTokenizer] = [
            pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in splitting.patterns
        ]
        if splitting.is_byte_level:
            splits.append(pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False))
            backend.decoder = byte_level_decoder(recipe.vocabulary)
        else:
            steps.append(normalizers.Replace(" ", SPACE))
            backend.decoder = sentencepiece_decoder(adds_space=False)
        backend.pre_tokenizer = pre_tokenizers.Sequence(splits)
    if steps:
        backend.normalizer = normalizers.Sequence(steps)
    backend.add_tokens(_added_tokens(recipe))
    return backend


def _normalizers(recipe: Recipe) -> list[normalizers.Normalizer]:
    steps: list[normalizers.Normalizer] = []
    if "strip_accents" in recipe.normalizers:
        steps += [normalizers.NFD(), normalizers.StripAccents()]
    if "nfc" in recipe.normalizers:
        steps.append(normalizers.NFC())
    if "lowercase" in recipe.normalizers:
        steps.append(normalizers.Lowercase())
    return steps


def _added_tokens(recipe: Recipe) -> list[AddedToken]:
    special = recipe.vocabulary.of_types(*SPECIAL)
    return [
        AddedToken(
            token,
            normalized=False,
            special=index in special,
            rstrip=recipe.strips_after_markers and token not in _NEVER_STRIPPING,
        )
        for index, token in recipe.vocabulary.of_types(*MATCHED_WHOLE).items()
    ]
