"""A tokenizer from the file, a folder, the Hub or transformers behaves alike."""

import json
import subprocess
import sys

import numpy as np
import pytest
from transformers.convert_slow_tokenizer import bytes_to_unicode

import qpack
from qpack.loaders.decoding.text.prompts import encode_prompt
from qpack.loaders.models.tokenizer import long_text
from qpack.loaders.models.tokenizer.opening import open_tokenizer
from tests.support.commands import ROOT
from tests.support.hub import local_hub
from tests.support.vocabularies import (
    CONTROL,
    USER_DEFINED,
    byte_level,
    own_tokenizer_of,
    sentencepiece,
    streamed,
    tokenizer_of,
)

TEXT = "abc <|im_start|>the 東京<think>\n</s> a"
ADDED = {"<|im_start|>": CONTROL, "<think>": USER_DEFINED}
TEMPLATE = {"chat_template": "{{ messages[0].content }}{{ eos_token }}"}
HELLO = [{"role": "user", "content": "Hello"}]
WITHOUT_TORCH = """
import sys
sys.modules.update(torch=None, transformers=None)
from qpack.loaders.decoding import conversation
from qpack.loaders.decoding.text import prompts, reasoning, text_stream
from qpack.loaders.models.header import Header
from qpack.loaders.models.tokenizer.opening import open_tokenizer

header = Header.read("fixtures/tiny-llama-Q4_K_M.gguf", None)
for given in (None, sys.argv[1]):
    tokenizer = open_tokenizer(header, header.tensors["token_embd.weight"].rows, given)
    tokenizer.chat_template = "{{ messages[0].content }} fell"
    prompt = prompts.encode_prompt(tokenizer, [{"role": "user", "content": "Rain"}], 99)
    print(tokenizer.decode(prompt.ids))
open_tokenizer(header, 0, "fixtures")
"""


def render_chat(tokenizer, messages):
    return encode_prompt(tokenizer, messages, 999).chat


def given(tokenizer):
    return open_tokenizer(None, 0, tokenizer)


@pytest.mark.parametrize("vocabulary", [byte_level, sentencepiece])
@pytest.mark.parametrize("origin", ["file", "folder", "transformers"])
def test_each_kind_agrees_with_transformers(tmp_path, vocabulary, origin):
    keys = vocabulary(added=ADDED, add_bos_token=True) | TEMPLATE
    theirs = tokenizer_of(keys)
    theirs.save_pretrained(tmp_path)
    if origin == "file":
        ours = own_tokenizer_of(keys)
    else:
        ours = given(tmp_path if origin == "folder" else theirs)
    ids = theirs.encode(TEXT)
    plain = theirs(
        TEXT, add_special_tokens=False, split_special_tokens=True, return_offsets_mapping=True
    )
    starts = [start for start, _ in plain.offset_mapping]
    assert ours.encode_as_text(TEXT) == list(zip(starts, plain.input_ids, strict=True))
    assert ours.encode(TEXT) == ids
    assert ours.encode(TEXT, add_special_tokens=False) == ids[1:]
    assert ours.decode([*ids, len(ours)]) == theirs.decode(ids, skip_special_tokens=True)
    assert ours.decode(ids, skip_special_tokens=False) == theirs.decode(ids)
    assert (len(ours), ours.added_bos) == (len(theirs), ids[0])
    assert (ours.bos_id, ours.eos_id) == (theirs.bos_token_id, theirs.eos_token_id)
    assert set(ours.control_tokens().values()) - {"<unk>"} == {"<s>", "</s>", "<|im_start|>"}
    assert ours.has_token("<think>") and not ours.has_token("</think>")
    assert render_chat(ours, HELLO) == "<s>Hello</s>"


def test_a_folder_may_have_its_settings_in_the_older_form(tmp_path):
    tokenizer_of(byte_level()).backend_tokenizer.save(str(tmp_path / "tokenizer.json"))
    settings = {
        "eos_token": {"content": "<|end|>"},
        "added_tokens_decoder": {"259": {"content": "<|end|>", "special": True}},
        "chat_template": [{"name": "default", "template": TEMPLATE["chat_template"]}],
    }
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(settings))
    tokenizer = given(tmp_path)
    assert tokenizer.encode(render_chat(tokenizer, HELLO))[-1] == tokenizer.eos_id == 259


def test_a_repository_gives_only_its_tokenizer(tmp_path, monkeypatch):
    theirs = tokenizer_of(byte_level() | TEMPLATE)
    theirs.save_pretrained(tmp_path / "saved")
    files = {path.name: path.read_bytes() for path in (tmp_path / "saved").iterdir()}
    with local_hub(monkeypatch, tmp_path) as hub:
        hub.publish("org/words", files | {"model.safetensors": b"weights"})
        ours = given("org/words")
        assert sorted(hub.downloads) == sorted(files)
        with pytest.raises(qpack.QpackError, match="cannot load the tokenizer 'org/absent'"):
            given("org/absent")
    assert ours.encode(TEXT) == theirs.encode(TEXT)
    assert render_chat(ours, HELLO) == "Hello</s>"


def test_a_bad_tokenizer_is_refused(tmp_path):
    (tmp_path / "tokenizer.json").write_text("[]")
    for tokenizer, message in [
        (3, "tokenizer is a builtins.int"),
        (tmp_path, "cannot load the tokenizer"),
        (tmp_path / "absent", "neither a folder nor"),
    ]:
        with pytest.raises(qpack.QpackError, match=message):
            given(tokenizer)


def test_text_needs_neither_torch_nor_transformers(tmp_path):
    tokenizer_of(byte_level()).save_pretrained(tmp_path)
    command = [sys.executable, "-c", WITHOUT_TORCH, tmp_path]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert done.stdout == "Rain fell\n" * 2, done.stderr
    assert "no tokenizer.json, and other forms need transformers" in done.stderr


@pytest.mark.parametrize("vocabulary", [byte_level, sentencepiece])
def test_a_text_in_pieces_gets_the_tokens_of_the_whole(monkeypatch, vocabulary):
    monkeypatch.setattr(long_text, "_OVERLAP", 16)
    words = ["a", "ab", "bc", "he", " ", "   ", "\n", "東", "</s>", "12"]
    whole = "".join(np.random.default_rng(0).choice(words, 2000)) + "a"
    tokenizer = own_tokenizer_of(vocabulary())
    encode_as_text = tokenizer.encode_as_text
    sizes = []

    def noting(text):
        sizes.append(len(text))
        return encode_as_text(text)

    monkeypatch.setattr(tokenizer, "encode_as_text", noting)
    pieces = (whole[at : at + 37] for at in range(0, len(whole), 37))
    found = [token for some in long_text.tokenize_in_pieces(tokenizer, pieces) for token in some]
    theirs = tokenizer_of(vocabulary())
    assert found == theirs.encode(whole, add_special_tokens=False, split_special_tokens=True)
    assert max(sizes) < 100


@pytest.mark.parametrize("vocabulary", [byte_level, sentencepiece])
@pytest.mark.parametrize("stray", [b"\x80", b"\xe6", b"\xf0\x9f", b"\xf0\x9f\x99"])
def test_a_stream_does_not_wait_for_bytes_that_make_no_character(vocabulary, stray):
    tokenizer = own_tokenizer_of(vocabulary(add_space_prefix=False))
    ids = {tokenizer.token(index): index for index in range(len(tokenizer))}
    spell = bytes_to_unicode().get if vocabulary is byte_level else "<0x{:02X}>".format
    said = [ids[spell(byte)] for byte in stray * 40] + tokenizer.encode("a🙂", False)
    tokens = iter(said)
    stream = streamed(tokenizer, [1], tokens)
    first = next(stream)
    assert tokens.__length_hint__() >= len(said) - 8
    assert first + "".join(stream) == (stray * 40).decode(errors="replace") + "a🙂"
