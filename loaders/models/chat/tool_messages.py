"""Rewrites tools, calls and results for a template that would skip or refuse them as they are."""

import hashlib
from collections.abc import Mapping
from itertools import count

from .messages import REASONING_FIELDS, Message, Tool, json_text, text_of
from .samples import call_sample, implied_writer, write_hermes
from .template import QUESTION, ChatTemplate

_CALL_ID_LENGTH = 9


def fit_tools(template: ChatTemplate, tools: list[Tool]) -> list[Tool]:
    """Some templates fail on a function that leaves out what OpenAI makes optional."""
    if not tools or template.probe([QUESTION], tools) is not None:
        return tools
    return [tool | {"function": _with_optional_fields(tool["function"])} for tool in tools]


def _with_optional_fields(function: Tool) -> Tool:
    parameters = {"type": "object", "required": [], **(function.get("parameters") or {})}
    properties = parameters.get("properties")
    parameters["properties"] = {
        name: {**schema, "description": schema.get("description", "")}
        for name, schema in (properties.items() if isinstance(properties, Mapping) else ())
        if isinstance(schema, Mapping)
    }
    return function | {"description": function.get("description") or "", "parameters": parameters}


def describe_tools(template: ChatTemplate, tools: list[Tool]) -> str:
    """Text for the system message, where the template would not tell the model of its tools."""
    sample = call_sample(template, otherwise=write_hermes)
    assert sample
    functions = "\n".join(json_text(tool["function"]) for tool in tools)
    return (
        f"You may call these functions:\n{functions}\n\n"
        "To call one, write its name and its arguments in the form of this example, and then wait "
        f"for its result:\n{sample.reply.strip()}"
    )


def fit_calls_and_results(template: ChatTemplate, messages: list[Message]) -> list[Message]:
    if not any("tool_calls" in message or message["role"] == "tool" for message in messages):
        return messages
    if template.call_form:
        if not template.takes_any_call_id:
            messages = _with_short_ids(messages)
        if not template.shows_parallel_calls:
            messages = _one_call_at_a_time(messages)
    fitted = []
    for message in messages:
        if "tool_calls" in message:
            fitted += _fit_calls(template, message)
        elif message["role"] == "tool":
            fitted.append(_fit_result(template, message))
        else:
            fitted.append(message)
    return fitted


def _fit_calls(template: ChatTemplate, message: Message) -> list[Message]:
    text = text_of(message["content"])
    without_calls = {name: value for name, value in message.items() if name != "tool_calls"}
    if template.call_form is None:
        write = implied_writer(template) or write_hermes
        return [without_calls | {"content": f"{text}\n{write(message['tool_calls'])}".lstrip()}]
    if text and template.call_form.content_as_none:
        return [without_calls, template.call_form.apply(message)]
    if text and message.get("thinking") and not template.takes_calls_with_text_and_reasoning:
        reasoning = f"{message['thinking']}\n\n{text}"
        message = message | dict.fromkeys(REASONING_FIELDS, reasoning) | {"content": ""}
    return [template.call_form.apply(message)]


def _fit_result(template: ChatTemplate, message: Message) -> Message:
    content = message["content"]
    forms = template.content_forms("tool")
    if not (forms.string or forms.one_part):
        return {"role": "user", "content": f"<tool_response>\n{text_of(content)}\n</tool_response>"}
    if isinstance(content, str | list):
        return message
    if isinstance(content, Mapping) and template.shows_object_results:
        return message
    return message | {"content": text_of(content)}


def _with_short_ids(messages: list[Message]) -> list[Message]:
    """Calls and results that have no ids are paired in order."""
    call_numbers = count()
    result_numbers = count()
    rewritten = []
    for message in messages:
        if "tool_calls" in message:
            calls = [
                call | {"id": _short_id(call.get("id") or next(call_numbers))}
                for call in message["tool_calls"]
            ]
            message = message | {"tool_calls": calls}
        elif message["role"] == "tool":
            call_id = message.get("tool_call_id") or next(result_numbers)
            message = message | {"tool_call_id": _short_id(call_id)}
        rewritten.append(message)
    return rewritten


def _short_id(call_id: object) -> str:
    if isinstance(call_id, str) and len(call_id) == _CALL_ID_LENGTH:
        return call_id
    return hashlib.sha256(ascii(call_id).encode()).hexdigest()[:_CALL_ID_LENGTH]


def _one_call_at_a_time(messages: list[Message]) -> list[Message]:
    """Each call gets a message of its own, which its result follows."""
    rewritten: list[Message] = []
    rest = list(messages)
    while rest:
        message = rest.pop(0)
        if len(calls := message.get("tool_calls", ())) < 2:
            rewritten.append(message)
            continue
        results = []
        while rest and rest[0]["role"] == "tool":
            results.append(rest.pop(0))
        for call in calls:
            rewritten.append(message | {"tool_calls": [call]})
            message = {"role": "assistant", "content": ""}
            result_ids = [result.get("tool_call_id") for result in results]
            if call.get("id") in result_ids:
                rewritten.append(results.pop(result_ids.index(call.get("id"))))
            elif None in result_ids:
                rewritten.append(results.pop(result_ids.index(None)))
        rewritten += results
    return rewritten
