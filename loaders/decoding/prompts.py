"""Tokenizes a prompt, given as plain text or as chat messages."""

import signal
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, NoReturn

from qpack.format_spec.base.errors import QpackError, UsageError

_TEMPLATE_SECONDS = 5
# The most characters a template may add to the messages, since huge output would stall tokenizing.
_TEMPLATE_CHARACTERS = 1 << 22


class _OutOfTime(BaseException):
    """A timeout. It is a BaseException, as Jinja swallows Exceptions while folding constants."""


def encode_text(tokenizer: Any, text: str) -> list[int]:
    return _encode(tokenizer, text, add_special_tokens=True)


def require_template(tokenizer: Any) -> None:
    if not tokenizer.chat_template:
        raise UsageError("the tokenizer has no chat template, so the model can only continue text")


def encode_chat(tokenizer: Any, messages: Sequence[Mapping[str, str]]) -> list[int]:
    """Tokenize a chat up to the assistant's reply. The template is untrusted, so it has limits."""
    require_template(tokenizer)
    try:
        with _time_limit(_TEMPLATE_SECONDS):
            text = tokenizer.apply_chat_template(
                messages, add_generation_prompt=True, tokenize=False
            )
    except _OutOfTime:
        raise QpackError(
            f"the chat template did not finish within {_TEMPLATE_SECONDS} seconds"
        ) from None
    except Exception as error:
        raise QpackError(f"the chat template failed: {str(error) or repr(error)}") from error
    if len(text) > _TEMPLATE_CHARACTERS + sum(len(message["content"]) for message in messages):
        raise QpackError(f"the chat template failed: it wrote {len(text):,} characters")
    return _encode(tokenizer, text, add_special_tokens=False)


def _encode(tokenizer: Any, text: str, add_special_tokens: bool) -> list[int]:
    try:
        text.encode()
    except UnicodeEncodeError:
        raise UsageError("the prompt is not UTF-8") from None
    ids: list[int] = tokenizer.encode(text, add_special_tokens=add_special_tokens, verbose=False)
    bos = tokenizer.bos_token_id
    return [bos] if not ids and bos is not None else ids


@contextmanager
def _time_limit(seconds: float) -> Iterator[None]:
    """A timeout by SIGALRM. A watchdog thread would fail: big-integer arithmetic holds the GIL."""

    def expire(*_: object) -> NoReturn:
        raise _OutOfTime

    handler = signal.signal(signal.SIGALRM, expire)
    timer = signal.setitimer(signal.ITIMER_REAL, seconds)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_REAL, *timer)
        signal.signal(signal.SIGALRM, handler)
