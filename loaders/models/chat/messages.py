"""Checks messages and tools in OpenAI's form, and gives them the form that most templates read."""

import json
from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias, TypeGuard

from qpack.format_spec.base.errors import UsageError

# These are JSON, and a template may read any field of theirs.
Message: TypeAlias = dict[str, Any]
Part: TypeAlias = dict[str, Any]
Call: TypeAlias = dict[str, Any]
Tool: TypeAlias = dict[str, Any]

REASONING_FIELDS = ("reasoning_content", "thinking", "reasoning")
# The types of the parts that are text, each with the field that has it.
_TEXT_FIELDS = {"text": "text", "input_text": "text", "output_text": "text", "refusal": "refusal"}
_MEDIA = ("image", "audio", "video", "file")
_MEDIA_FIELDS = ("images", "audio")


def read_messages(messages: Sequence[Mapping[str, Any]]) -> list[Message]:
    """A content is a string, a list of text and thinking parts, or other JSON as it was given.

    A call's arguments are a dict.
    """
    return [_read_message(message, f"messages[{at}]") for at, message in enumerate(messages)]


def _read_message(given: Mapping[str, Any], where: str) -> Message:
    # OpenAI's clients write absent fields as None, which templates print or fail on.
    message = {name: value for name, value in given.items() if value is not None}
    if not isinstance(message.get("role"), str):
        raise UsageError(f"{where} must have a role, such as 'user'")
    for name in _MEDIA_FIELDS:
        if message.get(name):
            raise UsageError(f"{where} has {name}, but qpack runs models only on text")
    message["content"] = _read_content(message, where)
    # Templates read a message's reasoning under either of these names.
    if names := [name for name in REASONING_FIELDS if name in message]:
        message.setdefault("thinking", message[names[0]])
        message.setdefault("reasoning_content", message[names[0]])
    # Templates take a message for a call if it has the field at all.
    calls = message.pop("tool_calls", [])
    if older_call := message.pop("function_call", None):
        calls = [older_call]
    if not _is_list(calls):
        raise UsageError(f"the tool_calls of {where} must be a list")
    if calls:
        message["tool_calls"] = [_read_call(call, where) for call in calls]
    if message["role"] == "function":
        message["role"] = "tool"
    return message


def _read_content(message: Message, where: str) -> object:
    content = message.get("content", message.get("refusal", ""))
    if isinstance(content, Mapping) and _is_part(content):
        content = [content]
    if not _is_list(content):
        return content
    # A tool's result may be any JSON.
    if message["role"] == "tool" and not any(map(_is_part, content)):
        return json_text(content)
    return [_read_part(part, where) for part in content] or ""


def _is_part(part: object) -> bool:
    if not isinstance(part, Mapping):
        return False
    kind = str(part.get("type"))
    return _TEXT_FIELDS.get(kind) in part or kind.removeprefix("input_").startswith(_MEDIA)


def _read_part(part: object, where: str) -> Part:
    if isinstance(part, str):
        return text_part(part)
    if not (isinstance(part, Mapping) and isinstance(kind := part.get("type"), str)):
        raise UsageError(f"each part of the content of {where} must have a type, such as 'text'")
    if kind != "thinking" and kind not in _TEXT_FIELDS:
        raise UsageError(f"{where} has a part of type {kind!r}, but qpack runs models only on text")
    field = _TEXT_FIELDS.get(kind, kind)
    if not isinstance(part.get(field), str):
        raise UsageError(f"a part of the content of {where} must have a string as its {field!r}")
    return dict(part) if kind == "thinking" else {**part, **text_part(part[field])}


def _read_call(given: object, where: str) -> Call:
    call = _with_function(given, f"each of the tool_calls of {where}")
    arguments = call["function"].get("arguments") or {}
    failure = f"the arguments of {call['function']['name']!r} in {where} must be a JSON object"
    if isinstance(arguments, str):
        try:
            arguments = json.loads(arguments)
        except (ValueError, RecursionError) as error:
            raise UsageError(f"{failure}: {error}") from None
    if not isinstance(arguments, Mapping):
        raise UsageError(failure)
    call["function"]["arguments"] = dict(arguments)
    return call


def read_tools(tools: object) -> list[Tool]:
    if tools is None:
        return []
    if not _is_list(tools):
        raise UsageError("tools must be a list of functions, in OpenAI's form")
    checked = [_with_function(tool, "each of the tools") for tool in tools]
    for tool in checked:
        function = tool["function"]
        if not isinstance(function.get("parameters") or {}, Mapping):
            raise UsageError(f"the parameters of {function['name']!r} must be a JSON schema")
    return checked


def _with_function(given: object, what: str) -> dict[str, Any]:
    """A tool or a call, which may also be given as its function alone."""
    entry = dict(given) if isinstance(given, Mapping) else {}
    if "function" not in entry:
        outer = {name: entry.pop(name) for name in ("id", "type") if name in entry}
        entry = {"type": "function", **outer, "function": entry}
    function = entry["function"]
    name = function.get("name") if isinstance(function, Mapping) else None
    if entry.setdefault("type", "function") != "function" or not (name and isinstance(name, str)):
        raise UsageError(f"{what} must be like {{'type': 'function', 'function': {{'name': ...}}}}")
    return entry | {"function": dict(function)}


def _is_list(value: object) -> TypeGuard[Sequence[Any]]:
    return isinstance(value, list | tuple)


def text_part(text: str) -> Part:
    return {"type": "text", "text": text}


def text_of(content: object) -> str:
    """A content as one string. Parts get a line each, as in llama.cpp and vLLM."""
    if isinstance(content, str):
        return content
    if isinstance(content, list):
        return "\n".join(part["text"] for part in content if part["type"] == "text")
    return json_text(content)


def json_text(value: object) -> str:
    try:
        return json.dumps(value, ensure_ascii=False)
    except (TypeError, ValueError) as error:
        raise UsageError(
            f"messages may hold only text, numbers, lists and dicts: {error}"
        ) from None
