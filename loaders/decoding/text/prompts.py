"""Tokenizes a prompt, given as plain text, as chat messages or as token ids."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from numbers import Integral
from typing import Any, TypeAlias, cast

import numpy as np

from qpack.format_spec.base.errors import UsageError, Wording, warn
from qpack.loaders.core.arrays import describe
from qpack.loaders.models.tokenizer.interface import Tokenizer
from qpack.loaders.models.tokenizer.rendering import TemplateError, render_chat

Messages: TypeAlias = Sequence[Mapping[str, Any]]
Tools: TypeAlias = Sequence[Mapping[str, Any]]

# A chat template may rewrite this many of a prompt's last tokens on the next turn, so the
# checkpoint is taken before them.
UNSETTLED_TOKENS = 16
# Tokenizing takes hundreds of bytes for each character, so a long text is first counted in pieces.
CHARACTERS_AT_ONCE = 1 << 15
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


class TokenCounter:
    """Refuses a text that comes in pieces as soon as it cannot fit the `context`."""

    def __init__(self, context: int) -> None:
        self._context = context
        self._least = 0

    def add(self, tokenizer: Tokenizer, piece: str) -> None:
        self._least += len(encode_text(tokenizer, piece)) - _TOKENS_FOR_A_CUT
        if self._least >= self._context:
            raise PromptTooLongError(f"{self._least:,} or more", self._context)


def encode_prompt(
    tokenizer: Tokenizer,
    prompt: str | Messages | Sequence[int],
    context: int,
    think: bool | None = None,
    tools: Tools | None = None,
    template_arguments: Mapping[str, Any] | None = None,
) -> Prompt:
    """Tokenize a prompt that must leave room in `context`.

    `think` sets the chat template's switch for reasoning, and `template_arguments` are any other
    variables for it. `tools` are functions that the model may call, in OpenAI's form.
    """
    if isinstance(prompt, str):
        return Prompt(_encode(tokenizer, prompt, context, add_special_tokens=True))
    if ids := as_token_ids(prompt):
        return Prompt(ids)
    if not _is_chat(prompt):
        raise UsageError(
            f"the prompt is {describe(prompt)}; it must be a text, a list of token ids, or a list "
            "of messages such as {'role': 'user', 'content': 'Hello'}"
        )
    variables = {**(template_arguments or {}), **_switch(think), "tools": tools}
    text = render_chat(tokenizer, cast(Messages, prompt), **variables)
    return Prompt(_encode(tokenizer, text, context, add_special_tokens=False), text)


def encode_text(tokenizer: Tokenizer, text: str, add_special_tokens: bool = False) -> list[int]:
    try:
        text.encode()
    except UnicodeEncodeError:
        raise UsageError("the prompt is not UTF-8") from None
    return tokenizer.encode(text, add_special_tokens)


def as_token_ids(value: object) -> list[int] | None:
    """A list or a NumPy vector of integers, or None for anything else."""
    if isinstance(value, np.ndarray):
        value = value.tolist()
    if not isinstance(value, Sequence) or isinstance(value, str | bytes | bytearray):
        return None
    if all(isinstance(token, Integral) and not isinstance(token, bool) for token in value):
        return [int(token) for token in value]
    return None


def check_prompt(ids: Sequence[int], context: int, vocabulary: int) -> None:
    if len(ids) >= context:
        raise PromptTooLongError(f"{len(ids):,}", context)
    check_ids(ids, vocabulary)


def check_ids(ids: Sequence[int], vocabulary: int) -> None:
    if not ids:
        raise UsageError("the prompt has no tokens")
    if outside := [token for token in ids if not 0 <= token < vocabulary]:
        raise UsageError(f"the model has {vocabulary:,} tokens, so no token {outside[0]}")


def shared_length(first: Sequence[int], second: Sequence[int]) -> int:
    """The length of the two texts' common prefix."""
    differences = (at for at, (a, b) in enumerate(zip(first, second, strict=False)) if a != b)
    return next(differences, min(len(first), len(second)))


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
    counter = TokenCounter(context)
    for end in range(CHARACTERS_AT_ONCE, len(text), CHARACTERS_AT_ONCE):
        counter.add(tokenizer, text[end - CHARACTERS_AT_ONCE : end])
    if len(ids := encode_text(tokenizer, text, add_special_tokens)) >= context:
        raise PromptTooLongError(f"{len(ids):,}", context)
    bos = tokenizer.bos_id
    return [bos] if not ids and bos is not None else ids
