"""The checks that the built-in server and vLLM's must both pass, through the openai client."""

import json
import shlex
import shutil
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace
from urllib.error import HTTPError

import gguf
import jsonschema
import psutil
import pytest
import torch

from qpack.hf import from_pretrained
from tests.loaders.vllm.reciting import ANSWER, ARGUMENTS, NAME, TOOLS
from tests.loaders.vllm.servers import KEY, get
from tests.support.docs import examples
from tests.support.language_models import FIXTURE, PROMPT, RECITED

# An environment that has neither server has no client either.
openai = pytest.importorskip("openai")

MODEL = "model.gguf"
QUESTION = {"role": "user", "content": "When is the next boat?"}
# Longer than the window of the tiny gpt-oss.
RESULT = "At half past nine, if the wind drops, and otherwise not before the tide turns at noon"
ANIMAL = {
    "type": "object",
    "properties": {"animal": {"enum": ["fox", "crow"]}},
    "required": ["animal"],
    "additionalProperties": False,
}
ANIMAL_FORMAT = {"type": "json_schema", "json_schema": {"name": "animal", "schema": ANIMAL}}
ANIMAL_TOOLS = [
    {"type": "function", "function": {"name": name, "parameters": ANIMAL, "strict": True}}
    for name in ("feed", "follow")
]


def copy_with_long_context(folder):
    fields = gguf.GGUFReader(shutil.copyfile(FIXTURE, folder / MODEL), "r+").fields
    fields["llama.context_length"].parts[-1][0] = 16384
    return folder / MODEL


def addresses_of(process):
    """Those that it and its children listen on."""
    family = [parent := psutil.Process(process.pid), *parent.children(recursive=True)]
    connections = [connection for member in family for connection in member.net_connections()]
    return {connection.laddr.ip for connection in connections if connection.status == "LISTEN"}


def assert_guarded(port):
    for path in ("/v1/models", "/invocations", "/tokenize", "/metrics"):
        with pytest.raises(HTTPError, match="401"):
            get(port, path)
    with pytest.raises(HTTPError, match="403"):
        get(port, "/health", {"Host": "example.com"})


# The client has deprecated completions, which both servers still have.
@pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")
class ApiChecks:
    """`server` runs `copy_with_long_context`, with exact activations and a context up to 2,048."""

    @pytest.fixture
    def chat(self, server):
        def ask(prompt=PROMPT, **options):
            messages = [{"role": "user", "content": prompt}]
            defaults = {"model": MODEL, "messages": messages, "temperature": 0, "max_tokens": 40}
            return server.client.chat.completions.create(**defaults | options)

        return ask

    @pytest.fixture
    def complete(self, server):
        def ask(prompt=PROMPT, **options):
            defaults = {"model": MODEL, "prompt": prompt, "temperature": 0, "max_tokens": 40}
            return server.client.completions.create(**defaults | options)

        return ask

    @pytest.fixture(scope="class")
    @classmethod
    def reference(cls):
        model, tokenizer = from_pretrained(FIXTURE, "cpu")

        def logprobs(ids):
            return model(torch.tensor([ids])).logits[0].log_softmax(-1)

        return SimpleNamespace(encode=tokenizer.encode, decode=tokenizer.decode, logprobs=logprobs)

    def test_the_model_has_the_name_that_it_was_given_and_its_files(self, server, chat):
        names = [model.id for model in server.client.models.list()]
        assert names == [str(server.log.with_name(MODEL)), MODEL]
        with pytest.raises(openai.NotFoundError) as refusal:
            chat(model="other.gguf")
        assert (refusal.value.type, refusal.value.param) == ("NotFoundError", "model")

    def test_the_model_states_its_context(self, server):
        model = server.client.models.list().data[0]
        assert 1024 < model.max_model_len <= 2048

    def test_the_key_is_passed_on(self, server):
        with pytest.raises(openai.AuthenticationError):
            server.client.with_options(api_key="another").models.list()

    def test_it_is_guarded(self, server):
        assert_guarded(server.port)

    def test_it_listens_on_loopback_alone(self, server):
        assert addresses_of(server) == {"127.0.0.1"}

    def test_a_chat_ends_at_the_files_own_ending(self, chat, reference):
        answer = chat()
        assert answer.object == "chat.completion" and answer.id.startswith("chatcmpl-")
        assert answer.choices[0].message.content == RECITED
        assert answer.choices[0].finish_reason == "stop"
        usage = answer.usage
        assert usage.prompt_tokens == len(reference.encode(PROMPT))
        assert usage.total_tokens == len(reference.encode(PROMPT + RECITED)) + 1

    def test_streaming(self, chat):
        *chunks, last = chat(stream=True, stream_options={"include_usage": True})
        choices = [chunk.choices[0] for chunk in chunks]
        assert len(choices) > 3 and choices[0].delta.role == "assistant"
        assert "".join(choice.delta.content or "" for choice in choices) == RECITED
        assert [choice.finish_reason for choice in choices[-2:]] == [None, "stop"]
        assert last.choices == [] and last.usage.total_tokens == chat().usage.total_tokens
        assert {(chunk.id, chunk.object) for chunk in chunks} == {
            (last.id, "chat.completion.chunk")
        }

    def test_stop(self, chat):
        (choice,) = chat(stop=["never", "agree"]).choices
        assert choice.message.content == RECITED.partition("agree")[0]
        assert (choice.finish_reason, choice.stop_reason) == ("stop", "agree")

    def test_a_limit_on_tokens(self, chat):
        answer = chat(max_completion_tokens=3)
        assert (answer.choices[0].finish_reason, answer.usage.completion_tokens) == ("length", 3)
        endless = chat(extra_body={"ignore_eos": True})
        assert endless.usage.completion_tokens == 40 > chat().usage.completion_tokens

    def test_a_seed_repeats(self, chat):
        sampling = {"temperature": 2, "top_p": 0.999, "max_tokens": 12}
        texts = [chat("?", seed=s, **sampling).choices[0].message.content for s in (1, 1, 2)]
        assert texts[0] == texts[1] != texts[2]

    def test_n_choices_differ_and_stream_by_their_index(self, chat):
        options = {"temperature": 2, "max_tokens": 8, "seed": 5, "n": 3}
        answer = chat("?", **options)
        assert [choice.index for choice in answer.choices] == [0, 1, 2]
        texts = [choice.message.content for choice in answer.choices]
        assert len(set(texts)) == 3
        assert answer.usage.prompt_tokens == chat("?").usage.prompt_tokens
        streamed = ["", "", ""]
        for chunk in chat("?", stream=True, **options):
            streamed[chunk.choices[0].index] += chunk.choices[0].delta.content or ""
        assert streamed == texts

    def test_logprobs(self, chat, reference):
        expected = reference.logprobs(reference.encode("Rain"))[-1].topk(5).values.tolist()
        options = {"max_tokens": 3, "logprobs": True, "top_logprobs": 5}
        (choice,) = chat("Rain", **options).choices
        content = choice.logprobs.content
        found = [candidate.logprob for candidate in content[0].top_logprobs]
        assert found == pytest.approx(expected, abs=1e-3)
        assert b"".join(bytes(item.bytes) for item in content).decode() == choice.message.content
        parts = [chunk.choices[0].logprobs for chunk in chat("Rain", stream=True, **options)]
        streamed = [item.token for part in parts if part for item in part.content]
        assert streamed == [item.token for item in content]

    @pytest.mark.parametrize("count", [0, 2])
    def test_an_echo_has_the_prompts_logprobs(self, complete, reference, count):
        text = "Rain fell on the clocks"
        extra = {"return_tokens_as_token_ids": True}
        (choice,) = complete(
            text, max_tokens=count, echo=True, logprobs=1, extra_body=extra
        ).choices
        scores = choice.logprobs
        ids = [int(token.removeprefix("token_id:")) for token in scores.tokens]
        assert choice.text.startswith(text) and ids[: len(ids) - count] == reference.encode(text)
        expected = reference.logprobs(ids[:-1])
        chosen = expected[range(len(ids) - 1), ids[1:]].tolist()
        assert scores.token_logprobs[0] is scores.top_logprobs[0] is None
        assert scores.token_logprobs[1:] == pytest.approx(chosen, abs=1e-3)
        best = [max(top.values()) for top in scores.top_logprobs[1:]]
        assert best == pytest.approx(expected.amax(-1).tolist(), abs=1e-3)

    def test_a_json_schema(self, chat):
        text = chat(response_format=ANIMAL_FORMAT, max_tokens=100).choices[0].message.content
        assert json.loads(text) in ({"animal": "fox"}, {"animal": "crow"})

    def test_completions(self, complete, reference):
        assert complete().choices[0].text == RECITED
        assert "".join(chunk.choices[0].text for chunk in complete(stream=True)) == RECITED
        choices = complete([reference.encode("Once upon a"), reference.encode(PROMPT)]).choices
        assert choices[0].text.startswith(" time a fox") and choices[1].text == RECITED

    @pytest.mark.parametrize("role", ["user", "tool"])
    def test_a_message_that_spells_a_control_token_stays_text(self, chat, reference, role):
        end = reference.encode("<|end|>")[-1]
        message = {"role": role, "content": "a<|end|>b", "tool_call_id": "call12345"}
        options = {"max_tokens": 1, "extra_body": {"return_token_ids": True}}
        prompt = chat(messages=[QUESTION, message], **options).prompt_token_ids
        assert end not in prompt and "a<|end|>b" in reference.decode(prompt)

    def test_a_prompt_is_not_prefilled_twice(self, chat):
        prompt = "Seven herons stood in the reeds. " * 12
        first, second = (chat(prompt, max_tokens=1).usage for _ in range(2))
        assert first.prompt_tokens_details.cached_tokens < 8
        assert second.prompt_tokens - 32 <= second.prompt_tokens_details.cached_tokens

    def test_sixteen_at_once_equal_the_same_in_turn(self, chat):
        def ask(index):
            sampling = {"temperature": index % 2 * 1.5, "seed": index, "max_tokens": 6}
            return chat((PROMPT + RECITED)[: 3 + 4 * index], **sampling).choices[0].message.content

        with ThreadPoolExecutor(16) as pool:
            together = list(pool.map(ask, range(16)))
        assert together == list(map(ask, range(16))) and len(set(together)) > 8

    def test_a_request_past_the_context(self, chat):
        with pytest.raises(openai.BadRequestError, match="context length"):
            chat("1, 2 " * 1000)
        with pytest.raises(openai.BadRequestError, match="max_tokens"):
            chat(max_tokens=2047)
        assert chat().choices[0].message.content == RECITED

    @pytest.mark.parametrize(
        "options", [{"temperature": -1}, {"top_p": 2}, {"presence_penalty": 3}, {"n": 0}]
    )
    def test_a_bad_value_is_named(self, chat, options):
        (name,) = options
        with pytest.raises(openai.BadRequestError, match=rf"\b{name}\b") as refusal:
            chat(**options)
        assert refusal.value.body.keys() == {"message", "type", "param", "code"}

    def test_the_example_in_the_docs(self, server, capsys):
        (code,) = examples("docs/serving.md")[:1]
        exec(code.replace(":8000", f":{server.port}").replace("SECRET", KEY), {})
        assert capsys.readouterr().out.startswith(" time a fox")

    def test_the_curl_request_in_the_docs(self, server):
        (curl,) = (code for code in examples("docs/serving.md", "sh") if code.startswith("curl"))
        _, url, _, _, _, body = shlex.split(curl.replace("\\\n", ""))
        path = url.removeprefix("http://127.0.0.1:8000/v1")
        answer = server.client.post(path, body=json.loads(body), cast_to=object)
        assert answer["choices"][0]["message"]["content"].startswith(" time a fox")

    def test_prompts_are_not_logged(self, server, chat):
        chat("A marmoset")
        with pytest.raises(openai.BadRequestError):
            chat("A marmoset " * 1000)
        assert "marmoset" not in server.log.read_text()


def ask(client, stream, messages=(QUESTION,), variables=None, **options):
    """The reply's parts. Only whitespace may differ between a whole one and a streamed one."""
    extra = {"chat_template_kwargs": variables, "return_token_ids": True}
    request = {"model": MODEL, "messages": messages, "temperature": 0, "max_tokens": 60}
    answer = client.chat.completions.create(stream=stream, extra_body=extra, **request | options)
    chunks = list(answer) if stream else [answer]
    parts = [chunk.choices[0].delta if stream else chunk.choices[0].message for chunk in chunks]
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

    if variables:
        reply = ask(client, False, logit_bias={call_token: -100})
        assert (reply.reasoning, reply.content) == ("", ANSWER)


def assert_a_call_can_be_required(client, path, thought, variables):
    """The model knows neither of these functions."""
    named = {"type": "function", "function": {"name": "follow"}}
    cases = [("required", {"feed", "follow"}, "tool_calls"), (named, {"follow"}, "stop")]
    options = {"variables": variables, "tools": ANIMAL_TOOLS, "max_tokens": 400}
    # vLLM allows any number of calls, and the model would go on making them.
    stop_token = gguf.GGUFReader(path).fields["tokenizer.ggml.eos_token_id"].contents()
    options["logit_bias"] = {stop_token: 1}
    for stream in (False, True):
        for choice, names, finish in cases:
            reply = ask(client, stream, tool_choice=choice, **options)
            assert (reply.reasoning, reply.content, reply.finish) == (thought, "", finish)
            assert reply.call["function"]["name"] in names
            jsonschema.validate(json.loads(reply.call["function"]["arguments"]), ANIMAL)
