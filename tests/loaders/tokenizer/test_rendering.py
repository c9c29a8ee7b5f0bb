"""Chat templates render to the text that transformers gives, without it."""

import jinja2
import pytest

from qpack.loaders.models.chat.messages import read_messages
from qpack.loaders.models.chat.template import ChatTemplate
from qpack.loaders.models.tokenizer.rendering import TemplateError, render_template
from tests.support.inputs import VOCABULARIES, missing
from tests.support.vocabularies import byte_level, own_tokenizer_of, tokenizer_of

QUESTION = {"role": "user", "content": " Is it <b>warm</b> in Zürich?\n"}
CALL = {"name": "weather", "arguments": {"city": "Zürich", "days": 2}}
PARAMETERS = {"type": "object", "properties": {"city": {"type": "string", "description": "<it>"}}}
TOOL = {"name": "weather", "description": "Today's", "parameters": PARAMETERS}
CALLING = [
    QUESTION,
    {
        "role": "assistant",
        "content": "",
        "tool_calls": [{"id": "call12345", "type": "function", "function": CALL}],
    },
    {"role": "tool", "tool_call_id": "call12345", "name": "weather", "content": "20"},
]
CHATS = [
    ([QUESTION], {}),
    ([{"role": "system", "content": "Be brief."}, QUESTION], {"enable_thinking": False}),
    ([QUESTION, {"role": "assistant", "content": "Yes", "reasoning": "Hm"}, QUESTION], {}),
    (CALLING, {"tools": [{"type": "function", "function": TOOL}]}),
]


def text_or_none(render, *arguments, **options):
    try:
        return render(*arguments, **options)
    except (jinja2.TemplateError, TypeError, ValueError):
        return None


@pytest.mark.skipif(not VOCABULARIES.is_dir(), reason=missing("llama.cpp's templates"))
def test_published_templates_give_the_text_of_transformers():
    rendered = 0
    for path in sorted(VOCABULARIES.glob("templates/*.jinja")):
        # The time of day could change between the two renderings.
        template = path.read_text().replace("%H", "").replace("%M", "").replace("%S", "")
        keys = byte_level(add_bos_token=True) | {"chat_template": template}
        ours = own_tokenizer_of(keys)
        apply = tokenizer_of(keys).apply_chat_template
        for messages, variables in CHATS:
            options = {"tokenize": False, "add_generation_prompt": True, **variables}
            expected = text_or_none(apply, messages, **options)
            # Some templates that transformers fails on are rendered all the same.
            if expected is not None:
                template = ChatTemplate.of(ours, variables, has_tools=False)
                assert template.render(read_messages(messages)) == expected, path.name
                rendered += 1
    assert rendered > 200


def test_a_generation_block_and_loop_controls_render():
    template = (
        "{% for n in [1, 2, 3] %}{% if n == 3 %}{% break %}{% endif %}"
        "{% generation %}{{ dict(n=n)|tojson }}{% endgeneration %}{% endfor %}"
    )
    assert render_template(template, {}) == '{"n": 1}{"n": 2}'


@pytest.mark.parametrize(
    "template",
    [
        "{{ messages.append(1) }}",
        "{{ dict.update(messages[0], role=1) }}",
        "{{ messages.__class__.__mro__ }}",
        "{{ namespace(__html__=1) }}",
        "{% set state = namespace() %}{% set state._hidden = 1 %}",
    ],
)
def test_a_template_changes_nothing_and_sees_nothing_private(template):
    with pytest.raises(TemplateError, match=r"unsafe|private|no attribute"):
        render_template(template, {"messages": [QUESTION]})
