"""From tokens back to text, in steps that `save_pretrained` keeps."""

import re
from collections.abc import Iterable
from typing import Any

from gguf import TokenType
from tokenizers import Regex, decoders, pre_tokenizers

from .vocabulary import MATCHED_WHOLE, Vocabulary

SPACE = "\N{LOWER ONE EIGHTH BLOCK}"

# Unicode keeps these for a program's own use.
_VERBATIM = "\ufdd0\ufdef\ufdd0"


def byte_level_decoder(vocabulary: Vocabulary) -> Any:
    """An added word is plain text, which ByteLevel misreads if its letters all stand for bytes.

    It leaves a token with any other letter alone, so such words carry one while they pass it.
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
    """They stand for no text. Made special, they would be found in text that spells them."""
    unused = vocabulary.of_types(TokenType.UNUSED)
    return [decoders.Replace(Regex(rf"\A{_one_of(unused)}"), "")] if unused else []


def _one_of(tokens: Iterable[str]) -> str:
    """A pattern for the rest of a token."""
    return rf"(?:{'|'.join(map(re.escape, tokens))})\z"
