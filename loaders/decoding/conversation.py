"""A chat's history, and the prompts that fit it into a context."""

from bisect import bisect_left
from collections.abc import Mapping
from functools import cache
from typing import Any

from qpack.loaders.models.tokenizer.interface import Tokenizer
from qpack.loaders.models.tokenizer.rendering import TemplateError
from .text.prompts import Prompt, PromptTooLongError, encode_prompt


class Conversation:
    """`turns` pairs each of the user's texts with the message that answered it.

    Old turns are dropped so that a reply has room for `reply_tokens`, or a quarter of the context.
    """

    def __init__(
        self, tokenizer: Tokenizer, context: int, reply_tokens: int, think: bool | None
    ) -> None:
        self.system: str | None = None
        self.turns: list[tuple[str, Mapping[str, Any]]] = []
        self._tokenizer, self._context, self._think = tokenizer, context, think
        self._longest = context - max(1, min(reply_tokens, context // 4))

    def prompt_for(self, text: str) -> tuple[Prompt, int]:
        """The prompt for a new message, and how many turns were dropped. An error drops none."""

        @cache
        def without(dropped: int) -> Prompt:
            try:
                return self._encode(dropped, text, keeps_empty=True)
            except TemplateError:
                if not any(_is_empty(reply) for _, reply in self.turns[dropped:]):
                    raise
                return self._encode(dropped, text, keeps_empty=False)

        def fits(dropped: int) -> bool:
            try:
                return len(without(dropped).ids) <= self._longest
            except PromptTooLongError:
                return False

        dropped = 0 if fits(0) else bisect_left(range(len(self.turns)), True, key=fits)
        prompt = without(dropped)
        del self.turns[:dropped]
        return prompt, dropped

    def _encode(self, dropped: int, text: str, keeps_empty: bool) -> Prompt:
        """Some templates refuse an empty reply. For them, its question joins the next one."""
        messages: list[Mapping[str, Any]] = [*opening(self.system)]
        unanswered = ""
        for question, reply in self.turns[dropped:]:
            if keeps_empty or not _is_empty(reply):
                messages += [{"role": "user", "content": unanswered + question}, reply]
                unanswered = ""
            else:
                unanswered += f"{question}\n\n"
        messages.append({"role": "user", "content": unanswered + text})
        return encode_prompt(self._tokenizer, messages, self._context, self._think)


def opening(system: str | None) -> list[dict[str, str]]:
    return [] if system is None else [{"role": "system", "content": system}]


def _is_empty(reply: Mapping[str, Any]) -> bool:
    return isinstance(reply["content"], str) and not reply["content"].strip()
