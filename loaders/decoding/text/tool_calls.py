"""Takes the tool calls out of an answer while it streams."""

import ast
import json
import logging
import secrets
import string
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache
from importlib import import_module
from typing import Any, Literal, TypedDict

from qpack.format_spec.base.errors import UsageError
from qpack.loaders.models.chat.messages import Tool
from .call_syntaxes import CallSyntax
from .text_stream import unsure_from

# Mistral's templates take no other length.
_ID_LENGTH = 9
_JSON_CONSTANTS = {"true": True, "false": False, "null": None}


class Function(TypedDict):
    name: str
    # A JSON object.
    arguments: str


class ToolCall(TypedDict):
    id: str
    type: Literal["function"]
    function: Function


@dataclass(frozen=True)
class CallFormat:
    """How a reply calls the `tools`. `controls` are the control tokens that are part of a call."""

    syntax: CallSyntax
    tools: Sequence[Tool]
    controls: Mapping[int, str] = field(default_factory=dict)


@cache
def response_parser() -> Callable[..., dict[str, Any]]:
    """transformers' `parse_response`. It needs no torch, but takes a second to import."""

    def is_not_about_torch(record: logging.LogRecord) -> bool:
        return "PyTorch" not in record.getMessage()

    logger = logging.getLogger("transformers")
    logger.addFilter(is_not_about_torch)
    try:
        module = import_module("transformers.utils.chat_parsing")
    except ImportError:
        raise UsageError(
            "tools need transformers 5.17 or later, but no torch: install qpack's `server` extra"
        ) from None
    finally:
        logger.removeFilter(is_not_about_torch)
    parse: Callable[..., dict[str, Any]] = module.parse_response
    return parse


class CallFinder:
    """Gives an answer's text and its calls, each call once it is whole.

    A call that is malformed or cut off is given as the text that it is. Blanks next to a call are
    left out.
    """

    def __init__(self, call_format: CallFormat) -> None:
        self._syntax = call_format.syntax
        self._tools = call_format.tools
        self._waiting = ""
        self._may_open = True
        self._follows_call = False
        # How much of what is waiting has been searched for the open section's end.
        self._searched = 0

    def add(self, text: str) -> list[str | ToolCall]:
        self._waiting += text
        return self._consume(is_last=False)

    def flush(self) -> list[str | ToolCall]:
        return self._consume(is_last=True)

    def _consume(self, is_last: bool) -> list[str | ToolCall]:
        found: list[str | ToolCall] = []
        while (start := self._opener_at()) is not None:
            if before := self._waiting[:start].rstrip():
                found += self._take_text(len(before))
                continue
            end, calls = self._section(start, is_last)
            if calls:
                found += calls
                self._take(end)
                self._follows_call = True
            elif is_last:
                found += self._take_text(end)
            else:
                return found
        if not is_last:
            sure = unsure_from(self._waiting, [self._syntax.opener] if self._may_open else [])
            return found + self._take_text(len(self._waiting[:sure].rstrip()))
        return found + self._take_text(len(self._waiting))

    def _opener_at(self) -> int | None:
        start = self._waiting.find(self._syntax.opener)
        if start < 0 or not self._may_open:
            return None
        return None if self._syntax.is_bare and self._waiting[:start].strip() else start

    def _section(self, start: int, is_last: bool) -> tuple[int, list[ToolCall]]:
        """The end of the section that opens at `start`, and its calls if it can be read yet.

        An argument may spell the closer, so each one is tried.
        """
        text = self._waiting
        closer = self._syntax.closer
        ends = _ends_of(closer, text, max(start, self._searched - len(closer) + 1))
        self._searched = len(text)
        for end in [*ends, len(text)] if is_last else ends:
            if calls := read_calls(self._syntax, text[start:end], self._tools):
                return end, calls
        return min(_ends_of(closer, text, start), default=len(text)), []

    def _take(self, length: int) -> str:
        taken = self._waiting[:length]
        self._waiting = self._waiting[length:]
        self._searched = 0
        return taken

    def _take_text(self, length: int) -> list[str]:
        text = self._take(length)
        if self._follows_call:
            text = text.lstrip()
        if not text:
            return []
        self._follows_call = False
        self._may_open = not self._syntax.is_bare
        return [text]


def _ends_of(marker: str, text: str, start: int) -> list[int]:
    ends = []
    while marker and (found := text.find(marker, start)) >= 0:
        start = found + len(marker)
        ends.append(start)
    return ends


def read_calls(syntax: CallSyntax, section: str, tools: Sequence[Tool]) -> list[ToolCall]:
    """The calls in a section that starts with the opener, or none unless all of it is sound."""
    parse = response_parser()
    # Where arguments are only text, the library gives them the types of their schemas.
    is_untyped = syntax.content == "xml-inline"
    try:
        template = syntax.response_template()
        parsed = parse(section, template, prefix="", tools=tools if is_untyped else None)
        if any(rest not in ("", syntax.opener, syntax.closer) for rest in parsed.get("rest", ())):
            return []
        functions = [pair for value in parsed.get("calls", ()) for pair in _functions(value)]
        schemas = {tool["function"]["name"]: tool["function"].get("parameters") for tool in tools}
        if syntax.is_bare and not all(name in schemas for name, _ in functions):
            return []
        return [
            _call(name, _with_objects(arguments, schemas.get(name)) if is_untyped else arguments)
            for name, arguments in functions
        ]
    except (ValueError, TypeError, SyntaxError, RecursionError):
        return []


def _functions(value: object) -> list[tuple[str, dict[str, object]]]:
    """The names and arguments in what the library has read. Raises ValueError if it is no call."""
    if isinstance(value, str):
        return _python_calls(value)
    entries = value if isinstance(value, list) else [value]
    return [_function(entry) for entry in entries]


def _function(entry: object) -> tuple[str, dict[str, object]]:
    if isinstance(entry, dict) and isinstance(entry.get("function"), dict):
        entry = entry["function"]
    if not isinstance(entry, dict):
        raise ValueError("a call is not an object")
    name = entry.get("name", entry.get("tool_name"))
    arguments = entry.get("arguments", entry.get("parameters", entry.get("args")))
    if arguments is None and entry.keys() <= {"name", "type", "id", "arguments", "parameters"}:
        arguments = {}
    if isinstance(arguments, str):
        arguments = json.loads(arguments)
    if not (name and isinstance(name, str) and isinstance(arguments, dict)):
        raise ValueError("a call lacks its name or its arguments")
    return name, arguments


class _JsonConstants(ast.NodeTransformer):
    def visit_Name(self, node: ast.Name) -> ast.expr:
        return ast.Constant(_JSON_CONSTANTS[node.id]) if node.id in _JSON_CONSTANTS else node


def _python_calls(text: str) -> list[tuple[str, dict[str, object]]]:
    """Calls such as [f(city="Paris")]. They are only parsed, never run."""
    body = _JsonConstants().visit(ast.parse(text, mode="eval")).body
    functions = []
    for call in body.elts if isinstance(body, ast.List) else [body]:
        if not isinstance(call, ast.Call) or call.args:
            raise ValueError("this is not a call with named arguments")
        arguments = {}
        for keyword in call.keywords:
            if keyword.arg is None:
                raise ValueError("an argument has no name")
            arguments[keyword.arg] = ast.literal_eval(keyword.value)
        functions.append((ast.unparse(call.func), arguments))
    return functions


def _with_objects(arguments: dict[str, object], parameters: object) -> dict[str, object]:
    """The library leaves an argument as text if its schema is a reference, or names no type."""
    properties = parameters.get("properties") if isinstance(parameters, Mapping) else None
    schemas = properties if isinstance(properties, Mapping) else {}
    typed = dict(arguments)
    for name, value in arguments.items():
        if isinstance(value, str) and not _may_be_string(schemas.get(name), value):
            typed[name] = _value_of(value)
    return typed


def _value_of(text: str) -> object:
    """Some templates write lists and dicts as Python does, and so their models do too."""
    with suppress(ValueError):
        return json.loads(text)
    with suppress(ValueError, SyntaxError):
        if text.lstrip().startswith(("[", "{")):
            return ast.literal_eval(text.strip())
    return text


def _may_be_string(schema: object, value: str) -> bool:
    if not isinstance(schema, Mapping):
        return False
    choices = [*schema.get("anyOf", ()), *schema.get("oneOf", ())]
    is_listed = value in schema.get("enum", ()) or value == schema.get("const")
    is_string = "string" in schema.get("type", ())
    return is_string or is_listed or any(_may_be_string(choice, value) for choice in choices)


def _call(name: str, arguments: dict[str, object]) -> ToolCall:
    letters = (secrets.choice(string.ascii_letters + string.digits) for _ in range(_ID_LENGTH))
    text = json.dumps(arguments, ensure_ascii=False, allow_nan=False)
    # This raises for half a surrogate pair, which JSON can spell and no client could be sent.
    (name + text).encode()
    return ToolCall(
        id="".join(letters), type="function", function=Function(name=name, arguments=text)
    )
