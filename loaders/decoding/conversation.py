"""A chat's messages, and the prompts that fit them into a context."""

from bisect import bisect_left
from collections.abc import Mapping
from functools import cache
from typing import Any, NamedTuple

from qpack.format_spec.base.errors import UsageError
from qpack.loaders.models.chat.fitting import SYSTEM_ROLES
from qpack.loaders.models.tokenizer.interface import Tokenizer
from qpack.loaders.models.tokenizer.rendering import TemplateError
from .generation_settings import Defaults
from .text.prompts import Messages, Prompt, PromptTooLongError, encode_prompt


class Turn(NamedTuple):
    """`messages` to answer, and their `prompt`, which leaves out the `dropped` oldest turns."""

    messages: Messages
    prompt: Prompt
    dropped: int


class Conversation:
    """`messages` are all that has been said, in OpenAI's form. Each of the user's begins a turn.

    The `dropped` oldest turns stay among them, but no longer reach the model.
    """

    def __init__(self, tokenizer: Tokenizer, context: int, defaults: Defaults) -> None:
        self.messages: Messages = []
        self.dropped = 0
        self._tokenizer = tokenizer
        self._context = context
        self._defaults = defaults

    @property
    def system_messages(self) -> Messages:
        return self.messages[: _count_system_messages(self.messages)]

    def replace(self, messages: Messages) -> None:
        self.messages = messages
        self.dropped = 0

    def set_system(self, text: str | None) -> None:
        """Set the first system message's text, or with None, remove the system messages."""
        system = self.system_messages
        if text is None:
            self.messages = self.messages[len(system) :]
        elif system:
            self.messages = [{**system[0], "content": text}, *self.messages[1:]]
        else:
            self.messages = [*opening(text), *self.messages]

    def with_question(self, text: str) -> Messages:
        return [*self.messages, {"role": "user", "content": text}]

    def without_last_reply(self) -> Messages:
        messages = list(self.messages)
        while messages and messages[-1]["role"] == "assistant":
            messages.pop()
        if not any(message["role"] == "user" for message in messages):
            raise UsageError("there is no message to answer again")
        return messages

    def prepare(self, messages: Messages, reply_tokens: int | None, think: bool | None) -> Turn:
        """Old turns are dropped so that a reply has `reply_tokens`, or a quarter of the context."""
        room = min(reply_tokens or self._context, self._context // 4)
        longest = self._context - max(1, room)
        system = messages[: _count_system_messages(messages)]
        questions = [index for index, message in enumerate(messages) if message["role"] == "user"]
        starts = [len(system), *questions[1:]]
        most = len(starts) - 1

        @cache
        def without(dropped: int) -> Prompt:
            return self._encode([*system, *messages[starts[dropped] :]], think)

        def fits(dropped: int, limit: int) -> bool:
            try:
                return len(without(dropped).ids) <= limit
            except PromptTooLongError:
                return False

        dropped = min(self.dropped, most)
        if not fits(dropped, longest):
            # All that follows a dropped turn is prefilled again. So that the next turns need not
            # be, the old ones are left only half of their room.
            limit = (len(without(most).ids) + longest) // 2
            earliest = min(dropped + 1, most)
            dropped = bisect_left(range(most), True, earliest, key=lambda count: fits(count, limit))
            # The last turn is often what the new message is about.
            if dropped == most > earliest and fits(most - 1, longest):
                dropped = most - 1
        return Turn(messages, without(dropped), dropped)

    def finish(self, turn: Turn, reply: Mapping[str, Any]) -> None:
        self.messages = [*turn.messages, reply]
        self.dropped = turn.dropped

    def _encode(self, messages: Messages, think: bool | None) -> Prompt:
        messages = self._defaults.with_opening(messages)
        try:
            return encode_prompt(self._tokenizer, messages, self._context, think)
        except TemplateError:
            joined = _join_unanswered(messages)
            if len(joined) == len(messages):
                raise
            return encode_prompt(self._tokenizer, joined, self._context, think)


def opening(system: str | None) -> list[dict[str, str]]:
    return [] if system is None else [{"role": "system", "content": system}]


def _count_system_messages(messages: Messages) -> int:
    for index, message in enumerate(messages):
        if message["role"] not in SYSTEM_ROLES:
            return index
    return len(messages)


def _join_unanswered(messages: Messages) -> Messages:
    """For templates that refuse an empty or missing reply: its question joins the next one."""
    joined: list[Mapping[str, Any]] = []
    for message in messages:
        if _is_empty_reply(message):
            continue
        if joined and _is_plain_question(joined[-1]) and _is_plain_question(message):
            earlier = joined.pop()["content"]
            message = {**message, "content": f"{earlier}\n\n{message['content']}"}
        joined.append(message)
    return joined


def _is_plain_question(message: Mapping[str, Any]) -> bool:
    return message["role"] == "user" and isinstance(message.get("content"), str)


def _is_empty_reply(message: Mapping[str, Any]) -> bool:
    if message["role"] != "assistant" or message.get("tool_calls"):
        return False
    content = message.get("content") or ""
    return isinstance(content, str) and not content.strip()
