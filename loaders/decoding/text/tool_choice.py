"""Chooses how a model's tool calls are read: in its template's own syntax, or as forced JSON."""

import json
from collections.abc import Mapping, Sequence
from functools import lru_cache

from qpack.format_spec.base.errors import UsageError, warn
from qpack.loaders.models.chat.messages import Tool
from qpack.loaders.models.chat.samples import Sample, call_sample, write_hermes
from qpack.loaders.models.chat.template import TOOLS, ChatTemplate
from qpack.loaders.models.tokenizer.interface import Tokenizer
from .block_separator import separator_for
from .call_syntaxes import CALL_SYNTAXES, CallSyntax
from .markers import Markers
from .tool_calls import CallFinder, CallFormat


def choose_call_format(
    tokenizer: Tokenizer, template: ChatTemplate, tools: Sequence[Tool]
) -> CallFormat | None:
    """None, with a warning, if no syntax reads back a call that the template has written."""
    sample, syntax = _choose(
        template, Markers.of(tokenizer), tokenizer.special_tokens.get("eos_token")
    )
    if syntax is None:
        warn("qpack does not know how this chat template writes tool calls, so they stay text")
        return None
    # A model may write an id that the sample lacks.
    written = sample.reply + syntax.start.replace("\\", "")
    controls = tokenizer.control_tokens()
    kept = {index: token for index, token in controls.items() if token and token in written}
    return CallFormat(syntax, tools, kept)


@lru_cache(maxsize=32)
def _choose(
    template: ChatTemplate, markers: Markers, eos: str | None
) -> tuple[Sample, CallSyntax | None]:
    # A model whose template knows no tools is told to write Hermes's form.
    sample = call_sample(template, [eos or ""], otherwise=write_hermes)
    assert sample
    separator = separator_for(markers, "", keeps_calls=True)
    pieces = separator.add(sample.reply) + separator.flush()
    answer = "".join(piece.text for piece in pieces if not piece.is_reasoning)
    fitting = (syntax for syntax in CALL_SYNTAXES.values() if _reads_back(syntax, answer, sample))
    return sample, next(fitting, None)


def _reads_back(syntax: CallSyntax, answer: str, sample: Sample) -> bool:
    finder = CallFinder(CallFormat(syntax, TOOLS))
    found = finder.add(answer) + finder.flush()
    functions = [call["function"] for call in found if not isinstance(call, str)]
    calls = tuple((function["name"], json.loads(function["arguments"])) for function in functions)
    return calls == sample.meaning.calls


def call_schema(
    tools: Sequence[Tool], name: str | None, or_answer: Mapping[str, object] | None = None
) -> dict[str, object]:
    """A JSON schema for a call of the function `name`, or of any, in the syntax `BARE_JSON`."""
    functions = [tool["function"] for tool in tools if name in (None, tool["function"]["name"])]
    if not functions:
        lack = "there are no tools" if name is None else f"no tool is named {name!r}"
        raise UsageError(f"a call is required, but {lack}")
    choices: list[object] = []
    for position, function in enumerate(functions):
        parameters = function.get("parameters") or {"additionalProperties": False}
        arguments = _moved(
            {"type": "object", **parameters}, f"#/anyOf/{position}/properties/arguments"
        )
        properties = {"name": {"const": function["name"]}, "arguments": arguments}
        choices.append(
            {
                "type": "object",
                "properties": properties,
                "required": list(properties),
                "additionalProperties": False,
            }
        )
    if or_answer is not None:
        choices.append(_moved(or_answer, f"#/anyOf/{len(choices)}"))
    return {"anyOf": choices}


def _moved(schema: object, root: str) -> object:
    """A schema whose references to its own parts still hold when it lies at `root` in another."""
    if isinstance(schema, list | tuple):
        return [_moved(item, root) for item in schema]
    if not isinstance(schema, Mapping):
        return schema
    moved = {key: _moved(value, root) for key, value in schema.items()}
    if isinstance(reference := schema.get("$ref"), str) and reference[:2] in ("#", "#/"):
        moved["$ref"] = root + reference[1:]
    return moved
