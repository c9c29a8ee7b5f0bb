"""Holds a reply's answer to a JSON schema, through llguidance."""

import json
from collections.abc import Collection, Mapping, Sequence
from functools import lru_cache
from pathlib import Path

import numpy as np
from llguidance import LLMatcher, LLParserLimits, LLTokenizer, TokenizerWrapper
from numpy.typing import NDArray

from qpack.format_spec.base.errors import QpackError, UsageError, os_errors
from qpack.loaders.core.arrays import describe
from qpack.loaders.decoding.text.reasoning import Phase, ReasoningTracker
from qpack.loaders.models.tokenizer.interface import Tokenizer
from qpack.system.scripts import start_script
from .token_bytes import token_bytes

# Enough to indent JSON. A model that may write any amount of whitespace can do so for ever.
_WHITESPACE = r" |\n{1,2}[ \t]{0,20}"
# With no forcing, the model also picks the tokens for text that the schema dictates, so llguidance
# never has to tokenize. The blanks are those after reasoning, or of SentencePiece's first token.
_GRAMMAR = r"""
%llguidance {"no_forcing": true}
start: /[ \n]{1,2}/? answer
answer: %json """
_LIMITS = LLParserLimits(verbose_errors=False)
_SECONDS_TO_COMPILE = 2


def grammar_of(schema: object) -> str:
    """llguidance's grammar for a schema. It refuses any that it could not enforce in full."""
    if schema is True:
        schema = {}
    if not isinstance(schema, Mapping):
        raise UsageError(f"the schema is {describe(schema)}; it must be a JSON object, or a dict")
    try:
        options = {"whitespace_pattern": _WHITESPACE, **schema.get("x-guidance", {})}
        text = json.dumps({**schema, "x-guidance": options}, allow_nan=False)
    except (TypeError, ValueError, RecursionError) as failure:
        raise UsageError(f"the schema cannot be read as JSON: {failure}") from None
    _check_in_another_process(text)
    return _GRAMMAR + text


@lru_cache(maxsize=32)
def _check_in_another_process(schema: str) -> None:
    """A long chain of references overflows llguidance's stack, and a wide object takes minutes."""
    script = Path(__file__).with_name("schema_process.py")
    with os_errors("start Python to check the schema"):
        process = start_script(script, str(_SECONDS_TO_COMPILE))
    with process:
        error, _ = process.communicate(schema.encode())
    if process.returncode:
        raise _refusal(
            f"it takes over {_SECONDS_TO_COMPILE} seconds to compile, or its references are "
            "nested too deeply"
        )
    if error:
        raise _refusal(error.decode())


class SchemaVocabulary:
    """A model's tokens in llguidance's form, which takes about a second to build for a large one.

    `rows` is the number of logits, which may be more than that of tokens.
    """

    def __init__(self, tokenizer: Tokenizer, rows: int) -> None:
        self.rows = rows
        self._tokenizer = LLTokenizer(
            TokenizerWrapper(_Tokens(token_bytes(tokenizer, rows))),
            slices=LLTokenizer.json_slices(),
        )

    def matcher(self, grammar: str) -> LLMatcher:
        matcher = LLMatcher(self._tokenizer, grammar, log_level=0, limits=_LIMITS)
        if matcher.is_error():
            raise _refusal(matcher.get_error())
        return matcher


class _Tokens:
    """What `TokenizerWrapper` reads. A model has several stop tokens, so the EOS is an extra."""

    bos_token_id = None

    def __init__(self, tokens: Sequence[bytes]) -> None:
        self.tokens = [*tokens, b""]
        self.eos_token_id = len(tokens)

    def __call__(self, _: bytes) -> list[int]:
        return []


class SchemaConstraint:
    """Leaves reasoning free, and lets a reply stop only once its answer is whole."""

    def __init__(
        self,
        vocabulary: SchemaVocabulary,
        grammar: str,
        reasoning: ReasoningTracker,
        stop_tokens: Collection[int],
    ) -> None:
        self._rows = vocabulary.rows
        self._stop_tokens = [token for token in stop_tokens if token < self._rows]
        if not self._stop_tokens:
            raise UsageError("the model has no stop token, so it could not end a schema's answer")
        self._matcher = vocabulary.matcher(grammar)
        self._reasoning = reasoning
        # Whether the reply is partway through a marker for reasoning that cannot be JSON.
        self._is_opening = False

    def allowed(self) -> NDArray[np.bool_]:
        if self._reasoning.phase is Phase.REASONING:
            allowed = np.ones(self._rows, bool)
            allowed[self._stop_tokens] = False
            return allowed
        allowed = np.zeros(self._rows, bool) if self._is_opening else self._allowed_in_answer()
        allowed[self._reasoning.opening_tokens()] = True
        return allowed

    def add(self, token: int) -> None:
        if token in self._stop_tokens:
            return
        phase = self._reasoning.phase
        if phase is Phase.ANSWER:
            self._matcher.consume_token(token)
            return
        self._reasoning.add(token)
        if self._reasoning.phase is Phase.REASONING:
            # What the matcher has had, such as the bracket of [THINK], was not the answer.
            if phase is Phase.UNDECIDED:
                self._matcher.reset()
            self._is_opening = False
        elif phase is Phase.UNDECIDED and not self._is_opening:
            self._is_opening = not self._matcher.try_consume_tokens([token])

    def _allowed_in_answer(self) -> NDArray[np.bool_]:
        bits = np.frombuffer(self._matcher.compute_bitmask(), np.uint8)
        if self._matcher.is_error():
            raise QpackError(f"cannot follow the schema: {_one_line(self._matcher.get_error())}")
        allowed = np.unpackbits(bits, count=self._rows, bitorder="little").view(bool)
        allowed[self._stop_tokens] = self._matcher.is_accepting()
        return allowed


def _refusal(error: str) -> UsageError:
    return UsageError(f"the schema cannot be enforced: {_one_line(error)}")


def _one_line(error: str) -> str:
    return " ".join(error.split())
