"""What the built-in server refuses, and the forms of a request that it takes."""

import http.client
import json

import pytest

from qpack.loaders.server import limits
from tests.support.language_models import FIXTURE, PROMPT, RECITED
from .processes import serving
from .requests import JSON, answer_on, post

CHAT = "/v1/chat/completions"
ASKED = {"messages": [{"role": "user", "content": PROMPT}], "temperature": 0}
TOOLS = [{"type": "function", "function": {"name": "wait"}}]
LARGE_SCHEMA = {"type": "object", "description": "x" * limits.SCHEMA_BYTES}
DEEP_SCHEMA = json.loads('{"items": ' * 600 + "{}" + "}" * 600)
UNENFORCEABLE_TOOLS = [{"function": {"name": "wait", "parameters": {"not": {}}}}]


@pytest.fixture(scope="module")
def port():
    with serving(FIXTURE) as served:
        yield served.port


def format_of(schema):
    return {"type": "json_schema", "json_schema": {"name": "a", "schema": schema}}


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("changes", "param"),
    [
        ({"mirostat": 2}, "mirostat"),
        ({"min_tokens": 4}, "min_tokens"),
        ({"best_of": 2}, "best_of"),
        ({"echo": True}, "echo"),
        ({"modalities": ["audio"]}, "modalities"),
        ({"add_special_tokens": True}, "add_special_tokens"),
        ({"messages": None}, "messages"),
        ({"messages": []}, "messages"),
        ({"messages": ["Hello"]}, "messages"),
        ({"messages": [{"content": "Hello"}]}, "messages"),
        ({"messages": ASKED["messages"] * (limits.MESSAGES + 1)}, "messages"),
        ({"tools": TOOLS * (limits.TOOLS + 1)}, "tools"),
        ({"tools": UNENFORCEABLE_TOOLS, "tool_choice": "required"}, "tools"),
        ({"max_tokens": -1}, "max_tokens"),
        ({"max_tokens": 10**30}, "max_tokens"),
        ({"temperature": "hot"}, "temperature"),
        ({"n": limits.QUEUED_CHOICES + 1}, "n"),
        ({"stop": [""]}, "stop"),
        ({"stop": ["a"] * (limits.STOP_TEXTS + 1)}, "stop"),
        ({"stop": "a" * (limits.STOP_CHARACTERS + 1)}, "stop"),
        ({"top_logprobs": 2}, "top_logprobs"),
        ({"logprobs": True, "top_logprobs": limits.TOP_LOGPROBS + 1}, "top_logprobs"),
        ({"stream_options": {"include_more": True}}, "stream_options"),
        ({"response_format": {"type": "structural_tag"}}, "response_format"),
        ({"response_format": {"type": "json_schema"}}, "response_format"),
        ({"response_format": format_of(LARGE_SCHEMA)}, "response_format"),
        ({"response_format": format_of({"not": {}})}, "response_format"),
        ({"response_format": format_of(DEEP_SCHEMA), "tools": TOOLS}, "response_format"),
        ({"response_format": {"type": "json_object"}, "ignore_eos": True}, "ignore_eos"),
        ({"tool_choice": "required"}, "tool_choice"),
        ({"tools": TOOLS, "tool_choice": {"function": {"name": "go"}}}, "tool_choice"),
    ],
)
def test_a_parameter_is_refused_by_name(port, changes, param, stream):
    status, body = post(port, ASKED | changes | {"stream": stream}, CHAT)
    assert (status, body["error"]["param"]) == (400, param)
    assert param in body["error"]["message"]


@pytest.mark.parametrize(
    ("path", "body", "cause"),
    [
        (CHAT, b'{"messages": [', "not a JSON object"),
        (CHAT, b"[]", "not a JSON object"),
        (CHAT, b'{"user": "\xff"}', "not a JSON object"),
        (CHAT, b'{"user": "\\ud800"}', "not a JSON object"),
        (CHAT, b'{"temperature": NaN}', "not a JSON object"),
        pytest.param(CHAT, b'{"user": ' + b"[" * 100_000, "not a JSON object", id="nested"),
        (CHAT, ASKED | {"logit_bias": {"99999": 1}, "stream": True}, "logit_bias"),
        (CHAT, ASKED | {"chat_template_kwargs": DEEP_SCHEMA}, "nested too deeply"),
        (CHAT, ASKED | {"tools": [{"type": "web_search"}]}, "tools"),
        (CHAT, ASKED | {"chat_template_kwargs": {"messages": []}}, "chat_template_kwargs"),
        (
            CHAT,
            {"messages": [{"role": "user", "content": [{"type": "image_url"}]}]},
            "only on text",
        ),
        ("/v1/completions", {"prompt": [[1], [99999]]}, "no token 99999"),
        ("/v1/completions", {"prompt": [-1]}, "no token -1"),
        ("/v1/completions", {"prompt": [1, "a"]}, "`prompt` must be"),
        ("/v1/completions", {"prompt": [[]]}, "prompt"),
        ("/v1/completions", {"prompt": ["a"] * 200, "n": 2}, "at most 256"),
        ("/v1/completions", {"prompt": "a", "suffix": "b"}, "`suffix`"),
    ],
)
def test_bad_input_names_its_cause(port, path, body, cause):
    status, answer = post(port, body, path)
    assert status == 400 and cause in answer["error"]["message"]


def test_what_asks_for_nothing_is_taken(port):
    idle = {"best_of": 1, "mirostat": None, "user": "me", "tools": [], "stop": None, "top_k": -1}
    body = b"\xef\xbb\xbf" + json.dumps(ASKED | idle | {"seed": -7}, indent=1).encode()
    headers = {"Content-Type": "Application/JSON; charset=utf-8"}
    _, answer = post(port, body.replace(b"\n", b"\r\n"), CHAT, headers)
    assert answer["choices"][0]["message"]["content"] == RECITED


def test_a_body_over_the_limit_is_refused_before_it_is_read(port):
    connection = http.client.HTTPConnection("127.0.0.1", port, timeout=60)
    connection.request("POST", CHAT, None, JSON | {"Content-Length": str(limits.BODY_BYTES + 1)})
    status, answer = answer_on(connection)
    assert status == 413 and "8 MiB" in answer["error"]["message"]


def test_a_body_in_chunks_has_the_same_limit(port, monkeypatch):
    monkeypatch.setattr(limits, "BODY_BYTES", 100)
    assert post(port, iter([b" " * 60, b" " * 60]), CHAT)[0] == 413


def test_a_body_that_never_comes(port, monkeypatch):
    monkeypatch.setattr(limits, "BODY_SECONDS", 0.01)
    assert post(port, None, CHAT, JSON | {"Content-Length": "10"})[0] == 408


def test_cors_is_closed(port):
    origin = {"Origin": "https://example.com"}
    connection = http.client.HTTPConnection("127.0.0.1", port, timeout=60)
    connection.request("OPTIONS", CHAT, None, origin | {"Access-Control-Request-Method": "POST"})
    with connection.getresponse() as preflight:
        assert preflight.status == 405 and "access-control" not in str(preflight.headers).lower()
    connection.close()
    status, answer = post(port, ASKED, CHAT, origin | {"Content-Type": "text/plain"})
    assert status == 400 and "Content-Type" in answer["error"]["message"]


def test_another_route_is_named(port):
    status, answer = post(port, {}, "/v1/embeddings")
    assert status == 404 and "/v1/embeddings" in answer["error"]["message"]


def test_a_completion_has_16_tokens_by_default_and_usage_in_each_chunk(port):
    options = {"include_usage": True, "continuous_usage_stats": True}
    asked = {"prompt": "Once upon a", "temperature": 0, "stream": True, "stream_options": options}
    _, events = post(port, asked)
    assert [event["usage"]["completion_tokens"] for event in events] == [*range(1, 17), 16]


def test_a_streamed_echo_equals_a_whole_one(port):
    asked = {"prompt": "Once upon a", "temperature": 0, "echo": True, "logprobs": 2}
    (whole,) = post(port, asked)[1]["choices"]
    parts = [event["choices"][0] for event in post(port, asked | {"stream": True})[1]]
    assert "".join(part["text"] for part in parts) == whole["text"]
    for name, values in whole["logprobs"].items():
        assert [value for part in parts for value in part["logprobs"][name]] == values
