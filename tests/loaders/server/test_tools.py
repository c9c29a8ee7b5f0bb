"""Tool calls and reasoning from the built-in server, with each family's published template."""

import json
from contextlib import contextmanager

import jsonschema
import pytest

from tests.loaders.vllm.reciting import FAMILIES, NAME, THOUGHT, TOOLS, as_bytes, write_reciter
from tests.loaders.vllm.servers import client_of
from . import processes
from .both_servers import (
    ANIMAL,
    ANIMAL_FORMAT,
    ask,
    assert_a_call_can_be_required,
    assert_calls_and_answers,
)


@contextmanager
def serving(folder, family):
    call_token = write_reciter(folder / "model.gguf", family)
    with processes.serving(folder / "model.gguf") as served, client_of(served.port) as client:
        yield client, call_token


@pytest.mark.parametrize("name", FAMILIES)
def test_with_no_option(tmp_path, name):
    family = FAMILIES[name]
    with serving(tmp_path, family) as (client, call_token):
        thought = THOUGHT if family.thinking else ""
        assert_calls_and_answers(client, call_token, thought, family.variables, as_bytes)
        assert_a_call_can_be_required(client, tmp_path / "model.gguf", thought, family.variables)


def test_the_other_options_for_tools_and_reasoning(tmp_path):
    with serving(tmp_path, FAMILIES["Qwen3"]) as (client, _):
        reply = ask(client, False, tools=TOOLS, tool_choice="none")
        assert reply.call == [] and NAME not in as_bytes(reply.prompt)

        reply = ask(client, True, tools=TOOLS, parallel_tool_calls=False)
        assert (reply.call["function"]["name"], reply.finish) == (NAME, "tool_calls")

        reply = ask(client, False, tools=TOOLS, max_tokens=10)
        assert (reply.call, reply.finish) == ([], "length")

        without = ask(client, False, reasoning_effort="none").prompt
        assert without == ask(client, False, variables={"enable_thinking": False}).prompt
        assert without != ask(client, False).prompt


def test_with_tools_and_a_format_the_answer_is_either(tmp_path):
    tools = [{"type": "function", "function": {"name": "wait"}}]
    with serving(tmp_path, FAMILIES["Qwen3"]) as (client, _):
        options = {"tools": tools, "response_format": ANIMAL_FORMAT, "max_tokens": 400}
        # The key's first letter decides between "name" and "animal".
        letters = {as_bytes([token]): token for token in range(94)}
        called = ask(client, False, logit_bias={letters["n"]: 1}, **options)
        answered = ask(client, False, logit_bias={letters["a"]: 1}, **options)
    assert called.call["function"] == {"name": "wait", "arguments": "{}"}
    assert (answered.call, answered.reasoning) == ([], THOUGHT)
    jsonschema.validate(json.loads(answered.content), ANIMAL)
