"""Inkling's replies, which are blocks of reasoning, of text and of tool calls."""

import json

import pytest

from qpack.loaders.decoding.text.prompts import encode_prompt
from qpack.loaders.decoding.text.reasoning import Phase, ReasoningTracker
from qpack.loaders.models.chat.template import TOOLS
from .chats import CONTEXT, QUESTION, finished, needs_templates, published

TEMPLATES = ["thinkingmachines-Inkling-2-Small", "thinkingmachines-Inkling"]
pytestmark = [needs_templates, pytest.mark.parametrize("name", TEMPLATES)]

START = "<|message_model|>"
THOUGHT = f"{START}<|content_thinking|>It is <late>.<|end_message|>"
ANSWER = f"{START}<|content_text|>At nine.<|end_message|>"


def call(city):
    body = f'{{"name":"get_weather","args":{{"city":"{city}"}}}}'
    return f"{START}get_weather<|content_invoke_tool_json|>{body}<|end_message|>"


def reply_to(name, said, **options):
    """A template may have opened the first block."""
    tokenizer = published(name)
    prompt = encode_prompt(tokenizer, [QUESTION], CONTEXT, **options)
    said = said.removeprefix(START) if prompt.chat.endswith(START) else said
    return prompt, finished(tokenizer, prompt, said)


def test_reasoning_and_the_answer_go_back_as_they_came(name):
    prompt, reply = reply_to(name, THOUGHT + ANSWER)
    assert (reply.reasoning, reply.text) == ("It is <late>.", "At nine.")
    again = encode_prompt(published(name), [QUESTION, reply.message, QUESTION], CONTEXT)
    assert again.chat.startswith(prompt.chat.removesuffix(START) + THOUGHT + ANSWER)


@pytest.mark.torch
def test_calls_after_reasoning_and_text(name):
    _, reply = reply_to(name, THOUGHT + ANSWER + call("Oban") + call("Uig"), tools=TOOLS)
    assert (reply.reasoning, reply.text) == ("It is <late>.", "At nine.")
    functions = [made["function"] for made in reply.tool_calls]
    assert [function["name"] for function in functions] == ["get_weather"] * 2
    assert [json.loads(function["arguments"])["city"] for function in functions] == ["Oban", "Uig"]


def test_a_reply_without_blocks_is_not_lost(name):
    assert reply_to(name, "At nine.")[1].text == "At nine."


def test_thinking_is_switched_off_by_its_effort(name):
    assert "effort level: 0<" in reply_to(name, ANSWER, think=False)[0].chat
    assert "effort level: 0.9<" in reply_to(name, ANSWER, think=True)[0].chat


def test_a_schema_starts_only_with_the_text(name):
    tokenizer = published(name)
    tracker = ReasoningTracker(tokenizer, encode_prompt(tokenizer, [QUESTION], CONTEXT))
    for token in tokenizer.encode(f"{THOUGHT}{START}<|content_text|>", add_special_tokens=False):
        assert tracker.phase is Phase.REASONING
        tracker.add(token)
    assert tracker.phase is Phase.ANSWER
