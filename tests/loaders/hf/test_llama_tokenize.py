"""Cut text as llama-tokenize does, with vocabularies whose merges cross every seam of words."""

import json
import random
import shutil
import subprocess
from functools import cache

import gguf
import pytest
from tokenizers import Tokenizer, models, pre_tokenizers, trainers

from qpack.loaders.models.tokenizer.splitting import SPLITTINGS
from tests.support.inputs import missing
from tests.support.vocabularies import (
    CONTROL,
    NORMAL,
    USER_DEFINED,
    byte_level,
    metadata_of,
    own_tokenizer_of,
    sentencepiece,
    tokenizer_of,
)

pytestmark = pytest.mark.skipif(
    not shutil.which("llama-tokenize"), reason=missing("llama-tokenize")
)

ADDED = {"<|endoftext|>": CONTROL, "<|im_end|>": NORMAL, "<think>": USER_DEFINED}
CASELESS = [
    *"abZ '.,!?-_/\\()[]<>|`$+=\"\n\n\r\t   019",
    *(
        "'s",
        "'LL",
        "'Re",
        " the",
        "Hello",
        "HTTPServer",
        "12345",
        "\n\n\n",
        "     ",
        "\x0b",
        "\x01",
    ),
    *(
        "漢字",
        "かな",
        "カナ",
        "한글",
        "عربي",
        "🙂",
        "€",
        "½",
        "\uff11\uff12",
        "\uff0c。",
        "“”",
        "\u200b",
    ),
    *ADDED,
]
BLANKS = ["\xa0", "\u3000", "\u2003", "\u2028", "\x85"]
# llama.cpp knows the case of A to Z alone, and parts a mark from its letter, where the case counts.
CASED = ["é", "É", "ß", "жЖ", "Привет", "ǅ", "ª", "ა", "हिन्दी", "ไม้", "e\u0301", "'\u017f"]


def text_of(bits):
    return "".join(random.Random(0).choices(bits, k=4000))


@cache
def merges_for(text):
    tokenizer = Tokenizer(models.BPE())
    trainer = trainers.BpeTrainer(vocab_size=2500, max_token_length=8, show_progress=False)
    tokenizer.train_from_iterator([text], trainer)
    return [" ".join(pair) for pair in json.loads(tokenizer.to_str())["model"]["merges"]]


def llama_cpp_ids(folder, keys, text):
    writer = gguf.GGUFWriter(path := folder / "vocabulary.gguf", "llama")
    for key, value in metadata_of(keys).items():
        kind = gguf.GGUFValueType.UINT32 if key.endswith("_id") else None
        writer.add_key_value(key, value, kind or gguf.GGUFValueType.get_type(value))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.close()
    command = ["llama-tokenize", "-m", path, "--ids", "--stdin", "--no-escape", "--log-disable"]
    printed = subprocess.run(command, input=text.encode(), capture_output=True, check=True).stdout
    return json.loads(printed)


def assert_same_ids(folder, keys, text):
    expected = llama_cpp_ids(folder, keys, text)
    assert tokenizer_of(keys).encode(text) == expected
    assert own_tokenizer_of(keys).encode(text) == expected


# Build 9222 lacks these, so test_tokenizer.py spells out what they do.
NEWER = (
    "glm5", "minicpm5", "ufakzeka", "tekken-num3", "mellum2", "domyn-edge", "talkie", "inkling2",
)  # fmt: skip


@pytest.mark.parametrize(
    "pre",
    [None, *(name for name in SPLITTINGS if SPLITTINGS[name].is_byte_level and name not in NEWER)],
)
def test_byte_level_bpe(tmp_path, pre):
    goes_by_case = r"\p{Lu}" in SPLITTINGS[pre or "default"].patterns[-1]
    text = text_of(CASELESS + BLANKS + CASED * (not goes_by_case))
    # For these two, llama.cpp does not even know the case of A to Z.
    text = text.lower() if pre in ("kimi-k2", "youtu") else text
    spelling = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    merges = merges_for(spelling.pre_tokenize_str(text)[0][0])
    beyond_merges = {"Ġunmergeable": NORMAL}
    keys = byte_level(merges, ADDED | beyond_merges, pre=pre)
    assert_same_ids(tmp_path, keys, f"{text}. unmergeable")


def spaced_vocabulary(text):
    """Pieces in the order of their merges. The emoji is left to be spelled in bytes."""
    spelled = text.replace(" ", "▁").replace("🙂", "")
    merges = merges_for(spelled)
    pieces = dict.fromkeys([*sorted(set(spelled)), *(merge.replace(" ", "") for merge in merges)])
    return {piece: -float(rank) for rank, piece in enumerate(pieces)}, merges


@pytest.mark.parametrize(
    "keys",
    [{}, {"ggml.add_space_prefix": False}, {"general.name": "Phi-3-mini"}],
    ids=["llama", "gemma", "phi3"],
)
def test_sentencepiece(tmp_path, keys):
    text = text_of(CASELESS + CASED)
    assert_same_ids(tmp_path, sentencepiece(spaced_vocabulary(text)[0], ADDED) | keys, text)


@pytest.mark.parametrize("distinct_scores", [2, 30])
def test_of_equal_scores_the_leftmost_pair_merges(tmp_path, distinct_scores):
    text = text_of(CASELESS + CASED)
    choose = random.Random(0).randrange
    pieces = {piece: -float(choose(distinct_scores)) for piece in spaced_vocabulary(text)[0]}
    keys = sentencepiece(pieces, ADDED)
    assert own_tokenizer_of(keys).encode(text) == llama_cpp_ids(tmp_path, keys, text)


@pytest.mark.parametrize(
    "named", [{"model": "gemma4"}, {"model": "gpt2", "pre": "sarvam-moe"}], ids=["gemma4", "sarvam"]
)
def test_bpe_that_is_spelled_as_sentencepiece(tmp_path, named):
    text = text_of(CASELESS + BLANKS + CASED)
    pieces, merges = spaced_vocabulary(text)
    keys = named | {"merges": merges, "bos_token_id": 1, "add_bos_token": False}
    assert_same_ids(tmp_path, sentencepiece(pieces, ADDED, **keys), text)
