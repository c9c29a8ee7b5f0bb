"""A reply's reasoning is kept apart from its answer."""

import json

import pytest

from qpack.hf import from_pretrained
from qpack.loaders.decoding.reply import Reply
from qpack.loaders.decoding.request import Request
from qpack.loaders.decoding.runner import Runner
from qpack.loaders.decoding.text.prompts import Prompt
from tests.loaders.decoding.talking import ON_CPU, piped
from tests.support.commands import run, run_json
from tests.support.language_models import TOKENS, write_model
from tests.support.vocabularies import CONTROL, byte_level, own_tokenizer_of, sentencepiece

ADDED = 4
THINK = ["<think>", "</think>"]
GEMMA = ["<|channel>", "<channel|>"]
HARMONY = ["<|start|>", "<|channel|>", "<|message|>", "<|end|>", "<|call|>", "<|return|>"]
TWO_CHANNELS = (
    "<|channel|>analysis<|message|>a b<|end|><|start|>assistant<|channel|>final<|message|>c"
)


def reply_of(markers, kind, prompt, said, vocabulary=byte_level, template=None):
    """`kind` is the markers' token type, or None if only the template knows of them."""
    added = dict.fromkeys(markers, kind) if kind else {}
    template = template or "{{ 0 }}" + "".join(markers) * (kind is None)
    keys = vocabulary(added=added, add_space_prefix=False) | {"chat_template": template}
    tokenizer = own_tokenizer_of(keys)
    ids, tokens = (tokenizer.encode(text, add_special_tokens=False) for text in (prompt, said))
    reply = Reply(tokenizer, Prompt(ids, prompt), Request(ids, 99), iter(tokens), 99, [])
    assert "".join(reply) == reply.text
    return reply


@pytest.mark.parametrize("vocabulary", [byte_level, sentencepiece])
@pytest.mark.parametrize("kind", [CONTROL, ADDED, None])
def test_every_format_is_separated(vocabulary, kind):
    for markers, prompt, said, reasoning, answer in [
        (THINK, "a", "\n<think>\na b\n</think>\n\nc é", "a b", "c é"),
        (THINK, "a<think>\n", "a b</think>c", "a b", "c"),
        (THINK, "a<think>\n\n</think>\n\n", " c", "", " c"),
        (THINK, "a", "<think>\n\n</think>\n\nc", "", "c"),
        (THINK, "a", "</think>c", "", "c"),
        (THINK, "a", "<think>a </thi", "a </thi", ""),
        (THINK, "a", " <thin ice", "", " <thin ice"),
        (["[THINK]", "[/THINK]"], "a", "[THINK]a b[/THINK]c", "a b", "c"),
        (GEMMA, "a", "<|channel>thought\na b\n<channel|>c", "a b", "c"),
        (GEMMA, "a<|channel>thought\n<channel|>", "c", "", "c"),
        (HARMONY, "<|start|>assistant", TWO_CHANNELS, "a b", "c"),
        (HARMONY, "<|start|>assistant", TWO_CHANNELS[:-14], "a b", ""),
        (HARMONY, "<|start|>assistant<|channel|>analysis<|message|>", "a", "a", ""),
    ]:
        reply = reply_of(markers, kind, prompt, said, vocabulary)
        assert (reply.reasoning, reply.text) == (reasoning, answer), said


def test_within_an_answer_only_a_control_token_opens_reasoning():
    said = "a <think>b</think>c"
    assert reply_of(THINK, ADDED, "a", said).text == said
    assert reply_of(THINK, CONTROL, "a", said).text == "a c"


def test_mistrals_template_gets_blocks():
    template = "{{ messages[0].content[0]['type'] == 'thinking' }}"
    reply = reply_of(["[THINK]", "[/THINK]"], CONTROL, "a", "[THINK]b[/THINK]c", template=template)
    blocks = [{"type": "thinking", "thinking": "b"}, {"type": "text", "text": "c"}]
    assert reply.message == {"role": "assistant", "content": blocks}


def test_the_commands_mark_reasoning_and_give_it_back_apart(tmp_path, monkeypatch):
    tokens, asked = [*TOKENS, *HARMONY], []
    keys = {
        "tokenizer.ggml.tokens": tokens,
        "tokenizer.ggml.token_type": [3, 3] + [1] * (len(TOKENS) - 2) + [CONTROL] * len(HARMONY),
        "tokenizer.chat_template": "{{ messages[1:2]|tojson }}",
    }
    path = write_model(
        tmp_path, vocab_size=len(tokens), max_position_embeddings=999, metadata=keys
    ).path
    tokenizer = from_pretrained(path, "cpu")[1]

    def recite(_, request):
        asked.append(json.loads(tokenizer.decode(request.prompt)))
        return iter(tokenizer.encode(f"{TWO_CHANNELS}<|return|>"))

    monkeypatch.setattr(Runner, "generate", recite)
    shown = "<think>\na b\n</think>\n\nc\n"
    assert piped("1\n2\n", "chat", path, *ON_CPU).stdout == shown * 2
    fields = dict.fromkeys(["reasoning_content", "reasoning", "thinking"], "a b")
    assert asked[1] == [{"role": "assistant", "content": "c", **fields}]
    assert run("generate", path, "--chat", "-p", "1", *ON_CPU).stdout == shown
    found = run_json("generate", path, "--chat", "-p", "1", *ON_CPU)
    assert (found["reasoning"], found["text"]) == ("a b", "c")
