import re

import pytest

import qpack
from qpack.hf import from_pretrained
from qpack.loaders.models.tokenizer.splitting import SPLITTINGS
from qpack.loaders.models.tokenizer.wrapped import WrappedTokenizer
from tests.support.commands import ROOT
from tests.support.language_models import TOKENS, paths_of, write_model
from tests.support.vocabularies import (
    CONTROL,
    NORMAL,
    USER_DEFINED,
    byte_level,
    pieces_of,
    sentencepiece,
    streamed,
    tokenizer_of,
)

AWKWARD = "  naïve 東京 🙂 , 12345\r\n\tI'M here  "


def load(folder, keys):
    metadata = {f"tokenizer.{key}": value for key, value in keys.items()}
    model, tokenizer = from_pretrained(
        write_model(folder, vocab_size=320, metadata=metadata).path, "cpu"
    )
    assert paths_of(model) == {"replayed"}
    return model, tokenizer


@pytest.mark.parametrize(
    ("pre", "expected"),
    [
        ("gpt-2", "1234 Ġ5 aB ' S"),
        ("smollm", "1 2 3 4 Ġ 5 aB ' S"),
        ("qwen2", "1 2 3 4 Ġ 5 aB 'S"),
        ("llama-bpe", "<s> 12 3 4 Ġ 5 aB 'S"),
        ("tekken", "<s> 1 2 3 4 Ġ 5 a B 'S"),
        ("gpt-4o", "12 3 4 Ġ 5 a B 'S"),
        ("deepseek-llm", "1234 Ġ 5 aB ' S"),
        ("deepseek-v3", "12 3 4 Ġ 5 aB 'S"),
    ],
)
def test_each_pre_tokenizer_cuts_words_its_own_way(tmp_path, pre, expected):
    merges = ["1 2", "3 4", "12 34", "Ġ 5", "' S", "a B"]
    _, tokenizer = load(tmp_path, byte_level(merges, pre=pre))
    assert pieces_of(tokenizer, "1234 5aB'S") == expected


@pytest.mark.parametrize(
    ("pre", "expected"),
    [
        ("minicpm5", "123 4 ĠĠ 5 Ġ aB 's"),
        ("glm5", "123 4 Ġ Ġ 5 Ġ aB 's"),
        ("ufakzeka", "1 2 3 4 Ġ Ġ 5 Ġ aB 'sx"),
        ("tekken-num3", "<s> 1 234 Ġ Ġ 5 Ġ a B 'sx"),
        ("mellum2", "1 2 3 4 ĠĠ 5 Ġ aB 's"),
        ("domyn-edge", "1 2 3 4 Ġ Ġ 5 Ġ aB 's"),
        ("talkie", "123 4 Ġ Ġ 5 Ġ a B's"),
        ("inkling2", "123 4 Ġ Ġ 5 Ġ a B's"),
        ("kimi-k2", "123 4 Ġ Ġ 5 Ġ a B's"),
    ],
)
def test_the_pre_tokenizers_that_llama_tokenize_cannot_check(pre, expected):
    merges = ["2 3", "1 23", "23 4", "Ġ Ġ", "a B", "' s", "'s x", "B 's"]
    found = pieces_of(tokenizer_of(byte_level(merges, pre=pre)), "1234  5 aB'sx")
    assert found.removesuffix(" x") == expected


@pytest.mark.parametrize("pre, expected", [("inkling2", "ferry"), ("gpt-4o", "f e r r y")])
def test_only_some_take_a_whole_word_that_no_merge_makes(pre, expected):
    keys = byte_level(added={"ferry": NORMAL}, pre=pre)
    assert pieces_of(tokenizer_of(keys), "ferry") == expected


@pytest.mark.parametrize(("pre", "expected"), [("llama-bpe", "<s> hex"), ("qwen2", "he x")])
def test_llama_3_takes_a_whole_word_that_no_merge_makes(tmp_path, pre, expected):
    _, tokenizer = load(tmp_path, byte_level(added={"hex": NORMAL}, pre=pre))
    assert pieces_of(tokenizer, "hex") == expected


@pytest.mark.parametrize(
    ("keys", "text", "expected"),
    [
        ({}, "abc", "<s> ▁a bc"),
        ({}, "ab", "<s> ▁ ab"),
        ({}, "é", "<s> ▁ <0xC3> <0xA9>"),
        ({}, "    c", "<s> ▁▁▁ ▁▁ c"),
        ({}, "c</s>c", "<s> ▁ c </s> ▁ c"),
        ({"add_space_prefix": False, "add_bos_token": False}, "abc a", "a bc ▁a"),
        ({"add_eos_token": True}, "a", "<s> ▁a </s>"),
    ],
)
def test_sentencepiece_joins_by_score(tmp_path, keys, text, expected):
    _, tokenizer = load(tmp_path, sentencepiece(**keys))
    assert pieces_of(tokenizer, text) == expected


@pytest.mark.parametrize("keys", [byte_level(), sentencepiece()], ids=["bpe", "sentencepiece"])
def test_text_comes_back_whole_or_streamed(tmp_path, keys):
    _, tokenizer = load(tmp_path, keys)
    ids = tokenizer.encode(AWKWARD)
    assert tokenizer.decode(ids, skip_special_tokens=True) == AWKWARD
    for rest in (" 東京", "京", " ,", "\n", "I'M"):
        cut = AWKWARD.index(rest)
        prompt = tokenizer.encode(AWKWARD[:cut])
        assert (
            "".join(streamed(WrappedTokenizer(tokenizer), prompt, ids[len(prompt) :]))
            == AWKWARD[cut:]
        )


def test_a_stream_waits_for_a_whole_character_and_shows_an_unfinished_one(tmp_path):
    _, tokenizer = load(tmp_path, byte_level())
    ids = tokenizer.encode("a東b京")
    assert list(streamed(WrappedTokenizer(tokenizer), [0], ids[:-1])) == [
        "a",
        "東",
        "b",
        "\ufffd",
    ]


def test_added_tokens_stay_whole_and_only_control_ones_are_special(tmp_path):
    added = {"<|im_start|>": CONTROL, "<think>": USER_DEFINED}
    _, tokenizer = load(tmp_path, byte_level(added=added))
    ids = tokenizer.encode("<|im_start|>a<think>")
    assert ids == [259, tokenizer.convert_tokens_to_ids("a"), 260] and len(tokenizer) == 261
    assert tokenizer.decode(ids, skip_special_tokens=True) == "a<think>"


def test_generation_stops_at_every_token_that_ends_a_turn(tmp_path):
    added = {"<|im_end|>": CONTROL, "<turn>": CONTROL, "<|end|>": NORMAL}
    model, tokenizer = load(tmp_path, byte_level(added=added, eot_token_id=260))
    assert model.generation_config.eos_token_id == [1, 260, 259, 261]
    assert (tokenizer.bos_token_id, tokenizer.eos_token_id) == (0, 1)


def test_absent_special_tokens_add_nothing_to_the_vocabulary(tmp_path):
    keys = byte_level(bos_token_id=None, eos_token_id=None, padding_token_id=2**32 - 1)
    keys["ggml.tokens"][1] = "<other>"
    model, tokenizer = load(tmp_path, keys)
    assert (tokenizer.bos_token, tokenizer.eos_token, tokenizer.pad_token) == (None, None, None)
    assert len(tokenizer) == 259 and model.generation_config.eos_token_id is None


def test_chat_templates_come_from_the_file(tmp_path):
    templates = {
        "chat_template": "{{ bos_token }}[{{ messages[0]['content'] }}]",
        "chat_templates": ["rag"],
        "chat_template.rag": "{{ messages[0]['role'] }}",
    }
    _, tokenizer = load(tmp_path, templates)
    messages = [{"role": "user", "content": "hi"}]
    assert tokenizer.apply_chat_template(messages, tokenize=False) == "<s>[hi]"
    assert tokenizer.apply_chat_template(messages, chat_template="rag", tokenize=False) == "user"


def test_a_file_that_names_no_pre_tokenizer_has_the_default_one(tmp_path):
    _, tokenizer = load(tmp_path, byte_level(["Ġ (", "3 4", "1 2"], pre=None))
    assert pieces_of(tokenizer, " (1234") == "Ġ ( 12 3 4"


@pytest.mark.parametrize("pre", ["tekken", "gpt-4o"])
def test_a_capital_starts_a_word_in_any_script(pre):
    tokenizer = tokenizer_of(byte_level(["Ð ¶", "Ð ĸ", "Ð¶ Ðĸ"], pre=pre, add_bos_token=False))
    assert pieces_of(tokenizer, "жЖ") == "Ð¶ Ðĸ"


def test_a_merge_without_a_token_is_skipped_and_a_repeated_one_keeps_its_rank():
    keys = byte_level(["a b", "b c"]) | {"ggml.merges": ["a b", "q z", "b c", "a b", ""]}
    assert pieces_of(tokenizer_of(keys), "abcqz") == "ab c q z"


def test_equal_scores_warn_only_where_they_compete():
    letters = dict.fromkeys("▁abcd", 0.0)
    apart = sentencepiece(letters | {"ab": -1.0, "cd": -1.0, "da": -2.0})
    assert pieces_of(tokenizer_of(apart), "abcd") == "<s> ▁ ab cd"
    with pytest.warns(qpack.QpackWarning, match="equal scores"):
        tokenizer = tokenizer_of(sentencepiece(letters | {"bc": -1.0, "ab": -1.0, "da": -2.0}))
    assert pieces_of(tokenizer, "abc") == "<s> ▁ a bc"


def test_text_is_normalized_as_the_file_says():
    composed = tokenizer_of(byte_level(**{"normalizer.nfc": True}))
    assert pieces_of(composed, "e\u0301") == "Ã ©"
    assert pieces_of(tokenizer_of(byte_level()), "e\u0301") == "e Ì ģ"
    assert pieces_of(tokenizer_of(byte_level(**{"normalizer.lowercase": True})), "HE") == "he"
    assert pieces_of(tokenizer_of(byte_level(**{"normalizer.strip_accents": True})), "hé") == "he"


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"ggml.model": None}, "its tokenizer is 'none'.*tokenizer="),
        ({"ggml.model": "bert"}, "its tokenizer is 'bert'"),
        ({"ggml.pre": "newer"}, "pre-tokenizer 'newer' is unknown.*tokenizer="),
        ({"ggml.merges": None}, "has no 'tokenizer.ggml.merges'"),
        ({"ggml.merges": ["x y"]}, "merge 'x y'"),
        ({"ggml.normalizer.nfkc": True}, "normalizer.nfkc.*tokenizer="),
        ({"ggml.metaspace.prepend_scheme": "first"}, "prepend_scheme"),
        ({"ggml.tokens": TOKENS * 2}, "522 tokens for 320 rows"),
        ({"ggml.tokens": [b"\xff", *map(str.encode, TOKENS[1:])]}, "UTF-8"),
        ({"ggml.token_type": [NORMAL]}, "has 1 items, not 261"),
        (sentencepiece(scores=[0.0]), "scores' has 1 items"),
        ({"chat_template": 3}, "'tokenizer.chat_template' is wrong"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_tokenizer_is_refused(tmp_path, keys, message):
    with pytest.raises(qpack.QpackError, match=message):
        load(tmp_path, keys)


def test_the_page_lists_each_pre_tokenizer():
    page = (ROOT / "docs" / "models.md").read_text()
    names = page.split("or none for `default`:")[1].split("\n\n")[1]
    assert re.findall("`(.*?)`", names) == sorted(SPLITTINGS)


def test_a_byte_without_a_token_is_dropped_before_its_neighbours_merge():
    keys = byte_level(["Ġ Ċ"])
    assert pieces_of(tokenizer_of(keys), " \v\n") == "Ġ ċ Ċ"
    keys["ggml.tokens"][keys["ggml.tokens"].index("ċ")] = "other"
    assert pieces_of(tokenizer_of(keys), " \v\n") == "ĠĊ"
