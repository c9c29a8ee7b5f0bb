"""A transformers tokenizer as qpack's `Tokenizer`."""

import importlib
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from typing import Any

from qpack.format_spec.base.errors import QpackError, UsageError
from .decoding import without_alias
from .escaping import encode_escaped
from .interface import Tokenizer


class WrappedTokenizer(Tokenizer):
    """It takes the template and the special tokens as they are now, so wrap anew for each use."""

    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        # vLLM's tokenizers for Mistral's format lack these two.
        self.chat_template = getattr(tokenizer, "chat_template", None)
        self.special_tokens = dict(getattr(tokenizer, "special_tokens_map", {}))
        self.bos_id = tokenizer.bos_token_id
        self.eos_id = tokenizer.eos_token_id

    def __len__(self) -> int:
        return len(self._tokenizer)

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        # Otherwise transformers warns of a text that is longer than the model's context.
        quiet = {"verbose": False} if hasattr(self._tokenizer, "model_max_length") else {}
        return list(self._tokenizer.encode(text, add_special_tokens=add_special_tokens, **quiet))

    def encode_as_text(self, text: str) -> list[tuple[int, int]]:
        found = self._tokenizer(
            text,
            add_special_tokens=False,
            split_special_tokens=True,
            return_offsets_mapping=True,
            verbose=False,
        )
        starts = [start for start, _ in found.offset_mapping]
        return list(zip(starts, found.input_ids, strict=True))

    def encode_escaped(self, text: str) -> list[int]:
        if not hasattr(self._tokenizer, "backend_tokenizer"):
            raise UsageError(
                "a message spells a control token, which only a tokenizer with a tokenizer.json "
                "can keep as text"
            )
        return encode_escaped(self._tokenizer.backend_tokenizer, text)

    def decode(self, ids: Sequence[int], skip_special_tokens: bool = True) -> str:
        return str(self._tokenizer.decode(list(ids), skip_special_tokens=skip_special_tokens))

    def token(self, index: int) -> str:
        return without_alias(str(self._tokenizer.convert_ids_to_tokens([index])[0]))

    def control_tokens(self) -> dict[int, str]:
        added = self._tokenizer.added_tokens_decoder
        return {
            index: without_alias(token.content) for index, token in added.items() if token.special
        }

    @cached_property
    def added_spellings(self) -> frozenset[str]:
        return frozenset(token.content for token in self._tokenizer.added_tokens_decoder.values())


def is_from_transformers(tokenizer: object) -> bool:
    return any(kind.__name__ == "PreTrainedTokenizerBase" for kind in type(tokenizer).__mro__)


def load_with_transformers(name: str | os.PathLike[str]) -> Any:
    """The transformers tokenizer of a folder or a Hub repository."""
    with loading_tokenizer(name):
        # transformers is optional, and only this way of giving a tokenizer needs it.
        auto = importlib.import_module("transformers").AutoTokenizer
        # Left unset, this makes transformers ask on stdin, where a chat's next line would answer.
        loaded = auto.from_pretrained(name, trust_remote_code=False)
        text = loaded.decode(loaded.encode("a"), skip_special_tokens=True)
        # From a config.json alone, transformers makes a tokenizer that has only special tokens.
        if not text.strip():
            raise ValueError("it has no vocabulary, such as a tokenizer.json")
    return loaded


@contextmanager
def loading_tokenizer(name: str | os.PathLike[str]) -> Iterator[None]:
    """Turn whatever a library raises for a tokenizer that the user gave into a UsageError."""
    try:
        yield
    except (KeyboardInterrupt, SystemExit, QpackError):
        raise
    # tokenizers raises a plain Exception for a bad file, and a BaseException if its Rust panics.
    except BaseException as error:
        failure = f"cannot load the tokenizer {str(name)!r}"
        if "trust_remote_code" in str(error):
            raise UsageError(f"{failure}: it needs its own code, which qpack never runs") from None
        raise UsageError(f"{failure}: {' '.join(str(error).split())}") from error
