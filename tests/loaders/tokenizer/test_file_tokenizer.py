"""A model of only the tokens that a text can have gives the ids of the whole vocabulary's."""

import random
from concurrent.futures import ThreadPoolExecutor

import pytest

from qpack.format_spec.gguf.strings import Strings
from qpack.loaders.models.header import Header
from qpack.loaders.models.tokenizer.opening import open_tokenizer
from qpack.loaders.models.tokenizer.vocabulary import stop_ids
from qpack.loaders.models.tokenizer.wrapped import WrappedTokenizer
from tests.support.inputs import VOCABULARIES, missing
from tests.support.vocabularies import (
    CONTROL,
    NORMAL,
    UNUSED,
    USER_DEFINED,
    byte_level,
    own_tokenizer_of,
    sentencepiece,
    tokenizer_of,
)

MERGES = ["a b", "Ġ Ċ", "ab ab", "abab abab", "Ã ©", "Ġ a", "b c"]
ADDED = {"<|end|>": CONTROL, "<é>": USER_DEFINED, "[PAD]1": UNUSED, "aċb": NORMAL}
BITS = [*"abcAÉ \v\n東é", "ab", "abababab", "e\u0301", "\u0338", "<|end|>", "<é>", "</s>"]


def renamed(keys, old, new):
    return keys | {"ggml.tokens": [new if token == old else token for token in keys["ggml.tokens"]]}


CASES = {
    "plain": byte_level(MERGES, ADDED, add_bos_token=True, add_eos_token=True),
    "repeated and broken merges": byte_level(MERGES) | {"ggml.merges": ["b c", "c a", *MERGES]},
    "composed": byte_level(MERGES, ADDED, **{"normalizer.nfc": True, "normalizer.lowercase": True}),
    "a byte has no token": renamed(byte_level(MERGES, ADDED), "ċ", "other"),
    "and is in a whole word": renamed(
        byte_level(MERGES, {"ċĊ": NORMAL}, pre="llama-bpe"), "ċ", "other"
    ),
    "an added token is listed again": renamed(byte_level(MERGES, ADDED), "aċb", "<é>"),
    "sentencepiece": sentencepiece(added=ADDED),
    "unknown characters": renamed(sentencepiece(added=ADDED), "<0xE6>", "other"),
    "blanks are stripped": sentencepiece(added=ADDED) | {"general.name": "Phi-3"},
}


@pytest.mark.parametrize("case", CASES)
def test_random_texts_get_the_ids_of_the_whole_vocabulary(case):
    own = own_tokenizer_of(CASES[case])
    whole = WrappedTokenizer(tokenizer_of(CASES[case]))
    choices = random.Random(0).choices
    for length in [0, *range(1, 9)] * 30:
        text = "".join(choices(BITS, k=length))
        ids = whole.encode(text)
        assert own.encode(text) == ids, text
        assert own.encode_as_text(text) == whole.encode_as_text(text), text
        assert own.decode(ids) == whole.decode(ids), text


def test_an_unused_token_decodes_to_nothing():
    keys = byte_level(added=ADDED)
    ids = [keys["ggml.tokens"].index(token) for token in ("a", "[PAD]1", "<é>")]
    assert own_tokenizer_of(keys).decode(ids, skip_special_tokens=False) == "a<é>"


def test_threads_can_share_a_tokenizer():
    tokenizer = own_tokenizer_of(CASES["plain"])
    texts = [bit * 50 for bit in BITS] * 10
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(tokenizer.encode, texts)) == list(map(tokenizer.encode, texts))


@pytest.mark.skipif(not VOCABULARIES.is_dir(), reason=missing("llama.cpp's vocabularies"))
@pytest.mark.parametrize("name", ["gemma-4", "qwen35", "llama-bpe"])
def test_a_short_prompt_decodes_little_of_a_large_vocabulary(monkeypatch, name):
    take = Strings.take
    counts = []

    def counting(strings, indices):
        counts.append(len(indices))
        return take(strings, indices)

    monkeypatch.setattr(Strings, "take", counting)
    header = Header.read(VOCABULARIES / f"ggml-vocab-{name}.gguf", None)
    size = len(header.strings("tokenizer.ggml.tokens"))
    assert stop_ids(header, size)
    tokenizer = open_tokenizer(header, size)
    assert tokenizer.decode(tokenizer.encode("Why is the sky blue?")) == "Why is the sky blue?"
    assert 0 < sum(counts) < size / 10
