"""The sample replies on which vLLM's parsers are tried: a tool call, and reasoning."""

from dataclasses import replace
from typing import Any

from qpack.loaders.models.chat.messages import Tool
from qpack.loaders.models.chat.samples import ANSWER, Reading, Sample, call_sample
from qpack.loaders.models.chat.template import QUESTION, TOOLS, ChatTemplate

_THOUGHT = "I should look outside."
# Most templates drop the reasoning of earlier turns, so it cannot be rendered as a call can.
_THINKING_TAGS = (
    ("<think>", "</think>"),
    ("<|channel>thought\n", "<channel|>"),
    ("[THINK]", "[/THINK]"),
    ("<seed:think>", "</seed:think>"),
)
_SWITCHES = ("enable_thinking", "thinking")


class ChatFormat:
    """A tokenizer's chat template, or `template` in its place. Replies end at `stop_ids`."""

    def __init__(
        self, tokenizer: Any, template: str | None, stop_ids: int | list[int] | None
    ) -> None:
        self.tokenizer = tokenizer
        self._given = template
        ids = stop_ids if isinstance(stop_ids, list) else [stop_ids]
        known = [
            index for index in (*ids, tokenizer.eos_token_id) if index in range(len(tokenizer))
        ]
        self._stops = tokenizer.convert_ids_to_tokens(known)

    def render(self, variables: dict[str, Any]) -> str:
        """The prompt for QUESTION."""
        return self._template(variables).render([QUESTION])

    def call(self, variables: dict[str, Any]) -> Sample | None:
        """A reply that only calls a tool, or None if the template shows no way to."""
        return call_sample(self._template(variables, TOOLS), self._stops)

    def switch(self, variables: dict[str, Any]) -> dict[str, bool]:
        """The template's variable that turns thinking on and off, if any, with its default."""
        for name in _SWITCHES:
            on, off = (self.render(variables | {name: value}) for value in (True, False))
            if on != off:
                return {name: self.render(variables) != off}
        return {}

    def thinking(self, variables: dict[str, Any], call: Sample | None) -> list[Sample]:
        """Replies with thinking left alone, on and off, and `call`. None if it never thinks."""
        text = self._template(variables).text
        if not (tags := next((pair for pair in _THINKING_TAGS if pair[1] in text), None)):
            return []
        switch = self.switch(variables)
        prompt = self.render(variables)
        # Models that never think, such as Qwen3-Instruct, have templates that tidy up these tags in
        # the history. So only a switch, or a prompt that has them, shows that a model thinks.
        thinks = any(switch.values()) if switch else tags[0] in prompt
        answer = Sample(prompt, ANSWER, Reading(content=ANSWER))
        samples = [_with_thought(sample, tags, thinks) for sample in (answer, call) if sample]
        for name in switch:
            for on in (True, False):
                prompt = self.render(variables | {name: on})
                switched = replace(answer, prompt=prompt, variables={name: on})
                samples.append(_with_thought(switched, tags, on))
        return samples if any(sample.meaning.reasoning for sample in samples) else []

    def _template(self, variables: dict[str, Any], tools: list[Tool] | None = None) -> ChatTemplate:
        text = self.tokenizer.get_chat_template(self._given, tools=tools)
        return ChatTemplate.cached(text, self.tokenizer.special_tokens_map | variables)


def _with_thought(sample: Sample, tags: tuple[str, str], thinks: bool) -> Sample:
    """Think first if the prompt has opened a thought, or if it `thinks` and has not closed one."""
    start, end = tags
    tail = sample.prompt.rpartition(QUESTION["content"])[2]
    is_open = tail.rfind(start) > tail.rfind(end)
    if not is_open and (end in tail or not thinks):
        return sample
    reply = f"{'' if is_open else start}{_THOUGHT}{end}{sample.reply}"
    return replace(sample, reply=reply, meaning=replace(sample.meaning, reasoning=_THOUGHT))
