"""Published models' vocabularies, with the texts and ids that llama.cpp tests them on."""

from pathlib import Path
from types import SimpleNamespace

import pytest

from qpack.loaders.hf.tokenizer import read_tokenizer
from qpack.loaders.models.header import Header
from tests.support.inputs import VOCABULARIES, missing

SEPARATOR = "\n__ggml_vocab_test__\n"
NAMES = [
    "command-r", "deepseek-coder", "deepseek-llm", "falcon", "gemma-4", "gpt-2", "llama-bpe",
    "llama-spm", "mpt", "phi-3", "qwen2", "qwen35", "refact", "starcoder",
]  # fmt: skip


@pytest.mark.skipif(not VOCABULARIES.is_dir(), reason=missing("llama.cpp's vocabularies"))
@pytest.mark.parametrize("name", NAMES)
def test_each_text_has_the_models_own_ids_and_comes_back(name):
    path = f"{VOCABULARIES}/ggml-vocab-{name}.gguf"
    header = Header.read(path, None)
    size = len(header.metadata["tokenizer.ggml.tokens"])
    tokenizer = read_tokenizer(
        header, SimpleNamespace(vocab_size=size, max_position_embeddings=999)
    )
    texts = Path(f"{path}.inp").read_bytes().decode().removesuffix(SEPARATOR).split(SEPARATOR)
    lines = Path(f"{path}.out").read_text().splitlines()
    expected = [[int(word) for word in line.split()] for line in lines]
    assert len(texts) > 40
    assert tokenizer(texts, add_special_tokens=False).input_ids == expected
    assert [tokenizer.decode(ids) for ids in expected] == texts
