"""The transformers tokenizer that `from_pretrained` returns."""

from typing import Any

from tokenizers import models
from transformers import PreTrainedTokenizerBase, PreTrainedTokenizerFast

from qpack.loaders.models.header import Header
from qpack.loaders.models.tokenizer.build import build_backend, framing
from qpack.loaders.models.tokenizer.opening import tokenizer_name
from qpack.loaders.models.tokenizer.recipe import read_recipe
from qpack.loaders.models.tokenizer.wrapped import load_with_transformers


def read_tokenizer(header: Header, config: Any) -> Any:
    recipe = read_recipe(header, config.vocab_size)
    vocabulary = recipe.vocabulary
    backend = build_backend(header, recipe)
    # transformers treats a token with a role (BOS, EOS, ...) as special: it splits text there and
    # can skip it in decoding. So ordinary text gets no role.
    roles = {
        name: vocabulary.tokens[index]
        for name, index in recipe.roles.items()
        if not vocabulary.is_text(index)
    }
    # transformers copies the backend through JSON, which takes a second with Llama 3's merges. So
    # they are attached afterwards.
    complete = backend.model
    backend.model = models.BPE(vocabulary.ids, [])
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
    tokenizer.backend_tokenizer.model = complete
    tokenizer.backend_tokenizer.post_processor = framing(recipe)
    return tokenizer


def given_tokenizer(given: object) -> Any:
    if isinstance(given, PreTrainedTokenizerBase):
        return given
    return load_with_transformers(tokenizer_name(given))
