"""Tool calls are read from replies in each family's syntax, and given back in the next prompt."""

import json
import subprocess
import sys

import jsonschema
import pytest

import qpack
from qpack.loaders.decoding.text.prompts import encode_prompt
from qpack.loaders.models.chat.samples import call_sample
from qpack.loaders.models.chat.template import ChatTemplate
from tests.loaders.vllm.reciting import ARGUMENTS, FAMILIES, NAME, THOUGHT, TOOLS, write_reciter
from .chats import CONTEXT, QUESTION, finished, needs_templates, published, reciting

pytestmark = [needs_templates, pytest.mark.torch]

PLACE = {"type": "object", "properties": {"x": {"type": "number"}}, "required": ["x"]}
PROPERTIES = {
    "code": {"type": "string"},
    "digits": {"type": "string"},
    "count": {"type": "integer"},
    "is_on": {"type": "boolean"},
    "names": {"type": "array", "items": {"type": "string"}},
    "place": {"$ref": "#/$defs/Place"},
}
PARAMETERS = {"type": "object", "properties": PROPERTIES, "$defs": {"Place": PLACE}}
AWKWARD_TOOLS = [
    {"type": "function", "function": {"name": "edit", "description": "", "parameters": PARAMETERS}},
    {"type": "function", "function": {"name": "stop_now", "description": ""}},
]
AWKWARD = {
    "code": '  if a < b:\n    print({c: "東京"}, \\n)',
    "digits": "12",
    "count": 3,
    "is_on": True,
    "names": ["a", "1"],
    "place": {"x": 1.5},
}
OTHERS = [
    "deepseek-ai-DeepSeek-V3.2",
    "deepseek-ai-DeepSeek-V4",
    "GLM-4.7-Flash",
    "ibm-granite-granite-4.0",
    "Kimi-K2-Instruct",
    "MiniMax-M2",
    "ByteDance-Seed-OSS",
    "mistralai-Ministral-3-14B-Reasoning-2512",
    "Mistral-Small-3.2-24B-Instruct-2506",
    "openai-gpt-oss-120b",
    "thinkingmachines-Inkling-2-Small",
    "LFM3",
]


def calls_of(reply):
    functions = [call["function"] for call in reply.tool_calls]
    return [(function["name"], json.loads(function["arguments"])) for function in functions]


def asked(name, *markers, tools=TOOLS, **options):
    tokenizer = published(name, *markers)
    return tokenizer, encode_prompt(tokenizer, [QUESTION], CONTEXT, tools=tools, **options)


@pytest.mark.parametrize("name", FAMILIES)
def test_a_model_calls_and_is_told_the_result(tmp_path, name):
    family = FAMILIES[name]
    write_reciter(tmp_path / "model.gguf", family)
    with qpack.LLM(tmp_path / "model.gguf", "cpu") as llm:
        options = {"tools": TOOLS, "chat_template_kwargs": family.variables, "do_sample": False}
        reply = llm.generate([QUESTION], 60, **options)
        assert (reply.reasoning, reply.text) == (THOUGHT if family.thinking else "", "")
        assert calls_of(reply) == [(NAME, ARGUMENTS)]
        result = {"role": "tool", "tool_call_id": reply.tool_calls[0]["id"], "content": "At nine"}
        messages = [QUESTION, json.loads(json.dumps(reply.message)), result]
        text = encode_prompt(llm.tokenizer, messages, CONTEXT, tools=TOOLS).chat
    assert "The next ferry." in text and "Oban" in text and "At nine" in text


@pytest.mark.parametrize("name", FAMILIES)
def test_a_call_that_is_cut_off_is_whole_or_stays_text(name):
    family = FAMILIES[name]
    tokenizer, prompt = asked(family.template, "<|tool_call|>", think=False)
    ids = tokenizer.encode(family.call)
    for length in [*range(1, len(ids), 3), len(ids)]:
        reply = finished(tokenizer, prompt, iter(ids[:length]))
        said = tokenizer.decode(ids[:length], skip_special_tokens=False)
        if reply.tool_calls:
            assert calls_of(reply) == [(NAME, ARGUMENTS)]
        else:
            assert reply.text == said
    assert reply.tool_calls


@pytest.mark.parametrize("name", [*(family.template for family in FAMILIES.values()), *OTHERS])
def test_awkward_arguments_come_back_as_the_template_wrote_them(monkeypatch, name):
    tokenizer, prompt = asked(name, tools=AWKWARD_TOOLS, think=False)
    monkeypatch.setattr("qpack.loaders.models.chat.samples._ARGUMENTS", AWKWARD)
    said = call_sample(ChatTemplate.of(tokenizer, {}, True)).reply.replace("get_weather", "edit")
    closing = "</think>" if prompt.chat.rstrip().endswith("<think>") else ""
    assert calls_of(finished(tokenizer, prompt, closing + said)) == [("edit", AWKWARD)]


def test_text_and_calls_stream_in_order_and_a_malformed_call_stays():
    good = FAMILIES["Qwen2.5"].call
    bad = "<tool_call>{name: 1}</tool_call>"
    quoting = good.replace("Oban", "</tool_call>")
    reply = reciting(
        *asked("Qwen-Qwen2.5-7B-Instruct"), f"a <b\n{good}\n{quoting}\n{bad}\n{good} c"
    )
    arrivals = [(len(reply.tokens), event) for event in reply.events()]
    shown = "".join("#" if isinstance(event, dict) else event.text for _, event in arrivals)
    assert shown == f"a <b##{bad}#c"
    first_call = next(count for count, event in arrivals if isinstance(event, dict))
    assert (arrivals[0][0], first_call) == (1, len(f"a <b\n{good}"))
    assert calls_of(reply)[1][1]["port"] == "</tool_call>"
    assert len({call["id"] for call in reply.tool_calls}) == 3


@pytest.mark.parametrize(
    "name, said",
    [
        ("Qwen3-Coder", FAMILIES["Qwen3-Coder"].call.replace("Oban\n</parameter>", "Oban")),
        ("GLM-4.6", FAMILIES["GLM"].call.replace("<arg_value>3", "3")),
        ("meta-llama-Llama-3.1-8B-Instruct", '{"name": "Ann", "parameters": {}}'),
        ("meta-llama-Llama-3.1-8B-Instruct", f"Like this: {FAMILIES['Llama 3'].call}"),
        ("LFM2.5-Instruct", f"<|tool_call_start|>[{NAME}(port=open('a'))]<|tool_call_end|>"),
    ],
)
def test_what_is_no_sound_call_stays_text(name, said):
    reply = finished(*asked(name), said)
    assert (reply.text, reply.tool_calls) == (said, [])


@pytest.mark.parametrize(
    "name, said, count",
    [
        (
            "LFM2.5-Instruct",
            "<|tool_call_start|>[F(port='Oban'), F(port=\"Oban\")]<|tool_call_end|>",
            2,
        ),
        (
            "NVIDIA-Nemotron-Nano-v2",
            '</think><TOOLCALL>[{"name": "F", "arguments": {"port": "Oban"}}]</TOOLCALL>',
            1,
        ),
        ("unsloth-mistral-Devstral-Small-2507", '[TOOL_CALLS]F[ARGS]{"port": "Oban"}' * 2, 2),
        ("google-gemma-2-2b-it", '<tool_call>{"name": "F", "arguments": {"port": "Oban"}}', 1),
        (
            "openai-gpt-oss-120b",
            ' to=functions.F<|channel|>commentary<|message|>{"port":"Oban"}',
            1,
        ),
        (
            "openai-gpt-oss-120b",
            "<|channel|>analysis<|message|>a<|end|><|start|>assistant<|channel|>commentary "
            'to=functions.F <|constrain|>json<|message|>{"port":"Oban"}',
            1,
        ),
    ],
)
def test_other_ways_to_write_a_call(name, said, count):
    reply = finished(*asked(name), said.replace("F", NAME))
    assert (reply.text, calls_of(reply)) == ("", [(NAME, {"port": "Oban"})] * count)


def test_gpt_oss_takes_back_a_call_that_came_with_text_and_reasoning():
    tokenizer = published("openai-gpt-oss-120b")
    call = {"name": NAME, "arguments": ARGUMENTS}
    said = {"role": "assistant", "content": "Word1", "reasoning": "Word2", "tool_calls": [call]}
    text = encode_prompt(tokenizer, [QUESTION, said], CONTEXT, tools=TOOLS).chat
    assert "Word1" in text and "Word2" in text


def test_a_syntax_that_is_unknown_is_named():
    with pytest.warns(qpack.QpackWarning, match="they stay text"):
        assert asked("Kimi-K3")[1].call_format is None


def test_a_required_call_is_json_that_is_held_to_a_schema():
    tokenizer, prompt = asked("Qwen3.5-4B", tools=AWKWARD_TOOLS)
    call = {"name": "edit", "arguments": AWKWARD}
    forced, schema = prompt.requiring_call()
    is_valid = jsonschema.Draft202012Validator(schema).is_valid
    assert is_valid(call) and is_valid({"name": "stop_now", "arguments": {}})
    assert not is_valid({"name": "edit", "arguments": {"place": {}}})
    assert not jsonschema.Draft202012Validator(prompt.requiring_call("stop_now")[1]).is_valid(call)
    reply = finished(tokenizer, forced, f"a</think>\n\n{json.dumps(call)}")
    assert (reply.reasoning, reply.text, calls_of(reply)) == ("a", "", [("edit", AWKWARD)])
    with pytest.raises(qpack.QpackError, match="no tool is named 'other'"):
        prompt.requiring_call("other")


def test_a_model_is_made_to_call_after_its_reasoning(tmp_path):
    write_reciter(tmp_path / "model.gguf", FAMILIES["Qwen3"])
    place = PLACE | {"properties": {"x": {"const": 1}}, "additionalProperties": False}
    parameters = {"properties": {"place": PROPERTIES["place"]}, "$defs": {"Place": place}}
    parameters |= {"required": ["place"], "additionalProperties": False}
    tools = [*TOOLS, {"name": "go", "parameters": parameters}]
    with qpack.LLM(tmp_path / "model.gguf", "cpu") as llm:
        prompt = encode_prompt(llm.tokenizer, [QUESTION], llm.context, tools=tools)
        forced, schema = prompt.requiring_call("go")
        reply = llm.generate(forced, 200, schema=schema, do_sample=False)
    assert (reply.reasoning, reply.text) == (THOUGHT, "")
    assert calls_of(reply) == [("go", {"place": {"x": 1}})]


@pytest.mark.parametrize(
    "absent, said", [("torch", ""), ("transformers", "install qpack's `server` extra")]
)
def test_the_parser_needs_transformers_but_no_torch(absent, said):
    code = (
        f"import sys; sys.modules['{absent}'] = None\n"
        "from qpack.loaders.decoding.text.tool_calls import response_parser; response_parser()"
    )
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert said in done.stderr if said else done.stderr == ""
