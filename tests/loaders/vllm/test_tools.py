"""Tool calls and reasoning through the openai client, with each family's published template."""

import json
from contextlib import contextmanager
from types import SimpleNamespace

import pytest

from tests.support.vllm_runs import needs_vllm
from .reciting import (
    ANSWER,
    ARGUMENTS,
    FAMILIES,
    NAME,
    THOUGHT,
    TOOLS,
    as_bytes,
    published_template,
    write_gpt_oss,
    write_reciter,
)
from .servers import client_of, forked

pytestmark = [*needs_vllm, pytest.mark.xdist_group("servers")]

QUESTION = {"role": "user", "content": "When is the next boat?"}
# Longer than the window of the tiny gpt-oss.
RESULT = "At half past nine, if the wind drops, and otherwise not before the tide turns at noon"


@contextmanager
def serving(folder, *options):
    options = ("model.gguf", "--kv-cache-memory-bytes", 16 << 20, *options)
    with forked(*options, log=folder / "log") as server:
        yield client_of(server.port, server)


def ask(client, stream, messages=(QUESTION,), variables=None, **options):
    """The reply's parts. Only whitespace may differ between a whole one and a streamed one."""
    extra = {"chat_template_kwargs": variables, "return_token_ids": True}
    request = {"model": "model.gguf", "messages": messages, "temperature": 0, "max_tokens": 60}
    answer = client.chat.completions.create(stream=stream, extra_body=extra, **request | options)
    chunks = list(answer) if stream else [answer]
    parts = [one.choices[0].delta if stream else one.choices[0].message for one in chunks]
    calls = [call for part in parts for call in part.tool_calls or ()]

    def joined(items, name):
        return "".join(getattr(item, name, None) or "" for item in items).strip()

    function = {key: joined([c.function for c in calls], key) for key in ("name", "arguments")}
    return SimpleNamespace(
        reasoning=joined(parts, "reasoning"),
        content=joined(parts, "content"),
        call=calls and {"id": joined(calls, "id"), "type": "function", "function": function},
        finish=chunks[-1].choices[0].finish_reason,
        prompt=chunks[0].prompt_token_ids,
    )


def assert_calls_and_answers(client, call_token, thought, variables, decode):
    for stream in (False, True):
        reply = ask(client, stream, variables=variables, tools=TOOLS)
        assert (reply.reasoning, reply.content, reply.finish) == (thought, "", "tool_calls")
        function = reply.call["function"]
        assert (function["name"], json.loads(function["arguments"])) == (NAME, ARGUMENTS)

        said = {"role": "assistant", "content": None, "tool_calls": [reply.call]}
        result = {"role": "tool", "tool_call_id": reply.call["id"], "content": RESULT}
        options = {"variables": variables, "logit_bias": {call_token: -100}}
        reply = ask(client, stream, [QUESTION, said, result], tools=TOOLS, **options)
        assert RESULT in decode(reply.prompt)
        # DeepSeek does not think after a result, but its stand-in cannot tell.
        assert reply.content.endswith(ANSWER) and (reply.call, reply.finish) == ([], "stop")

        reply = ask(client, stream, **options)
        assert (reply.reasoning, reply.content, reply.call) == (thought, ANSWER, [])


@pytest.mark.parametrize("name", FAMILIES)
def test_with_no_option(tmp_path, name):
    family = FAMILIES[name]
    call_token = write_reciter(tmp_path / "model.gguf", family)
    with serving(tmp_path) as client:
        thought = THOUGHT if family.thinking else ""
        assert_calls_and_answers(client, call_token, thought, family.variables, as_bytes)
        if family.variables:
            reply = ask(client, False, logit_bias={call_token: -100})
            assert (reply.reasoning, reply.content) == ("", ANSWER)
    tools, reasoning = family.parsers
    log = (tmp_path / "log").read_text()
    assert f"parsed with --tool-call-parser {tools}\n" in log
    assert (
        f"parsed with --reasoning-parser {reasoning}\n" in log
        if reasoning
        else "no reasoning" in log
    )


def test_gpt_oss(tmp_path):
    from vllm.entrypoints.openai.parser.harmony_utils import get_encoding

    call_token = write_gpt_oss(tmp_path / "model.gguf")
    with serving(tmp_path) as client:
        assert_calls_and_answers(client, call_token, THOUGHT, None, get_encoding().decode)


def test_a_template_from_a_file_and_the_users_own_parsers(tmp_path):
    family = FAMILIES["Qwen3"]
    write_reciter(tmp_path / "model.gguf", family, template="{{ raise_exception('unused') }}")
    (tmp_path / "chat.jinja").write_text(published_template(family.template))
    options = ["--chat-template", "chat.jinja", "--reasoning-parser", "none"]
    with serving(tmp_path, *options, "--tool-call-parser", "granite4") as client:
        reply = ask(client, False, tools=TOOLS)
    assert reply.content.startswith("<think>") and reply.call["function"]["name"] == NAME
    assert "parsed with --tool-call-parser granite4" in (tmp_path / "log").read_text()
