"""Detokenizers, built only from `tokenizers` decoders so that `save_pretrained` keeps them."""

import re
from collections.abc import Iterable
from typing import Any

from gguf import TokenType
from tokenizers import Regex, decoders, pre_tokenizers

from .vocabulary import MATCHED_WHOLE, SPACE, Vocabulary

# A temporary marker made of Unicode noncharacters, which are reserved for internal use.
_VERBATIM = "\ufdd0\ufdef\ufdd0"


def byte_level_decoder(vocabulary: Vocabulary) -> Any:
    """A ByteLevel decoder that leaves added tokens, which are plain text, unchanged.

    ByteLevel misreads such a token as bytes if all its characters are in the byte alphabet. So
    these tokens get a marker from outside that alphabet, which is removed afterwards.
    """
    alphabet = set(pre_tokenizers.ByteLevel.alphabet())
    added = vocabulary.of_types(*MATCHED_WHOLE).values()
    misread = [word for word in added if not word.isascii() and set(word) <= alphabet]
    if not misread:
        return decoders.ByteLevel()
    marking = decoders.Replace(Regex(rf"\A(?={_one_of(misread)})"), _VERBATIM)
    return decoders.Sequence([marking, decoders.ByteLevel(), decoders.Replace(_VERBATIM, "")])


def sentencepiece_decoder(adds_space: bool) -> Any:
    steps = [decoders.Replace(SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
    if adds_space:
        steps.append(decoders.Strip(" ", left=1))
    return decoders.Sequence(steps)


def silencing_unused(decoder: Any, vocabulary: Vocabulary) -> Any:
    """Decode UNUSED tokens to nothing. Making them special would also match them in input text."""
    if not (unused := vocabulary.of_types(TokenType.UNUSED)):
        return decoder
    silencing = decoders.Replace(Regex(rf"\A{_one_of(unused.values())}"), "")
    return decoders.Sequence([silencing, decoder])


def _one_of(tokens: Iterable[str]) -> str:
    """A regex that matches any of `tokens`, up to the end of the string."""
    return rf"(?:{'|'.join(map(re.escape, tokens))})\z"
