"""Detokenizers, built only from `tokenizers` decoders so that `save_pretrained` keeps them."""

import re
from collections.abc import Iterable

from gguf import TokenType
from tokenizers import Regex, decoders, pre_tokenizers

from .vocabulary import MATCHED_WHOLE, SPACE, Vocabulary

# A temporary marker made of Unicode noncharacters, which are reserved for internal use.
_VERBATIM = "\ufdd0\ufdef\ufdd0"
# This and its id follow the spelling of a token that needs one of its own.
_ALIAS = "\ufdd1\ufdef\ufdd1"


def byte_level_decoder(vocabulary: Vocabulary) -> decoders.Decoder:
    """A ByteLevel decoder that leaves added tokens, which are plain text, unchanged.

    ByteLevel misreads such a token as bytes if all its characters are in the byte alphabet. So
    these tokens get a marker from outside that alphabet, which is removed afterwards.
    """
    alphabet = set(pre_tokenizers.ByteLevel.alphabet())
    added = vocabulary.of_types(*MATCHED_WHOLE).values()
    misread = [word for word in added if not word.isascii() and set(word) <= alphabet]
    if not misread:
        return decoders.ByteLevel()
    marking = decoders.Replace(Regex(rf"\A(?={_any_of(misread)})"), _VERBATIM)
    return decoders.Sequence([marking, decoders.ByteLevel(), decoders.Replace(_VERBATIM, "")])


def sentencepiece_decoder(adds_space: bool) -> decoders.Decoder:
    steps = [decoders.Replace(SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
    if adds_space:
        steps.append(decoders.Strip(" ", left=1))
    return decoders.Sequence(steps)


def aliases_for(vocabulary: Vocabulary, ids: dict[str, int]) -> dict[int, str]:
    """Spellings for the tokens that are not among `ids`, since the library needs one for each id.

    These are the empty tokens, and those that are spelled like another.
    """
    aliases = {}
    for index in sorted(set(range(len(vocabulary.tokens))) - set(ids.values())):
        is_unused = vocabulary.types[index] == TokenType.UNUSED
        aliases[index] = f"{'' if is_unused else vocabulary.tokens[index]}{_ALIAS}{index}"
    return aliases


def without_alias(token: str) -> str:
    return token.partition(_ALIAS)[0]


def printing_as_stated(
    decoder: decoders.Decoder, vocabulary: Vocabulary, aliases: dict[int, str]
) -> decoders.Decoder:
    """Decode aliases as their tokens, and UNUSED tokens to nothing.

    Making those special would also match them in input text.
    """
    steps: list[decoders.Decoder] = []
    unused = vocabulary.of_types(TokenType.UNUSED)
    if silent := [token for index, token in unused.items() if index not in aliases]:
        steps.append(decoders.Replace(Regex(rf"\A{_any_of(silent)}"), ""))
    if aliases:
        steps.append(decoders.Replace(Regex(rf"{_ALIAS}\d+\z"), ""))
    return decoders.Sequence([*steps, decoder]) if steps else decoder


def _any_of(tokens: Iterable[str]) -> str:
    """A regex that matches any of `tokens`, up to the end of the string."""
    return rf"(?:{'|'.join(map(re.escape, tokens))})\z"
