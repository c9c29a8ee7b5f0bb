"""Sample replies, written as a model with a given chat template would write them."""

import json
from contextlib import suppress
from dataclasses import dataclass, field, replace
from os.path import commonprefix
from typing import Any

from qpack.loaders.models.tokenizer.rendering import TemplateError, render_template

QUESTION = {"role": "user", "content": "Will it rain in Paris?"}
_NAME, _ARGUMENTS = "get_weather", {"city": "Paris", "days": 2}
_PROPERTIES = {
    "city": {"type": "string", "description": "The city."},
    "days": {"type": "integer", "description": "How far ahead."},
}
_PARAMETERS = {"type": "object", "properties": _PROPERTIES, "required": list(_PROPERTIES)}
_FUNCTION = {"name": _NAME, "description": "Get a forecast.", "parameters": _PARAMETERS}
TOOLS = [{"type": "function", "function": _FUNCTION}]
_CALL = {"name": _NAME, "arguments": _ARGUMENTS}
_THOUGHT, _ANSWER = "I should look outside.", "Rain is likely."

# Some templates never write a call, but their prompts have a tag that implies this form of one.
_CALLS_BY_TAG = {
    "<tool_call>": f"<tool_call>\n{json.dumps(_CALL)}\n</tool_call>",
    "<|tool_call|>": f"<|tool_call|>{json.dumps([_CALL])}",
    "<|tool_list_start|>": f'<|tool_call_start|>[{_NAME}(city="Paris", days=2)]<|tool_call_end|>',
    "List of tools: [": f'<|tool_call_start|>[{_NAME}(city="Paris", days=2)]<|tool_call_end|>',
}
# Most templates drop the reasoning of earlier turns, so it cannot be rendered as a call can.
_THINKING_TAGS = (
    ("<think>", "</think>"),
    ("<|channel>thought\n", "<channel|>"),
    ("[THINK]", "[/THINK]"),
    ("<seed:think>", "</seed:think>"),
)
_SWITCHES = ("enable_thinking", "thinking")


@dataclass(frozen=True)
class Reading:
    """What a parser makes of a reply. `calls` has the name and the arguments of each."""

    reasoning: str = ""
    content: str = ""
    calls: tuple[tuple[str, Any], ...] = ()


@dataclass(frozen=True)
class Sample:
    """The `reply` to a `prompt`, for which a request gave the template `variables`."""

    prompt: str
    reply: str
    meaning: Reading
    variables: dict[str, Any] = field(default_factory=dict)


class ChatFormat:
    """A tokenizer's chat template, or `template` in its place. Replies end at `stop_ids`."""

    def __init__(
        self, tokenizer: Any, template: str | None, stop_ids: int | list[int] | None
    ) -> None:
        self.tokenizer, self._given = tokenizer, template
        ids = stop_ids if isinstance(stop_ids, list) else [stop_ids]
        known = [one for one in (*ids, tokenizer.eos_token_id) if one in range(len(tokenizer))]
        self._stops = tokenizer.convert_ids_to_tokens(known)

    def render(self, variables: dict[str, Any], *replies: Any, tools: Any = None) -> str:
        """The prompt for QUESTION, or the chat up to the end of `replies`."""
        chat = {"messages": [QUESTION, *replies], "add_generation_prompt": not replies}
        given = self.tokenizer.special_tokens_map | variables | chat
        return render_template(self._text(tools), given | {"tools": tools})

    def call(self, variables: dict[str, Any]) -> Sample | None:
        """A reply that only calls a tool, or None if the template shows no way to."""
        meaning, prompt = Reading(calls=((_NAME, _ARGUMENTS),)), ""
        # Mistral's templates insist on ids of nine letters or digits.
        calls = [{"id": "call12345", "type": "function", "function": _CALL}]
        with suppress(TemplateError):
            prompt = self.render(variables, tools=TOOLS)
            answering, calling = (
                self.render(variables, {"role": "assistant"} | reply, tools=TOOLS)
                for reply in ({"content": _ANSWER}, {"content": "", "tool_calls": calls})
            )
            reply = calling.removeprefix(commonprefix([answering, calling]))  # noqa: RUF071
            # Mistral's models leave the id out, and get it back in the history.
            reply = reply.replace("[CALL_ID]call12345", "")
            for stop in self._stops:
                reply = reply.partition(stop)[0]
            if _NAME in reply:
                return Sample(prompt, reply, meaning)
        replies = (reply for tag, reply in _CALLS_BY_TAG.items() if tag in prompt)
        return next((Sample(prompt, reply, meaning) for reply in replies), None)

    def switch(self, variables: dict[str, Any]) -> dict[str, bool]:
        """The template's variable that turns thinking on and off, if any, with its default."""
        for name in _SWITCHES:
            on, off = (self.render(variables | {name: value}) for value in (True, False))
            if on != off:
                return {name: self.render(variables) != off}
        return {}

    def thinking(self, variables: dict[str, Any], call: Sample | None) -> list[Sample]:
        """Replies with thinking left alone, on and off, and `call`. None if it never thinks."""
        text = self._text(None)
        if not (tags := next((pair for pair in _THINKING_TAGS if pair[1] in text), None)):
            return []
        switch, prompt = self.switch(variables), self.render(variables)
        # Models that never think, such as Qwen3-Instruct, have templates that tidy up these tags in
        # the history. So only a switch, or a prompt that has them, shows that a model thinks.
        thinks = any(switch.values()) if switch else tags[0] in prompt
        answer = Sample(prompt, _ANSWER, Reading(content=_ANSWER))
        samples = [_with_thought(one, tags, thinks) for one in (answer, call) if one]
        for name in switch:
            for on in (True, False):
                prompt = self.render(variables | {name: on})
                one = replace(answer, prompt=prompt, variables={name: on})
                samples.append(_with_thought(one, tags, on))
        return samples if any(one.meaning.reasoning for one in samples) else []

    def _text(self, tools: Any) -> str:
        return str(self.tokenizer.get_chat_template(self._given, tools=tools))


def _with_thought(sample: Sample, tags: tuple[str, str], thinks: bool) -> Sample:
    """Think first if the prompt has opened a thought, or if it `thinks` and has not closed one."""
    start, end = tags
    tail = sample.prompt.rpartition(QUESTION["content"])[2]
    is_open = tail.rfind(start) > tail.rfind(end)
    if not is_open and (end in tail or not thinks):
        return sample
    reply = f"{'' if is_open else start}{_THOUGHT}{end}{sample.reply}"
    return replace(sample, reply=reply, meaning=replace(sample.meaning, reasoning=_THOUGHT))
