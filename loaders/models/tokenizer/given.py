"""Loads a tokenizer that the user gives in place of the file's."""

import os
from typing import Any

from transformers import AutoTokenizer, PreTrainedTokenizerBase

from qpack.format_spec.base.errors import UsageError
from qpack.loaders.core.arrays import describe


def given_tokenizer(tokenizer: object) -> Any:
    if isinstance(tokenizer, PreTrainedTokenizerBase):
        return tokenizer
    if not isinstance(tokenizer, str | os.PathLike):
        raise UsageError(f"tokenizer is {describe(tokenizer)}, not a tokenizer, name or folder")
    failure = f"cannot load the tokenizer {str(tokenizer)!r}"
    try:
        # Left unset, this makes transformers ask on stdin, where a chat's next line would answer.
        loaded: Any = AutoTokenizer.from_pretrained(tokenizer, trust_remote_code=False)
        text = loaded.decode(loaded.encode("a"), skip_special_tokens=True)
    except (KeyboardInterrupt, SystemExit):
        raise
    # tokenizers raises a plain Exception for a bad file, and a BaseException if its Rust panics.
    except BaseException as error:
        if "trust_remote_code" in str(error):
            raise UsageError(f"{failure}: it needs its own code, which qpack never runs") from None
        raise UsageError(f"{failure}: {' '.join(str(error).split())}") from error
    # From a config.json alone, transformers makes a tokenizer that has only special tokens.
    if not text.strip():
        raise UsageError(f"{failure}: it has no vocabulary, such as a tokenizer.json")
    return loaded
