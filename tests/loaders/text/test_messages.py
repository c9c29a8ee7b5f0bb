"""All that is in a chat reaches the prompt, whatever the template."""

import pytest

import qpack
from qpack.loaders.decoding.text.prompts import encode_prompt
from qpack.loaders.models.tokenizer.rendering import TemplateError
from tests.support.vocabularies import byte_level, own_tokenizer_of, tokenizer_of
from .chats import CONTEXT, needs_templates, published, template_names

ROLES = "{% for m in messages %}{{ m.role }}:{{ m.content }};{% endfor %}"
PARTS = (
    "{% for m in messages %}{% for part in m.content %}"
    "{% if part.type == 'text' %}{{ part.text }}{% endif %}{% endfor %};{% endfor %}"
)
PARAMETERS = {"type": "object", "properties": {"lake": {"type": "string"}}}
TOOLS = [{"type": "function", "function": {"name": "sounding", "parameters": PARAMETERS}}]


def say(role, content, **fields):
    return {"role": role, "content": content, **fields}


def parts(*texts):
    return [{"type": "text", "text": text} for text in texts]


def call(call_id, arguments):
    function = {"name": "sounding", "arguments": arguments}
    return {"id": call_id, "type": "function", "function": function}


def prompt_for(template, messages, **options):
    tokenizer = own_tokenizer_of(byte_level() | {"chat_template": template})
    return encode_prompt(tokenizer, messages, CONTEXT, **options).chat


# Each has the words Word1, Word2 and so on.
CHATS = [
    (2, [say("system", "Word1"), say("user", "Word2")]),
    (2, [say("developer", "Word1"), say("user", "Word2")]),
    (3, [say("system", "Word1"), say("developer", "Word2"), say("user", "Word3")]),
    (2, [say("user", "Word1"), say("user", "Word2")]),
    (
        4,
        [
            say("user", "Word1"),
            say("assistant", "Word2"),
            say("system", "Word3"),
            say("user", "Word4"),
        ],
    ),
    (
        6,
        [
            say("system", parts("Word1", "Word2")),
            say("user", parts("Word3", "Word4")),
            say("assistant", parts("Word5")),
            say("user", parts("Word6")),
        ],
    ),
]
CALLING = [
    say("system", "Word1"),
    say("user", "Word2"),
    say(
        "assistant",
        None,
        tool_calls=[call("a", '{"lake": "Word3"}'), call("b", '{"lake": "Word4"}')],
    ),
    say("tool", "Word5", tool_call_id="a"),
    say("tool", parts("Word6"), tool_call_id="b"),
]


@needs_templates
@pytest.mark.filterwarnings("ignore:qpack does not know how")
def test_no_published_template_loses_or_garbles_anything():
    faults = []
    for name in template_names():
        for count, messages in [*CHATS, (6, CALLING)]:
            tools = TOOLS if messages is CALLING else None
            try:
                text = encode_prompt(published(name), messages, CONTEXT, tools=tools).chat
            except qpack.QpackError as error:
                text = str(error)
            words = [f"Word{number + 1}" for number in range(count)]
            is_garbled = any(f"'text': '{word}" in text or f'\\"{word}' in text for word in words)
            is_told = not tools or text.count("sounding") >= 3
            if is_garbled or not is_told or not all(word in text for word in words):
                faults.append((name, [message["role"] for message in messages], text[-200:]))
    assert len(template_names()) > 70
    assert faults == []


@needs_templates
@pytest.mark.parametrize(
    "name", ["Qwen3.5-4B", "google-gemma-4-31B-it", "meta-llama-Llama-3.1-8B-Instruct", "GLM-4.6"]
)
def test_a_chat_that_the_template_takes_gets_the_tokens_of_transformers(name):
    ours = published(name)
    added = dict.fromkeys(ours.control_tokens().values(), 3)
    theirs = tokenizer_of(byte_level(added=added) | {"chat_template": ours.chat_template})
    tools = [{"type": "function", "function": TOOLS[0]["function"] | {"description": "Depth."}}]
    calling = say("assistant", "", tool_calls=[call("a", {"lake": "North"})])
    messages = [*CALLING[:2], calling, say("tool", "[1] < 2 <", tool_call_id="a")]
    expected = theirs.apply_chat_template(messages, tools, add_generation_prompt=True)
    assert encode_prompt(ours, messages, CONTEXT, tools=tools).ids == expected.input_ids


@pytest.mark.parametrize(
    "template, messages, expected",
    [
        (ROLES, [say("user", parts("a", "b"))], "user:a\nb;"),
        (ROLES, [say("developer", "a"), say("user", "b")], "system:a;user:b;"),
        (ROLES, [say("user", "a"), say("tool", {"b": "é"})], 'user:a;tool:{"b": "é"};'),
        (PARTS, [say("user", "a"), say("assistant", parts("b", "c"))], "a;bc;"),
        ("{{ messages[0].content[0].text }}", [say("user", parts("a", "b"))], "a\nb"),
        (
            ROLES.replace("messages", "messages if m.role != 'system'"),
            [say("system", "a"), say("user", "b"), say("assistant", "c"), say("user", "d")],
            "user:a\n\nb;assistant:c;user:d;",
        ),
    ],
)
def test_only_what_a_template_cannot_take_is_rewritten(template, messages, expected):
    assert prompt_for(template, messages) == expected


@pytest.mark.parametrize("printed", ["c.function.arguments", "c.function.arguments | tojson"])
@pytest.mark.parametrize("arguments", ['{"lake": "é"}', {"lake": "é"}])
def test_arguments_are_json_once(printed, arguments):
    template = "{% for m in messages %}{% for c in m.tool_calls %}{{ X }}{% endfor %}{% endfor %}"
    messages = [say("user", "a"), say("assistant", None, tool_calls=[call("a", arguments)])]
    assert prompt_for(template.replace("X", printed), messages) == '{"lake": "é"}'


@pytest.mark.parametrize(
    "message, cause",
    [
        (say("user", [{"type": "image_url", "image_url": {"url": "a.png"}}]), "'image_url'"),
        (say("tool", [{"type": "image"}]), "'image'"),
        (say("user", {"type": "input_audio"}), "'input_audio'"),
        (say("user", "a", images=["AAAA"]), "images"),
        (say("user", [{"text": "a"}]), "must have a type"),
        (say("assistant", "", tool_calls=[call("a", "{")]), "arguments of 'sounding'"),
        (say("assistant", "", tool_calls=[{"id": "a"}]), "tool_calls"),
    ],
)
def test_what_is_not_text_is_refused(message, cause):
    with pytest.raises(qpack.QpackError, match=cause):
        prompt_for(ROLES, [message])


def test_a_role_that_the_template_skips_is_named():
    template = ROLES.replace("messages", "messages if m.role == 'user'")
    with pytest.raises(qpack.QpackError, match="role is 'human'"):
        prompt_for(template, [say("human", "a"), say("user", "b")])
    with pytest.warns(qpack.QpackWarning, match="role is 'system'"):
        prompt_for("{{ messages[-1].content }}", [say("system", "a"), say("assistant", "b")])


def test_a_chat_may_have_32_roles():
    messages = [say(f"speaker{number}", "a") for number in range(33)]
    assert prompt_for(ROLES, messages[:32]).endswith("speaker31:a;")
    with pytest.raises(qpack.QpackError, match="over 32 different roles"):
        prompt_for(ROLES, messages)


def test_a_template_gets_its_arguments_and_gives_its_own_refusal():
    template = "{{ raise_exception(messages[0].content) if strict else 'fine' }}"
    assert prompt_for(template, [say("user", "a")]) == "fine"
    with pytest.raises(TemplateError, match=r"failed: a </s>$"):
        prompt_for(template, [say("user", "a </s>")], template_arguments={"strict": True})
    with pytest.raises(qpack.QpackError, match="tools are for a list of messages"):
        prompt_for(template, "a text", tools=TOOLS)
