import jinja2
import pytest

from qpack.loaders.models.tokenizer.templates import fit_template
from qpack.loaders.models.tokenizer.wrapped import WrappedTokenizer
from tests.support.vocabularies import byte_level, tokenizer_of

CHAT = [
    {"role": "system", "content": "S"},
    {"role": "user", "content": " U"},
    {"role": "assistant", "content": "A"},
    {"role": "user", "content": "V"},
]


def rendered(template, adds_bos=False, messages=CHAT):
    tokenizer = tokenizer_of(byte_level(add_bos_token=adds_bos) | {"chat_template": template})
    return tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True)


@pytest.mark.parametrize(
    "template",
    [
        "{{ messages[0].content }}\n",
        "  {% for m in messages %}\n{{ m.content }}\n  {% endfor %}\n",
        "\n{{ messages[0].content }}",
        "{{- bos_token }}{{ messages[0].content }}",
        "<s>{{ messages[0].content }}",
        "{% for m in messages %}{{ '<s>' + m.content }}{% endfor %}",
        "{% for m in messages %}{{ m.content + bos_token }}{% endfor %}\n  ",
        "{% if messages[0].role == 'system' %}{{ bos_token }}{% endif %}x\n\n",
        "{# no bos_token #}{% macro f() %}{{ x }}{% endmacro %}{% set x = 3 %}{{ f() }}\n",
    ],
)
@pytest.mark.parametrize("messages", [CHAT, CHAT[1:]], ids=["system", "user"])
def test_a_prompt_starts_with_one_bos_and_is_otherwise_the_same(template, messages):
    plain = rendered(template, False, messages)
    assert rendered(template, True, messages) == "<s>" + plain.removeprefix("<s>")


@pytest.mark.parametrize("adds_bos", [False, True])
@pytest.mark.parametrize("template", ["{{ bos_token }}x", "{{ messages[0].content }}"])
def test_a_users_template_is_treated_as_the_files(template, adds_bos):
    tokenizer = tokenizer_of(byte_level(add_bos_token=adds_bos))
    settings = {"bos_token_id": 0, "eos_token_id": [1, 2]}
    tokenizer.chat_template = fit_template(template, WrappedTokenizer(tokenizer), settings)
    assert tokenizer.apply_chat_template(CHAT, tokenize=False) == rendered(template, adds_bos)


def test_a_template_that_needs_nothing_is_the_files_own():
    for template, adds_bos in [("{{ bos_token }}x", True), ("{{ messages }}", False)]:
        keys = byte_level(add_bos_token=adds_bos) | {"chat_template": template}
        assert tokenizer_of(keys).chat_template == template


def test_every_template_of_a_file_gets_the_bos():
    templates = {"chat_template": "{{ 1 }}", "chat_template.tool_use": "{{ 2 }}"}
    tokenizer = tokenizer_of(byte_level(add_bos_token=True) | templates)
    assert tokenizer.apply_chat_template(CHAT, chat_template="tool_use", tokenize=False) == "<s>2"


@pytest.mark.parametrize(
    ("name", "expected"),
    {
        "chatml": "<|im_start|>system\nS<|im_end|>\n<|im_start|>user\n U<|im_end|>\n<|im_start|>"
        "assistant\nA<|im_end|>\n<|im_start|>user\nV<|im_end|>\n<|im_start|>assistant\n",
        "llama3": "<|start_header_id|>system<|end_header_id|>\n\nS<|eot_id|>"
        "<|start_header_id|>user<|end_header_id|>\n\nU<|eot_id|>"
        "<|start_header_id|>assistant<|end_header_id|>\n\nA<|eot_id|>"
        "<|start_header_id|>user<|end_header_id|>\n\nV<|eot_id|>"
        "<|start_header_id|>assistant<|end_header_id|>\n\n",
        "gemma": "<start_of_turn>user\nS\n\nU<end_of_turn>\n<start_of_turn>model\nA<end_of_turn>\n"
        "<start_of_turn>user\nV<end_of_turn>\n<start_of_turn>model\n",
        "mistral-v7-tekken": "[SYSTEM_PROMPT]S[/SYSTEM_PROMPT][INST] U[/INST]A</s>[INST]V[/INST]",
    }.items(),
    ids=lambda value: value[:17],
)
def test_a_name_stands_for_its_format(name, expected):
    assert (rendered(name), rendered(name, adds_bos=True)) == (expected, f"<s>{expected}")


def test_an_unknown_name_fails_a_chat_but_not_the_load():
    tokenizer = tokenizer_of(byte_level() | {"chat_template": 'my "format"'})
    with pytest.raises(jinja2.TemplateError, match="only the name 'my \"format\"'"):
        tokenizer.apply_chat_template(CHAT)


def test_a_blank_template_is_none():
    assert tokenizer_of(byte_level() | {"chat_template": " "}).chat_template is None
