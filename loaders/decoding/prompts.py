"""Tokenizes a prompt, given as plain text or as chat messages."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, TypeAlias

from qpack.format_spec.base.errors import UsageError, Wording, warn
from qpack.loaders.core.arrays import describe
from qpack.loaders.models.tokenizer.interface import Tokenizer
from qpack.loaders.models.tokenizer.rendering import TemplateError, render_chat

Messages: TypeAlias = Sequence[Mapping[str, Any]]

# Tokenizing takes hundreds of bytes for each character, so a long text is first counted in pieces.
_CHARACTERS_AT_ONCE = 1 << 15
# More tokens than cutting a text in two can add.
_TOKENS_FOR_A_CUT = 64


class PromptTooLongError(UsageError):
    """The arguments are the prompt's number of tokens, in words, and the size of the context."""

    def __str__(self) -> str:
        return "the prompt's {} tokens leave no room in a context of {:,}".format(*self.args)


@dataclass(frozen=True)
class Prompt:
    """`chat` is the text that the chat template wrote, or None for a text to continue."""

    ids: list[int]
    chat: str | None = None


def encode_prompt(
    tokenizer: Tokenizer, prompt: str | Messages, context: int, think: bool | None = None
) -> Prompt:
    """Tokenize a prompt that must leave room in `context`. `think` sets the template's switch."""
    if isinstance(prompt, str):
        return Prompt(_encode(tokenizer, prompt, context, add_special_tokens=True))
    if not _is_chat(prompt):
        raise UsageError(
            f"the prompt is {describe(prompt)}; it must be a text, or a list of messages such as "
            "{'role': 'user', 'content': 'Hello'}"
        )
    text = render_chat(tokenizer, prompt, **_switch(think))
    return Prompt(_encode(tokenizer, text, context, add_special_tokens=False), text)


def warn_unless_switchable(tokenizer: Tokenizer, think: bool) -> None:
    hello = [{"role": "user", "content": "Hello"}]
    with suppress(TemplateError):
        if len({render_chat(tokenizer, hello, **_switch(on)) for on in (False, True)}) == 1:
            flag = "--think" if think else "--no-think"
            name = flag if Wording.is_command_line else f"think={think}"
            warn(f"{name} changes nothing, since the chat template has no switch for reasoning")


def _switch(think: bool | None) -> dict[str, bool]:
    """Most templates read the first of these, and DeepSeek's and Granite's the second."""
    return {} if think is None else {"enable_thinking": think, "thinking": think}


def _is_chat(prompt: object) -> bool:
    messages = prompt if isinstance(prompt, Sequence) else ()
    return bool(messages) and all(isinstance(one, Mapping) and "role" in one for one in messages)


def _encode(tokenizer: Tokenizer, text: str, context: int, add_special_tokens: bool) -> list[int]:
    def encode(some: str) -> list[int]:
        try:
            some.encode()
        except UnicodeEncodeError:
            raise UsageError("the prompt is not UTF-8") from None
        return tokenizer.encode(some, add_special_tokens)

    least = 0
    for end in range(_CHARACTERS_AT_ONCE, len(text), _CHARACTERS_AT_ONCE):
        least += len(encode(text[end - _CHARACTERS_AT_ONCE : end])) - _TOKENS_FOR_A_CUT
        if least >= context:
            raise PromptTooLongError(f"{least:,} or more", context)
    if len(ids := encode(text)) >= context:
        raise PromptTooLongError(f"{len(ids):,}", context)
    bos = tokenizer.bos_id
    return [bos] if not ids and bos is not None else ids
