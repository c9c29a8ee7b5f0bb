"""Published models' vocabularies, with the texts and ids that llama.cpp tests them on."""

import random
from pathlib import Path
from types import SimpleNamespace

import pytest

import qpack
from qpack.loaders.hf.tokenizer import read_tokenizer
from qpack.loaders.models.header import Header
from qpack.loaders.models.tokenizer.opening import open_tokenizer
from qpack.loaders.models.tokenizer.wrapped import WrappedTokenizer
from tests.support.inputs import VOCABULARIES, missing

pytestmark = pytest.mark.skipif(
    not VOCABULARIES.is_dir(), reason=missing("llama.cpp's vocabularies")
)

SEPARATOR = "\n__ggml_vocab_test__\n"
NAMES = [
    "command-r", "deepseek-coder", "deepseek-llm", "falcon", "gemma-4", "gpt-2", "llama-bpe",
    "llama-spm", "mpt", "phi-3", "qwen2", "qwen35", "refact", "starcoder",
]  # fmt: skip


def cases_of(name):
    """The vocabulary's header, its texts, and their ids."""
    path = f"{VOCABULARIES}/ggml-vocab-{name}.gguf"
    texts = Path(f"{path}.inp").read_bytes().decode().removesuffix(SEPARATOR).split(SEPARATOR)
    lines = Path(f"{path}.out").read_text().splitlines()
    assert len(texts) > 40
    return Header.read(path, None), texts, [[int(word) for word in line.split()] for line in lines]


@pytest.mark.parametrize("name", NAMES)
def test_each_text_has_the_models_own_ids_and_comes_back(name):
    header, texts, expected = cases_of(name)
    size = len(header.strings("tokenizer.ggml.tokens"))
    whole = read_tokenizer(header, SimpleNamespace(vocab_size=size, max_position_embeddings=10**6))
    assert whole(texts, add_special_tokens=False).input_ids == expected
    assert [whole.decode(ids) for ids in expected] == texts

    own = open_tokenizer(header, size)
    assert [own.encode(text, add_special_tokens=False) for text in texts] == expected
    assert [own.decode(ids) for ids in expected] == texts
    # Random tokens make texts of every script, with rare and unfinished characters.
    choices = random.Random(0).choices
    for count in [3] * 20 + [50] * 10 + [3000]:
        ids = choices(range(size), k=count) + choices(list(own.control_tokens()), k=2)
        ids = choices(ids, k=count)
        text = whole.decode(ids)
        assert own.decode(ids, skip_special_tokens=False) == text
        assert own.encode(text) == whole.encode(text)
        assert own.encode_as_text(text) == WrappedTokenizer(whole).encode_as_text(text)


def test_a_vocabulary_that_has_lost_its_scores_still_has_the_models_own_ids():
    header, texts, expected = cases_of("llama-spm")
    metadata = dict(header.metadata) | {"tokenizer.ggml.scores": [-1000.0] * 32000}
    with pytest.warns(qpack.QpackWarning, match="all tokens equal scores"):
        tokenizer = open_tokenizer(Header(header.path, metadata, {}), 32000)
    assert [tokenizer.encode(text, add_special_tokens=False) for text in texts] == expected
