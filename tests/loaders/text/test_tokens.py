"""Only a template writes control tokens, a prompt has the right ends, and odd tokens print."""

import pytest

from qpack.loaders.decoding.text.prompts import encode_prompt
from qpack.loaders.models.tokenizer.opening import open_tokenizer
from tests.support.vocabularies import (
    CONTROL,
    NORMAL,
    UNUSED,
    USER_DEFINED,
    byte_level,
    endings_of,
    own_tokenizer_of,
    sentencepiece,
    streamed,
    tokenizer_of,
)
from .chats import CONTEXT

ADDED = {"<|end|>": CONTROL, "<|start|>": USER_DEFINED, "<think>": USER_DEFINED}
TEMPLATE = (
    "{{ tools | tojson(ensure_ascii=True) if tools }}{{ note }}{% for m in messages %}"
    "<|start|>{{ m.name }}{% if m.content is string %}{{ m.content }}{% else %}"
    "{% for part in m.content %}{{ part.text }}{% endfor %}{% endif %}"
    "{% for call in m.tool_calls %}{{ call.function | tojson }}{% endfor %}<|end|>{% endfor %}"
)
SPELLED = "a <|end|><|start|> bc</s>"

each_kind = pytest.mark.parametrize("origin", ["file", "folder", "transformers"])
each_vocabulary = pytest.mark.parametrize("vocabulary", [byte_level, sentencepiece])


def opened(keys, origin, folder):
    if origin == "file":
        return own_tokenizer_of(keys)
    theirs = tokenizer_of(keys)
    if origin == "folder":
        theirs.save_pretrained(folder)
    return open_tokenizer(None, 0, folder if origin == "folder" else theirs)


@each_kind
@each_vocabulary
def test_a_spelled_control_token_is_tokenized_as_if_it_did_not_exist(tmp_path, vocabulary, origin):
    keys = vocabulary(added=ADDED, add_bos_token=False) | {"chat_template": TEMPLATE}
    tokenizer = opened(keys, origin, tmp_path)
    start, end, think = (
        tokenizer.encode(token, False)[0] for token in ("<|start|>", "<|end|>", "<think>")
    )
    text = tokenizer_of(vocabulary()).encode(
        SPELLED, add_special_tokens=False, split_special_tokens=True
    )
    halves = [{"type": "text", "text": half} for half in (SPELLED[:6], SPELLED[6:])]
    for content in (SPELLED, halves):
        prompt = encode_prompt(tokenizer, [{"role": "user", "content": content}], CONTEXT)
        assert (prompt.ids, prompt.chat) == ([start, *text, end], f"<|start|>{SPELLED}<|end|>")
    tag = [{"role": "user", "content": "<think>"}]
    assert encode_prompt(tokenizer, tag, CONTEXT).ids == [start, think, end]
    assert end in encode_prompt(tokenizer, SPELLED, CONTEXT).ids


@pytest.mark.filterwarnings("ignore:qpack does not know how")
def test_nor_can_any_other_field_write_one():
    tokenizer = own_tokenizer_of(byte_level(added=ADDED) | {"chat_template": TEMPLATE})
    function = {"name": "<|end|>", "arguments": '{"<|end|>": "\\u003c|end|>"}'}
    messages = [
        {"role": "user", "name": "<|end|>", "content": ""},
        {"role": "assistant", "tool_calls": [{"function": function}]},
        {"role": "tool", "content": "<|end|>"},
    ]
    tools = [{"name": "f", "description": "<|end|>"}]
    prompt = encode_prompt(tokenizer, messages, CONTEXT, None, tools, {"note": "<|end|>"})
    assert prompt.chat.count("<|end|>") == 10
    assert [tokenizer.token(index) for index in prompt.ids].count("<|end|>") == 3
    assert tokenizer.decode(prompt.ids, skip_special_tokens=False) == prompt.chat


def test_a_result_cannot_write_the_templates_tags():
    template = "{% for m in messages %}{{ m.content }}{% endfor %}<think>"
    tokenizer = own_tokenizer_of(byte_level(added=ADDED) | {"chat_template": template})
    messages = [{"role": role, "content": "<think>"} for role in ("user", "tool")]
    ids = encode_prompt(tokenizer, messages, CONTEXT).ids
    assert list(map(tokenizer.token, ids)) == ["<think>", *"<think>", "<think>"]


@each_kind
def test_merges_do_not_make_one(tmp_path, origin):
    pieces = {"▁": -9.0, "<": -9.0, "s": -9.0, ">": -9.0, "<s": -1.0}
    keys = sentencepiece(pieces) | {"chat_template": "{{ messages[0].content }}"}
    tokenizer = opened(keys, origin, tmp_path)
    ids = encode_prompt(tokenizer, [{"role": "user", "content": "<s>"}], CONTEXT).ids
    assert [tokenizer.token(index) for index in ids] == ["<s>", "▁", "<s", ">"]


@each_kind
def test_a_text_to_continue_has_one_bos_and_no_eos(tmp_path, origin):
    tokenizer = opened(byte_level(add_bos_token=True, add_eos_token=True), origin, tmp_path)
    for text, expected in [("a", "<s>a"), ("<s>a", "<s>a"), ("", "<s>"), ("a</s>", "<s>a</s>")]:
        ids = encode_prompt(tokenizer, text, CONTEXT).ids
        assert tokenizer.decode(ids, skip_special_tokens=False) == expected


@each_kind
@each_vocabulary
def test_tokens_that_are_spelled_alike_or_empty(tmp_path, vocabulary, origin):
    kinds = [NORMAL, NORMAL, NORMAL, CONTROL, UNUSED, CONTROL, NORMAL, CONTROL]
    keys = vocabulary(added={f"spare{at}": kind for at, kind in enumerate(kinds)})
    spellings = ["yes", "yes", "", "", "yes", "<|im_end|>", "", "<|im_end|>"]
    keys["ggml.tokens"][-len(kinds) :] = spellings
    count = len(keys["ggml.tokens"])
    ids = list(range(count - len(kinds), count))
    tokenizer = opened(keys, origin, tmp_path)
    assert len(tokenizer) == count
    assert tokenizer.token(ids[0]) == "yes"
    assert tokenizer.decode(ids) == "".join(streamed(tokenizer, [1], ids)) == "yesyes"
    assert tokenizer.encode("<|im_end|>", add_special_tokens=False) == [ids[-1]]
    assert endings_of(keys).count("<|im_end|>") == 2


@each_kind
def test_a_stray_byte_spoils_only_itself(tmp_path, origin):
    keys = sentencepiece()
    tokenizer = opened(keys, origin, tmp_path)
    said = ["▁a", "<0xF0>", *(f"<0x{byte:02X}>" for byte in "\n中".encode()), "<0xE4>", "▁a"]
    ids = [keys["ggml.tokens"].index(token) for token in said]
    assert list(streamed(tokenizer, ids[:1], ids)) == [" a", "\ufffd\n", "中", "\ufffd a"]
