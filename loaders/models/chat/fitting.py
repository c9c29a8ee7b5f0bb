"""Rewrites a chat so that all of it reaches the prompt. What a template takes stays as it is."""

import re
from collections.abc import Callable, Mapping, Sequence, Set
from typing import Any, TypeAlias

from qpack.format_spec.base.errors import UsageError, warn
from qpack.loaders.models.tokenizer.escaping import Escaper
from qpack.loaders.models.tokenizer.interface import Tokenizer
from .messages import REASONING_FIELDS, Message, Part, Tool, read_messages, text_of, text_part
from .template import ChatTemplate
from .tool_messages import describe_tools, fit_calls_and_results, fit_tools

_Arrangement: TypeAlias = Callable[[list[Message]], list[Message]]
SYSTEM_ROLES = ("system", "developer")
_TURN_ROLES = ("user", "assistant")
# Each has probes of its own.
_MOST_ROLES = 32
_LABEL = re.compile(r"Message\d+Text")
_TAG = re.compile(r"<[^<>\s]+>")


def prepare_chat(
    tokenizer: Tokenizer,
    template: ChatTemplate,
    messages: Sequence[Mapping[str, Any]],
    tools: list[Tool],
    allowed: Set[str] = frozenset(),
) -> tuple[list[Message], list[Tool]]:
    """The messages and tools to render. All control tokens but the `allowed` ones are escaped."""
    reserved = tokenizer.reserved_spellings - allowed
    escape = Escaper.of(reserved).escape
    # Nor may a tool's result write the template's tags, such as </tool_response>.
    tags = tokenizer.added_spellings.intersection(_TAG.findall(template.text))
    escape_result = Escaper.of(reserved | tags).escape
    escaped = [
        escape_result(message) if message["role"] == "tool" else escape(message)
        for message in read_messages(messages)
    ]
    return _fit_chat(template, escaped, escape(tools))


def _fit_chat(
    template: ChatTemplate, messages: list[Message], tools: list[Tool]
) -> tuple[list[Message], list[Tool]]:
    if len({message["role"] for message in messages}) > _MOST_ROLES:
        raise UsageError(f"the messages have over {_MOST_ROLES} different roles")
    tools = fit_tools(template, tools)
    if tools and not template.shows_tools:
        messages = _with_instruction(messages, describe_tools(template, tools))
    messages = fit_calls_and_results(template, messages)
    messages = [_fit_role(template, message) for message in messages]
    arrange = _choose_arrangement(template, messages, tools)
    return [_fit_content(template, message) for message in arrange(messages)], tools


def _with_instruction(messages: list[Message], text: str) -> list[Message]:
    instruction = {"role": "system", "content": text}
    if messages[0]["role"] in SYSTEM_ROLES:
        return [_merged(messages[0], instruction), *messages[1:]]
    return [instruction, *messages]


def _fit_role(template: ChatTemplate, message: Message) -> Message:
    if message["role"] == "developer" and not template.knows_developer:
        return message | {"role": "system"}
    if message["role"] == "assistant" and template.needs_reasoning:
        return {"reasoning_content": ""} | message
    return message


def _fit_content(template: ChatTemplate, message: Message) -> Message:
    content = message["content"]
    if not (content and isinstance(content, str | list)):
        return message
    forms = template.content_forms(message["role"])
    is_shown = forms.string if isinstance(content, str) else forms.parts
    # A template may want fields in a part that no probe has, so one that shows none is let be.
    if is_shown or not (forms.string or forms.one_part):
        return message
    if thoughts := [part["thinking"] for part in _parts(content) if part["type"] == "thinking"]:
        message = message | dict.fromkeys(REASONING_FIELDS, "\n".join(thoughts))
    text = text_of(content)
    return message | {"content": text if forms.string else [text_part(text)]}


def _choose_arrangement(
    template: ChatTemplate, messages: list[Message], tools: list[Tool]
) -> _Arrangement:
    """The first in which the template takes the chat, and shows each of its system messages.

    That may depend on the whole chat: Mistral Nemo's shows none if a tool's result comes last. So
    the probe is this chat, with a label in place of each text.
    """
    if [message["role"] for message in messages] == ["user"]:
        return _as_given
    labelled = [_labelled(message, at) for at, message in enumerate(messages)]
    # Templates may leave out old turns on purpose, but no other role.
    expected = [
        at
        for at, message in enumerate(messages)
        if message["role"] not in _TURN_ROLES and message["content"]
    ]
    skipped: dict[_Arrangement, list[int]] = {}
    for arrange in _ARRANGEMENTS:
        probe = [_fit_content(template, message) for message in arrange(labelled)]
        if (text := template.probe(probe, tools)) is not None:
            shown = set(_LABEL.findall(text))
            skipped[arrange] = [at for at in expected if _label(at) not in shown]
            if not skipped[arrange]:
                return arrange
    if not skipped:
        # Rendering the chat itself then gives the template's own reason.
        return _as_given
    best = min(skipped, key=lambda arrange: len(skipped[arrange]))
    for role in sorted({messages[at]["role"] for at in skipped[best]}):
        if role not in (*SYSTEM_ROLES, "tool"):
            raise UsageError(f"the chat template has no place for messages whose role is {role!r}")
        warn(f"the chat template skips a message whose role is {role!r}")
    return best


def _label(position: int) -> str:
    return f"Message{position}Text"


def _labelled(message: Message, position: int) -> Message:
    content = message["content"]
    if isinstance(content, list):
        parts = [part | {part["type"]: _label(position)} for part in content]
        return message | {"content": parts}
    return message | {"content": _label(position)} if content else message


def _as_given(messages: list[Message]) -> list[Message]:
    return messages


def _neighbours_merged(messages: list[Message]) -> list[Message]:
    """For templates that want one system message, and then turns that alternate."""
    merged = messages[:1]
    for message in messages[1:]:
        last = merged[-1]
        are_system = last["role"] in SYSTEM_ROLES and message["role"] in SYSTEM_ROLES
        is_same_turn = last["role"] == message["role"] and last["role"] in _TURN_ROLES
        if are_system or (is_same_turn and "tool_calls" not in last):
            merged[-1] = _merged(last, message)
        else:
            merged.append(message)
    return merged


def _later_system_as_user(messages: list[Message]) -> list[Message]:
    first, *later = _neighbours_merged(messages)
    return [first, *_system_as_user(later)]


def _system_first(messages: list[Message]) -> list[Message]:
    ordered = sorted(messages, key=lambda message: message["role"] not in SYSTEM_ROLES)
    return _neighbours_merged(ordered)


def _system_as_user(messages: list[Message]) -> list[Message]:
    renamed = [
        message | {"role": "user"} if message["role"] in SYSTEM_ROLES else message
        for message in messages
    ]
    return _neighbours_merged(renamed)


def _system_in_first_turn(messages: list[Message]) -> list[Message]:
    return _system_as_user(_system_first(messages))


# From the least change to the most.
_ARRANGEMENTS: tuple[_Arrangement, ...] = (
    _as_given,
    _neighbours_merged,
    _later_system_as_user,
    _system_first,
    _system_as_user,
    _system_in_first_turn,
)


def _merged(first: Message, second: Message) -> Message:
    """One message that has both texts, with a blank line between them."""
    earlier = text_of(first["content"])
    later = second["content"]
    content: str | list[Part]
    if isinstance(later, list) and later[0]["type"] == "text":
        content = [later[0] | {"text": _paragraphs(earlier, later[0]["text"])}, *later[1:]]
    else:
        content = _paragraphs(earlier, text_of(later))
    return first | second | {"role": first["role"], "content": content}


def _paragraphs(*texts: str) -> str:
    return "\n\n".join(filter(None, texts))


def _parts(content: str | list[Part]) -> list[Part]:
    return [text_part(content)] if isinstance(content, str) else content
