"""A sample tool call, written as a model with a given chat template would write it.

A parser suits a model if it reads that sample back.
"""

from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from os.path import commonprefix
from typing import TypeAlias

from qpack.loaders.models.tokenizer.rendering import TemplateError
from qpack.loaders.models.tokenizer.vocabulary import STOP_TOKENS
from .messages import Call, json_text
from .template import CALL_ID, FUNCTION_NAME, QUESTION, TOOLS, ChatTemplate, sample_call

CallWriter: TypeAlias = Callable[[Sequence[Call]], str]

ANSWER = "Rain is likely."
_ARGUMENTS = {"city": "Paris", "days": 2}


@dataclass(frozen=True)
class Reading:
    """What a parser makes of a reply. `calls` has the name and the arguments of each."""

    reasoning: str = ""
    content: str = ""
    calls: tuple[tuple[str, object], ...] = ()


@dataclass(frozen=True)
class Sample:
    """The `reply` to a `prompt`, for which a request gave the template `variables`."""

    prompt: str
    reply: str
    meaning: Reading
    variables: dict[str, bool] = field(default_factory=dict)


def write_hermes(calls: Sequence[Call]) -> str:
    return "\n".join(f"<tool_call>\n{json_text(_function(call))}\n</tool_call>" for call in calls)


def _write_granite(calls: Sequence[Call]) -> str:
    return f"<|tool_call|>{json_text([_function(call) for call in calls])}"


def _write_python(calls: Sequence[Call]) -> str:
    written = []
    for function in map(_function, calls):
        pairs = [f"{name}={json_text(value)}" for name, value in function["arguments"].items()]
        written.append(f"{function['name']}({', '.join(pairs)})")
    return f"<|tool_call_start|>[{', '.join(written)}]<|tool_call_end|>"


def _function(call: Call) -> Call:
    return {"name": call["function"]["name"], "arguments": call["function"]["arguments"]}


# Some templates never write a call, but their prompts have a tag that implies this form of one.
_WRITERS_BY_TAG = {
    "<tool_call>": write_hermes,
    "<|tool_call|>": _write_granite,
    "<|tool_list_start|>": _write_python,
    "List of tools: [": _write_python,
}


def implied_writer(template: ChatTemplate) -> CallWriter | None:
    prompt = template.probe([QUESTION], TOOLS) or ""
    return next((writer for tag, writer in _WRITERS_BY_TAG.items() if tag in prompt), None)


def call_sample(
    template: ChatTemplate, stops: Iterable[str] = (), otherwise: CallWriter | None = None
) -> Sample | None:
    """A reply that only calls a tool, up to any of the `stops`.

    If the template shows no way to call one, `otherwise` writes it, or there is none.
    """
    calls = [sample_call(_ARGUMENTS)]
    reply = _as_rendered(template, calls, stops) if template.call_form else ""
    if FUNCTION_NAME not in reply:
        if not (write := implied_writer(template) or otherwise):
            return None
        reply = write(calls)
    prompt = template.probe([QUESTION], TOOLS) or ""
    return Sample(prompt, reply, Reading(calls=((FUNCTION_NAME, _ARGUMENTS),)))


def _as_rendered(template: ChatTemplate, calls: list[Call], stops: Iterable[str]) -> str:
    """What a chat that ends in these calls has in place of an answer."""
    reply = ""
    with suppress(TemplateError):
        answering, calling = (
            template.render([QUESTION, message], TOOLS, add_generation_prompt=False)
            for message in (template.reply(ANSWER), template.calling(calls))
        )
        shared = commonprefix([answering, calling])  # noqa: RUF071
        # The two may differ from the middle of a marker on.
        if shared.rfind("<") > shared.rfind(">"):
            shared = shared[: shared.rfind("<")]
        # Mistral's models leave the id out, and get it back in the history.
        reply = calling.removeprefix(shared).replace(f"[CALL_ID]{CALL_ID}", "")
        for stop in filter(None, (*stops, *STOP_TOKENS)):
            reply = reply.partition(stop)[0]
        reply = reply.removesuffix(answering.rpartition(ANSWER)[2])
    return reply
