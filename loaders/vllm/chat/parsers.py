"""Chooses vLLM's parsers of tool calls and of reasoning: those that read a sample reply back."""

import json
import logging
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field, replace
from typing import Any

from vllm.entrypoints.openai.chat_completion.protocol import ChatCompletionRequest
from vllm.parser import ParserManager
from vllm.reasoning import ReasoningParserManager
from vllm.tool_parsers import ToolParserManager

from qpack.loaders.models.chat.samples import Reading, Sample
from qpack.loaders.models.chat.template import QUESTION, TOOLS
from qpack.loaders.models.tokenizer.rendering import TemplateError
from .samples import ChatFormat

# Several parsers may read one format. These, the most widely used, are tried first.
_TOOLS_FIRST = (
    "hermes", "qwen3_coder", "glm47", "gemma4", "mistral", "granite", "lfm2", "deepseek_v31",
    "deepseek_v3", "deepseek_v32", "deepseek_v4", "kimi_k2", "llama3_json",
)  # fmt: skip
_REASONING_FIRST = ("qwen3", "deepseek_v3", "deepseek_r1")


@dataclass(frozen=True)
class Parsers:
    """vLLM's names for them: None if undecided, or empty if the user wants none.

    `variables` are the chat template's defaults, which a reasoning parser also reads.
    `keeps_special` says that they need special tokens left in the text: llama.cpp's converter makes
    some tokens special, such as DeepSeek's for tools, that vLLM's parsers expect to be ordinary.
    """

    tools: str | None = None
    reasoning: str | None = None
    variables: dict[str, Any] = field(default_factory=dict)
    keeps_special: bool = False


def choose_parsers(chat: ChatFormat, given: Parsers) -> Parsers:
    """Decide what `given` leaves open, as far as any parser fits."""
    chosen = given
    if not hasattr(chat.tokenizer, "get_chat_template"):
        return chosen
    # transformers raises ValueError for a tokenizer without a template.
    with suppress(TemplateError, ValueError), ExitStack() as stack:
        # Parsers log a traceback for text that they cannot read.
        stack.callback(logging.disable, logging.root.manager.disable)
        logging.disable(logging.ERROR)
        call = chat.call(given.variables)
        if call and given.tools != "":
            names = [*_TOOLS_FIRST, *ToolParserManager.list_registered()]
            names = [given.tools] if given.tools else list(dict.fromkeys(names))
            options = (Parsers(name, None, given.variables) for name in names)
            chosen = replace(_first_fit(chat, options, [call], given), reasoning=given.reasoning)
        if given.reasoning is None:
            call = call if call and chosen.tools and _fits(chat, chosen, [call]) else None
            if samples := chat.thinking(given.variables, call):
                chosen = _first_fit(chat, _with_reasoning(chat, chosen), samples, chosen)
    return chosen


def _with_reasoning(chat: ChatFormat, parsers: Parsers) -> Iterator[Parsers]:
    """Each reasoning parser, from those of the tool parser's family, whose names start alike."""
    names = dict.fromkeys([*_REASONING_FIRST, *ReasoningParserManager.list_registered()])
    tools = parsers.tools or "qwen3"
    # A parser has its own idea of whether thinking is on by default, so it may have to be told.
    told = chat.switch(parsers.variables) | parsers.variables
    for name in sorted(names, key=lambda name: (name != tools, name[:5] != tools[:5])):
        yield replace(parsers, reasoning=name)
        yield replace(parsers, reasoning=name, variables=told)


def _first_fit(
    chat: ChatFormat, options: Iterable[Parsers], samples: Sequence[Sample], otherwise: Parsers
) -> Parsers:
    for parsers in options:
        for variant in (parsers, replace(parsers, keeps_special=True)):
            if _fits(chat, variant, samples):
                return variant
    return otherwise


def _fits(chat: ChatFormat, parsers: Parsers, samples: Sequence[Sample]) -> bool:
    try:
        return all(
            reading == sample.meaning
            for sample in samples
            for reading in read_back(chat.tokenizer, parsers, sample)
        )
    except Exception:
        # Any error may come from a parser that lacks its tokens, or meets another format.
        return False


def read_back(tokenizer: Any, parsers: Parsers, sample: Sample) -> Iterator[Reading]:
    """The reply as the server would parse it: whole, and then streamed a token at a time."""
    kind = ParserManager.get_parser(
        parsers.tools or None, parsers.reasoning, enable_auto_tools=True
    )
    offer = {"tools": TOOLS, "tool_choice": "auto"} if sample.meaning.calls else {}
    request = ChatCompletionRequest(messages=[QUESTION], **offer)
    prompt = tokenizer.encode(sample.prompt, add_special_tokens=False)
    ids = tokenizer.encode(sample.reply, add_special_tokens=False)

    def parser() -> Any:
        variables = parsers.variables | sample.variables
        made = kind(tokenizer, request.tools, chat_template_kwargs=variables)
        made.set_prompt_token_ids(prompt)
        return made

    def text(tokens: int) -> str:
        decoded = tokenizer.decode(ids[:tokens], skip_special_tokens=skips)
        return str(decoded).rstrip("\N{REPLACEMENT CHARACTER}")

    request = parser().adjust_request(request)
    skips = request.skip_special_tokens is not False and not parsers.keeps_special
    reasoning, content, calls = parser().parse(text(len(ids)), request, True, ids)
    yield _reading([reasoning], [content], [(call.name, call.arguments) for call in calls or ()])

    stream = parser()
    deltas = []
    for at, token in enumerate(ids):
        piece = text(at + 1)[len(text(at)) :]
        is_last = at + 1 == len(ids)
        if delta := stream.parse_delta(piece, [token], request, prompt, finished=is_last):
            deltas.append(delta)
    parts: dict[int, tuple[str, str]] = {}
    for call in (call for delta in deltas for call in delta.tool_calls if call.function):
        name, arguments = parts.get(call.index, ("", ""))
        new = call.function
        parts[call.index] = (name + (new.name or ""), arguments + (new.arguments or ""))
    thoughts = [delta.reasoning for delta in deltas]
    yield _reading(thoughts, [delta.content for delta in deltas], parts.values())


def _reading(
    reasoning: Iterable[str | None], content: Iterable[str | None], calls: Iterable[tuple[str, str]]
) -> Reading:
    thought = "".join(filter(None, reasoning)).strip()
    answer = "".join(filter(None, content)).strip()
    return Reading(thought, answer, tuple((name, json.loads(text)) for name, text in calls))
