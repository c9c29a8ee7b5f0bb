"""Tokenizes a prompt, given as plain text, as chat messages or as token ids."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import takewhile
from numbers import Integral
from typing import Any, TypeAlias, cast

import numpy as np

from qpack.format_spec.base.errors import UsageError, Wording, warn
from qpack.loaders.core.arrays import describe
from qpack.loaders.models.chat.fitting import SYSTEM_ROLES, prepare_chat
from qpack.loaders.models.chat.messages import Tool, read_tools
from qpack.loaders.models.chat.template import QUESTION, ChatTemplate
from qpack.loaders.models.tokenizer.escaping import MARK, Escaper, unescape
from qpack.loaders.models.tokenizer.interface import Tokenizer
from qpack.loaders.models.tokenizer.rendering import TemplateError
from .call_syntaxes import BARE_JSON
from .markers import Markers
from .tool_calls import CallFormat
from .tool_choice import call_schema, choose_call_format

Messages: TypeAlias = Sequence[Mapping[str, Any]]
Tools: TypeAlias = Sequence[Mapping[str, Any]]

# A chat template may rewrite this many of a prompt's last tokens on the next turn, so the
# checkpoint is taken before them.
UNSETTLED_TOKENS = 16
# Tokenizing takes hundreds of bytes for each character, so a long text is first counted in pieces.
CHARACTERS_AT_ONCE = 1 << 15
# More tokens than cutting a text in two can add.
_TOKENS_FOR_A_CUT = 64
_UNUSUAL_MESSAGE = {"role": "user", "content": "\N{SECTION SIGN}"}


class PromptTooLongError(UsageError):
    """The arguments are the prompt's number of tokens, in words, and the size of the context."""

    def __str__(self) -> str:
        return "the prompt's {} tokens leave no room in a context of {:,}".format(*self.args)


@dataclass(frozen=True)
class Prompt:
    """`chat` is the text that the chat template wrote, or None for a text to continue.

    With a `call_format`, the reply's tool calls are taken out of its text. The first
    `system_tokens` come before the user's first message, if there are a system prompt or tools.
    """

    ids: list[int]
    chat: str | None = None
    tools: Sequence[Tool] = ()
    call_format: CallFormat | None = None
    system_tokens: int = 0

    def markers(self, tokenizer: Tokenizer) -> Markers:
        """Those of the reply's reasoning. A text to continue has none."""
        return Markers() if self.chat is None else Markers.of(tokenizer)

    def requiring_call(
        self, name: str | None = None, or_answer: Mapping[str, object] | None = None
    ) -> tuple["Prompt", dict[str, object]]:
        """For OpenAI's `tool_choice`: a call of the function `name`, or of any of the tools.

        Returns a prompt and a JSON schema. An answer that is held to the schema is read as a call.
        With `or_answer`, it may follow that schema instead.
        """
        schema = call_schema(self.tools, name, or_answer)
        return replace(self, call_format=CallFormat(BARE_JSON, self.tools)), schema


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
    offered = read_tools(tools)
    if _is_chat(prompt):
        variables = _with_effort(tokenizer, _variables(template_arguments) | _switch(think))
        return _encode_chat(tokenizer, cast(Messages, prompt), offered, variables, context)
    if offered or template_arguments:
        what = "tools" if offered else "chat_template_kwargs"
        raise UsageError(f"{what} are for a list of messages, and the prompt is {describe(prompt)}")
    if isinstance(prompt, str):
        return Prompt(_encode(tokenizer, prompt, context, add_special_tokens=True))
    if ids := as_token_ids(prompt):
        return Prompt(ids)
    raise UsageError(
        f"the prompt is {describe(prompt)}; it must be a text, a list of token ids, or a list "
        "of messages such as {'role': 'user', 'content': 'Hello'}"
    )


def _variables(template_arguments: object) -> dict[str, Any]:
    if template_arguments is None:
        return {}
    if not isinstance(template_arguments, Mapping):
        raise UsageError(f"chat_template_kwargs is {describe(template_arguments)}, not a dict")
    for name in ("messages", "tools"):
        if name in template_arguments:
            raise UsageError(f"chat_template_kwargs cannot have {name!r}, which are given apart")
    return dict(template_arguments)


def _encode_chat(
    tokenizer: Tokenizer,
    messages: Messages,
    tools: list[Tool],
    variables: dict[str, Any],
    context: int,
) -> Prompt:
    try:
        variables = Escaper.of(tokenizer.reserved_spellings).escape(variables)
        template = ChatTemplate.of(tokenizer, variables, has_tools=bool(tools))
        text = template.render(*prepare_chat(tokenizer, template, messages, tools))
    except RecursionError:
        raise UsageError("the messages or the tools are nested too deeply") from None
    except TemplateError as error:
        error.args = (unescape(str(error)),)
        raise
    ids = _encode(tokenizer, text, context, add_special_tokens=False)
    call_format = choose_call_format(tokenizer, template, tools) if tools else None
    system_tokens = shared_length(ids, _another_chat(tokenizer, template, messages, tools))
    return Prompt(ids, unescape(text), tools, call_format, system_tokens)


def _another_chat(
    tokenizer: Tokenizer, template: ChatTemplate, messages: Messages, tools: list[Tool]
) -> list[int]:
    """The tokens of a chat that has only its system prompt and tools in common with this one."""
    system = list(takewhile(lambda message: message["role"] in SYSTEM_ROLES, messages))
    if system or tools:
        with suppress(TemplateError):
            chat = prepare_chat(tokenizer, template, [*system, _UNUSUAL_MESSAGE], tools)
            return encode_text(tokenizer, template.render(*chat))
    return []


def encode_text(tokenizer: Tokenizer, text: str, add_special_tokens: bool = False) -> list[int]:
    """With `add_special_tokens`, it starts with any BOS that the model wants, but only once."""
    try:
        text.encode()
    except UnicodeEncodeError:
        raise UsageError("the prompt is not UTF-8") from None
    if MARK in text:
        return tokenizer.encode_escaped(text)
    ids = tokenizer.encode(text, add_special_tokens)
    return ids[tokenizer.to_continue(ids)] if add_special_tokens else ids


def as_token_ids(value: object) -> list[int] | None:
    """A list or a NumPy vector of integers, or None for anything else."""
    if isinstance(value, np.ndarray):
        value = value.tolist()
    if not isinstance(value, Sequence) or isinstance(value, str | bytes | bytearray):
        return None
    kinds = set(map(type, value))
    if bool not in kinds and all(issubclass(kind, Integral) for kind in kinds):
        return list(map(int, value))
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
    def prompt(is_on: bool) -> str:
        template = ChatTemplate.of(
            tokenizer, _with_effort(tokenizer, _switch(is_on)), has_tools=False
        )
        return template.render(*prepare_chat(tokenizer, template, [QUESTION], []))

    with suppress(TemplateError):
        if prompt(True) == prompt(False):
            flag = "--think" if think else "--no-think"
            name = flag if Wording.is_command_line else f"think={think}"
            warn(f"{name} changes nothing, since the chat template has no switch for reasoning")


def _with_effort(tokenizer: Tokenizer, variables: dict[str, Any]) -> dict[str, Any]:
    """Inkling's template has no switch for reasoning, but an effort that may be none."""
    if variables.get("enable_thinking") is False and Markers.of(tokenizer).writes_blocks:
        return {"reasoning_effort": "none"} | variables
    return variables


def _switch(think: bool | None) -> dict[str, bool]:
    """Most templates read the first of these, and DeepSeek's and Granite's the second."""
    return {} if think is None else {"enable_thinking": think, "thinking": think}


def _is_chat(prompt: object) -> bool:
    if not (isinstance(prompt, Sequence) and prompt):
        return False
    return all(isinstance(message, Mapping) and "role" in message for message in prompt)


def _encode(tokenizer: Tokenizer, text: str, context: int, add_special_tokens: bool) -> list[int]:
    counter = TokenCounter(context)
    # Without its marks, a text has no more tokens than with them.
    plain = unescape(text)
    for end in range(CHARACTERS_AT_ONCE, len(plain), CHARACTERS_AT_ONCE):
        counter.add(tokenizer, plain[end - CHARACTERS_AT_ONCE : end])
    if len(ids := encode_text(tokenizer, text, add_special_tokens)) >= context:
        raise PromptTooLongError(f"{len(ids):,}", context)
    bos = tokenizer.bos_id
    return [bos] if not ids and bos is not None else ids
