"""Detokenizers, built only from `tokenizers` decoders so that `save_pretrained` keeps them."""

import re
from collections.abc import Iterable
from typing import Any

from gguf import TokenType
from tokenizers import Regex, decoders, pre_tokenizers

from .vocabulary import MATCHED_WHOLE, Vocabulary

SPACE = "\N{LOWER ONE EIGHTH BLOCK}"

# A temporary marker made of Unicode noncharacters, which are reserved for internal use.
_VERBATIM = "\ufdd0\ufdef\ufdd0"


def byte_level_decoder(vocabulary: Vocabulary) -> Any:
    """A ByteLevel decoder that leaves added tokens, which are plain text, unchanged.

    ByteLevel misreads such a token as bytes if all its characters are in the byte alphabet. So
    these tokens get a marker from outside that alphabet, which is removed afterwards.
    """
    alphabet = set(pre_tokenizers.ByteLevel.alphabet())
    added = vocabulary.of_types(*MATCHED_WHOLE)
    steps: list[Any] = [decoders.ByteLevel()]
    if misread := [word for word in added if not word.isascii() and set(word) <= alphabet]:
        marking = decoders.Replace(Regex(rf"\A(?={_one_of(misread)})"), _VERBATIM)
        steps = [marking, *steps, decoders.Replace(_VERBATIM, "")]
    steps = [*_silencing_unused(vocabulary), *steps]
    return decoders.Sequence(steps) if steps[1:] else steps[0]


def sentencepiece_decoder(vocabulary: Vocabulary, adds_space: bool) -> Any:
    steps = [decoders.Replace(SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
    stripping = [decoders.Strip(" ", left=1)] * adds_space
    return decoders.Sequence([*_silencing_unused(vocabulary), *steps, *stripping])


def _silencing_unused(vocabulary: Vocabulary) -> list[Any]:
    """Decode UNUSED tokens to nothing. Making them special would also match them in input text."""
    unused = vocabulary.of_types(TokenType.UNUSED)
    return [decoders.Replace(Regex(rf"\A{_one_of(unused)}"), "")] if unused else []


def _one_of(tokens: Iterable[str]) -> str:
    """A regex that matches any of `tokens`, up to the end of the string."""
    return rf"(?:{'|'.join(map(re.escape, tokens))})\z"
