"""Roles, endings and added words, as real files have them."""

import pickle

import pytest
from transformers import AutoTokenizer

from tests.support.vocabularies import (
    CONTROL,
    NORMAL,
    UNUSED,
    USER_DEFINED,
    byte_level,
    endings_of,
    pieces_of,
    sentencepiece,
    tokenizer_of,
)


@pytest.fixture(params=["built", "saved"])
def build(request, tmp_path):
    """vLLM gets the tokenizer as files, and hands it to other processes."""

    def saved(keys):
        tokenizer_of(keys).save_pretrained(tmp_path)
        return pickle.loads(pickle.dumps(AutoTokenizer.from_pretrained(tmp_path)))

    return tokenizer_of if request.param == "built" else saved


def shown(tokenizer, text):
    return tokenizer.decode(tokenizer.encode(text), skip_special_tokens=True)


@pytest.mark.parametrize("role", ["bos", "eos", "unknown", "padding"])
@pytest.mark.parametrize(
    ("vocabulary", "token", "text", "pieces"),
    [
        (byte_level, "h", "hehh", "he h h"),
        (byte_level, "he", "hehh", "he h h"),
        (sentencepiece, "b", "abcb", "▁a bc b"),
        (sentencepiece, "<0x0A>", "a\n", "▁a <0x0A>"),
    ],
)
def test_a_role_leaves_an_ordinary_token_as_it_is(build, role, vocabulary, token, text, pieces):
    tokenizer = build(vocabulary(add_bos_token=False, **{f"{role}_token_id": token}))
    assert (pieces_of(tokenizer, text), shown(tokenizer, text)) == (pieces, text)


def test_ordinary_tokens_still_do_their_roles(build):
    keys = byte_level(bos_token_id=":", eos_token_id="$", add_bos_token=True, add_eos_token=True)
    tokenizer = build(keys | {"chat_template": "{{ messages[0].content + eos_token }}"})
    assert pieces_of(tokenizer, "he") == ": he $" and endings_of(keys) == ["$", "</s>"]
    messages = [{"role": "user", "content": "he"}]
    assert tokenizer.apply_chat_template(messages, tokenize=False) == ":he$"


def test_padding_never_shows(build):
    for padding, expected in [("!", "</s>"), ("[PAD9]", "[PAD9]"), ("<pad>", "<pad>")]:
        added = {"[PAD9]": UNUSED, "<pad>": NORMAL}
        tokenizer = build(byte_level(added=added, padding_token_id=padding))
        batch = tokenizer(["a", "abc!"], padding=True)["input_ids"]
        assert tokenizer.batch_decode(batch, skip_special_tokens=True) == ["a", "abc!"]
        assert tokenizer.pad_token == expected


def test_a_role_leaves_an_added_word_visible(build):
    added = dict.fromkeys(["word", "<think>"], USER_DEFINED)
    tokenizer = build(byte_level(added=added, bos_token_id="word", padding_token_id="<think>"))
    assert shown(tokenizer, "<think>a word") == "<think>a word"


def test_an_added_marker_with_a_role_is_special(build):
    added = dict.fromkeys(["<go>", "#STOP#"], USER_DEFINED)
    keys = byte_level(added=added, bos_token_id="<go>", eos_token_id="#STOP#", add_bos_token=True)
    tokenizer = build(keys)
    assert (tokenizer.bos_token, tokenizer.eos_token) == ("<go>", "#STOP#")
    assert shown(tokenizer, "a#STOP#") == "a"


def test_markers_are_found_in_a_file_without_types(build):
    tokenizer = build(byte_level(token_type=None))
    assert (pieces_of(tokenizer, "<s>a</s>"), shown(tokenizer, "<s>a</s>")) == ("<s> a </s>", "a")


@pytest.mark.parametrize("vocabulary", [byte_level, sentencepiece])
def test_added_words_come_back_as_they_are(build, vocabulary):
    words = ["café", "Größe", "ü", "Ġx", "(é.*)", "crème brûlée", "東京", "\té", "£ #"]
    keys = vocabulary(added=dict.fromkeys(words, USER_DEFINED) | {"<é>": CONTROL})
    tokenizer = build(keys | {"ggml.add_space_prefix": False, "ggml.add_bos_token": False})
    text = "é東".join(words)
    assert set(words) <= set(tokenizer.tokenize(text))
    assert shown(tokenizer, f"{text}<é>") == text
    assert tokenizer.decode(tokenizer.encode("<é>")) == "<é>"


@pytest.mark.parametrize("vocabulary", [byte_level, sentencepiece])
def test_an_unused_token_is_neither_shown_nor_found(build, vocabulary):
    tokenizer = build(vocabulary(added={"[PAD7]": UNUSED}))
    assert tokenizer.decode(tokenizer.convert_tokens_to_ids(["a", "[PAD7]", "a"])) == "aa"
    assert shown(tokenizer, "[PAD7]") == "[PAD7]"


@pytest.mark.parametrize("vocabulary", [byte_level, sentencepiece])
@pytest.mark.parametrize("kind", [NORMAL, USER_DEFINED, UNUSED, CONTROL])
def test_an_ending_of_any_type_stops_and_stays_whole(vocabulary, kind):
    endings = ["<|im_end|>", "<|end|>", "<end_of_turn>", "<turn|>", "<|file_sep|>", "<fim_pad>"]
    keys = vocabulary(added=dict.fromkeys(endings, kind))
    assert set(endings_of(keys)) == {"</s>", *endings}
    tokenizer = tokenizer_of(keys)
    assert tokenizer.tokenize("".join(endings)) == endings
    assert shown(tokenizer, "".join(endings)) == ""


def test_inkling_stops_after_its_last_block_and_not_after_each():
    added = dict.fromkeys(["<|end_message|>", "<|content_model_end_sampling|>"], CONTROL)
    assert set(endings_of(byte_level(added=added))) == {"</s>", "<|content_model_end_sampling|>"}


def test_what_only_looks_like_an_ending_is_text():
    tag = byte_level(["< /", "</ s", "</s >", "P A", "PA D", "[ PAD", "[PAD ]"], {"<eos>": CONTROL})
    assert endings_of(tag | {"ggml.eos_token_id": None}) == ["<eos>"]
    added = {"</s>": USER_DEFINED, "</b>": USER_DEFINED, "<eos>": CONTROL}
    gemma = sentencepiece(added=added, eos_token_id="<eos>")
    assert endings_of(gemma) == ["<eos>"] and shown(tokenizer_of(gemma), "</s>") == "</s>"


def test_harmony_goes_on_after_its_reasoning_and_shows_its_channels():
    markers = ["<|channel|>", "<|message|>", "<|end|>", "<|return|>", "<|call|>"]
    keys = byte_level(added=dict.fromkeys(markers, CONTROL), eos_token_id="<|return|>")
    assert endings_of(keys) == ["<|return|>", "</s>", "<|call|>"]
    assert shown(tokenizer_of(keys), "".join(markers)) == "<|channel|><|message|><|end|>"


def test_a_named_role_replaces_the_usual_spelling():
    added = {"<|file_sep|>": CONTROL, "<next>": CONTROL}
    assert endings_of(byte_level(added=added, fim_sep_token_id="<next>")) == ["</s>", "<next>"]


@pytest.mark.parametrize("vocabulary", [byte_level, sentencepiece])
@pytest.mark.parametrize("index", [-1, 32000, 2**32 - 1])
def test_an_eos_out_of_range_gives_way_to_a_real_one(vocabulary, index):
    keys = vocabulary(eos_token_id=index)
    assert endings_of(keys) == ["</s>"] and tokenizer_of(keys).eos_token == "</s>"
