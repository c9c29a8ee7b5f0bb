"""`ChatTemplate`: renders a template, and finds what it can take by rendering probes."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime
from functools import cached_property, lru_cache
from itertools import product
from typing import Any

from qpack.loaders.models.tokenizer.interface import Tokenizer
from qpack.loaders.models.tokenizer.rendering import (
    TemplateError,
    TemplateKilledError,
    chat_template_of,
    render_template,
)
from .messages import Call, Message, Tool, json_text, text_part

QUESTION = {"role": "user", "content": "Will it rain in Paris?"}
FUNCTION_NAME = "get_weather"
# Mistral's templates insist on ids of nine letters or digits.
CALL_ID = "call12345"
_PROPERTIES = {
    "city": {"type": "string", "description": "The city."},
    "days": {"type": "integer", "description": "How far ahead."},
}
_PARAMETERS = {"type": "object", "properties": _PROPERTIES, "required": list(_PROPERTIES)}
_FUNCTION = {"name": FUNCTION_NAME, "description": "Get a forecast.", "parameters": _PARAMETERS}
TOOLS = [{"type": "function", "function": _FUNCTION}]

# Words to look for in what a probe renders.
_FIRST = "Aardvark"
_SECOND = "Bandicoot"
_UNREAD = "Capybara"


@dataclass(frozen=True)
class ContentForms:
    """The forms of one role's content whose text a template shows."""

    string: bool
    one_part: bool
    parts: bool


@dataclass(frozen=True)
class CallForm:
    """How a template wants the assistant's calls."""

    arguments_as_string: bool = False
    content_as_none: bool = False

    def apply(self, message: Message) -> Message:
        calls = message["tool_calls"]
        if self.arguments_as_string:
            calls = [_with_string_arguments(call) for call in calls]
        content = None if self.content_as_none else message["content"]
        return message | {"content": content, "tool_calls": calls}


def _with_string_arguments(call: Call) -> Call:
    function = call["function"]
    return call | {"function": function | {"arguments": json_text(function["arguments"])}}


def sample_call(arguments: Mapping[str, object], call_id: str = CALL_ID) -> Call:
    function = {"name": FUNCTION_NAME, "arguments": arguments}
    return {"id": call_id, "type": "function", "function": function}


class ChatTemplate:
    """Jinja `text` with its `variables`. Each probe is rendered once, when it is first needed."""

    def __init__(self, text: str, variables: Mapping[str, Any]) -> None:
        self.text = text
        self._variables = {"add_generation_prompt": True, **variables}
        # A server's clients may make up any number of roles.
        self.content_forms = lru_cache(maxsize=64)(self._probe_content_forms)

    @staticmethod
    def of(tokenizer: Tokenizer, variables: Mapping[str, Any], has_tools: bool) -> "ChatTemplate":
        text = chat_template_of(tokenizer, has_tools)
        return ChatTemplate.cached(text, {**tokenizer.special_tokens, **variables})

    @staticmethod
    def cached(text: str, variables: Mapping[str, Any]) -> "ChatTemplate":
        return _cached(text, json_text(dict(variables)))

    def render(
        self, messages: Sequence[Message], tools: Sequence[Tool] = (), **more: object
    ) -> str:
        """The text of transformers' `apply_chat_template`, up to the start of the reply."""
        variables = self.variables_for(tools) | self._variables | more
        return render_template(self.text, variables | {"messages": messages})

    def variables_for(self, tools: Sequence[Tool]) -> dict[str, Any]:
        return _tool_variables(tools) if self._needs_tool_variables else {"tools": tools or None}

    def probe(self, messages: Sequence[Message], tools: Sequence[Tool] = ()) -> str | None:
        """What the template writes for this chat, or None if it refuses it."""
        return self._try(self.variables_for(tools) | {"messages": messages})

    def _try(self, variables: Mapping[str, Any]) -> str | None:
        try:
            return render_template(self.text, {**self._variables, **variables})
        except TemplateKilledError:
            raise
        except TemplateError:
            return None

    @cached_property
    def _needs_tool_variables(self) -> bool:
        """Templates that were written for tools alone fail without these, even if there is none."""
        chat = {"messages": [QUESTION]}
        return self._try(chat) is None and self._try(chat | _tool_variables([])) is not None

    def _probe_content_forms(self, role: str) -> ContentForms:
        # A template that prints a list as it is also prints the field that none reads.
        first = text_part(_FIRST) | {"unread": _UNREAD}
        return ContentForms(
            string=self._shows_content(role, _FIRST, _FIRST),
            one_part=self._shows_content(role, [first], _FIRST),
            parts=self._shows_content(role, [first, text_part(_SECOND)], _FIRST, _SECOND),
        )

    def _shows_content(self, role: str, content: object, *words: str) -> bool:
        text = self.probe(self._chat_with(role, content)) or ""
        return all(word in text for word in words) and _UNREAD not in text

    def _chat_with(self, role: str, content: object) -> list[Message]:
        message = {"role": role, "content": content}
        if role == "user":
            return [message]
        if role == "assistant":
            return [self._question, message | {"reasoning_content": ""}, self._question]
        if role == "tool":
            return [self._question, self.calling([sample_call({})]), _result(content)]
        return [message, self._question]

    @cached_property
    def _question(self) -> Message:
        forms = self.content_forms("user")
        if forms.one_part and not forms.string:
            return QUESTION | {"content": [text_part(QUESTION["content"])]}
        return QUESTION

    @cached_property
    def knows_developer(self) -> bool:
        """Whether it does more with that role than it does with one that it has never heard of."""
        known = self.probe(self._chat_with("developer", _FIRST)) or ""
        unknown = self.probe(self._chat_with("stranger", _FIRST)) or ""
        return _FIRST in known and known.lower() != unknown.lower().replace("stranger", "developer")

    @cached_property
    def needs_reasoning(self) -> bool:
        """Whether it refuses an assistant's message that has no field for reasoning."""
        bare = [self._question, {"role": "assistant", "content": _FIRST}, self._question]
        if self.probe(bare) is not None:
            return False
        return self.probe(self._chat_with("assistant", _FIRST)) is not None

    def reply(self, content: object) -> Message:
        """An assistant's message, for a probe."""
        message = {"role": "assistant", "content": content}
        return message | {"reasoning_content": ""} if self.needs_reasoning else message

    def calling(self, calls: list[Call], form: CallForm | None = None) -> Message:
        form = form or self.call_form or CallForm()
        return form.apply(self.reply("") | {"tool_calls": calls})

    def _probe_reply(self, message: Message) -> str | None:
        """With a generation prompt, some templates take a last reply for the start of the next."""
        chat = {"messages": [self._question, message], "add_generation_prompt": False}
        return self._try(self.variables_for(TOOLS) | chat)

    @cached_property
    def shows_tools(self) -> bool:
        return FUNCTION_NAME in (self.probe([self._question], TOOLS) or "")

    @cached_property
    def call_form(self) -> CallForm | None:
        """None if it does not show calls in any form."""
        calls = [sample_call({"city": _FIRST})]
        for content_as_none, arguments_as_string in product((False, True), repeat=2):
            form = CallForm(arguments_as_string, content_as_none)
            text = self._probe_reply(self.calling(calls, form)) or ""
            # These are Python's repr of a dict, and JSON that has been encoded twice.
            is_garbled = f"'city': '{_FIRST}'" in text or f'\\"{_FIRST}\\"' in text
            if _FIRST in text and not is_garbled:
                return form
        return None

    @cached_property
    def shows_parallel_calls(self) -> bool:
        calls = [sample_call({"city": _FIRST}), sample_call({"city": _SECOND}, "call67890")]
        text = self._probe_reply(self.calling(calls)) or ""
        return _FIRST in text and _SECOND in text

    @cached_property
    def takes_any_call_id(self) -> bool:
        calling = self.calling([sample_call({}, "call_1")])
        return self.probe([self._question, calling, _result("", "call_1")], TOOLS) is not None

    @cached_property
    def takes_calls_with_text_and_reasoning(self) -> bool:
        fields = {"content": _FIRST, "thinking": _SECOND, "reasoning_content": _SECOND}
        calling = self.calling([sample_call({})]) | fields
        return self._probe_reply(calling) is not None

    @cached_property
    def shows_object_results(self) -> bool:
        text = self.probe(self._chat_with("tool", {"city": _FIRST})) or ""
        return _FIRST in text and f"'{_FIRST}'" not in text


@lru_cache(maxsize=32)
def _cached(text: str, variables_as_json: str) -> ChatTemplate:
    return ChatTemplate(text, json.loads(variables_as_json))


def _tool_variables(tools: Sequence[Tool]) -> dict[str, Any]:
    """The last two are FireFunction's, as llama.cpp gives them."""
    functions = json.dumps(tools, indent=2, ensure_ascii=False) if tools else ""
    return {"tools": tools, "functions": functions, "datetime": f"{datetime.now():%b %d %Y}"}


def _result(content: object, call_id: str = CALL_ID) -> Message:
    return {"role": "tool", "tool_call_id": call_id, "name": FUNCTION_NAME, "content": content}
