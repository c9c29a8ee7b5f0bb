"""The transformers tokenizer that `from_pretrained` returns."""

from typing import Any

import numpy as np
from gguf import TokenType
from tokenizers import AddedToken, models, processors
from transformers import PreTrainedTokenizerBase, PreTrainedTokenizerFast

from qpack.format_spec.base.errors import warn
from qpack.loaders.models.header import Header
from qpack.loaders.models.tokenizer.build import build_backend, build_model
from qpack.loaders.models.tokenizer.decoding import aliases_for, printing_as_stated
from qpack.loaders.models.tokenizer.merges import (
    Merge,
    fitting_merges,
    has_contested_ties,
    implied_merges,
)
from qpack.loaders.models.tokenizer.opening import tokenizer_name
from qpack.loaders.models.tokenizer.recipe import Bpe, Recipe, read_recipe, warn_of_lost_scores
from qpack.loaders.models.tokenizer.vocabulary import SPECIAL
from qpack.loaders.models.tokenizer.wrapped import load_with_transformers


def read_tokenizer(header: Header, config: Any) -> Any:
    recipe = read_recipe(header, config.vocab_size)
    warn_of_lost_scores(header, recipe)
    vocabulary = recipe.vocabulary
    ids = vocabulary.ids_of(np.arange(len(vocabulary.tokens)))
    ids.pop("", None)
    # No merge may make a control token out of text.
    controls = vocabulary.of_types(*SPECIAL)
    text_ids = {token: index for token, index in ids.items() if index not in controls}
    merges = _merges(header, recipe, text_ids)
    aliases = aliases_for(vocabulary, ids)
    ids |= {alias: index for index, alias in aliases.items()}
    model = build_model(recipe, ids, merges, ignore_merges=recipe.prefers_whole_words)
    # transformers treats a token with a role (BOS, EOS, ...) as special: it splits text there and
    # can skip it in decoding. So ordinary text gets no role.
    roles = {
        name: aliases.get(index, vocabulary.tokens[index])
        for name, index in recipe.roles.items()
        if not vocabulary.is_text(index)
    }
    # transformers copies the backend through JSON, which takes a second with Llama 3's merges. So
    # they are attached afterwards.
    backend = build_backend(recipe, models.BPE(ids, []))
    backend.decoder = printing_as_stated(backend.decoder, vocabulary, aliases)
    hidden = [alias for index, alias in aliases.items() if index in controls]
    backend.add_tokens([AddedToken(alias, normalized=False, special=True) for alias in hidden])
    tokenizer = PreTrainedTokenizerFast(  # type: ignore[no-untyped-call]
        tokenizer_object=backend,
        add_bos_token=recipe.adds_bos,
        add_eos_token=recipe.adds_eos,
        chat_template=recipe.chat_template,
        model_max_length=config.max_position_embeddings,
        model_input_names=["input_ids", "attention_mask"],
        clean_up_tokenization_spaces=False,
        padding_side="left",
        **roles,
    )
    tokenizer.backend_tokenizer.model = model
    tokenizer.backend_tokenizer.post_processor = _framing(recipe)
    return tokenizer


def _merges(header: Header, recipe: Recipe, ids: dict[str, int]) -> list[Merge]:
    model = recipe.model
    if isinstance(model, Bpe):
        return fitting_merges(model.merges.tolist(), ids)
    merges = implied_merges(model.scores_of(ids))
    normal = recipe.vocabulary.of_types(TokenType.NORMAL)
    normal_ids = {token: index for token, index in ids.items() if index in normal}
    if has_contested_ties(merges, model.scores_of(normal_ids)):
        warn(
            f"{header.path} gives tokens equal scores, so in transformers their order decides how "
            "text is tokenized"
        )
    return merges


def _framing(recipe: Recipe) -> Any:
    """A post-processor that adds BOS and EOS by id, as the tokenizer may not know their roles."""

    def framed(text: str, part: int) -> list[str]:
        before = ["bos_token"] if recipe.adds_bos else []
        after = ["eos_token"] if recipe.adds_eos else []
        return [f"{name}:{part}" for name in (*before, text, *after)]

    known = [
        {"id": name, "ids": [index], "tokens": [recipe.vocabulary.tokens[index]]}
        for name, index in recipe.roles.items()
    ]
    return processors.TemplateProcessing(framed("$A", 0), framed("$A", 0) + framed("$B", 1), known)


def given_tokenizer(given: object) -> Any:
    if isinstance(given, PreTrainedTokenizerBase):
        return given
    return load_with_transformers(tokenizer_name(given))
