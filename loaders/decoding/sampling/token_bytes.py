"""The bytes that each token adds to a reply's text."""

import re
from collections.abc import Callable

from gguf.vocab import bytes_to_unicode

from qpack.loaders.models.tokenizer.interface import Tokenizer
from qpack.loaders.models.tokenizer.vocabulary import SPACE

_BYTE_TOKEN = re.compile(r"<0x([0-9A-Fa-f]{2})>")
_CHECKED_AT_ONCE = 256


def token_bytes(tokenizer: Tokenizer, rows: int) -> list[bytes]:
    """One item for each of `rows` logits. It is empty for a token that does not print as text."""
    read = _reader_for(tokenizer)
    found = [b""] * rows
    texts = {}
    reserved = tokenizer.reserved_spellings
    for token in range(min(len(tokenizer), rows)):
        spelling = tokenizer.token(token)
        if spelling in reserved:
            continue
        found[token] = read(spelling)
        try:
            texts[token] = found[token].decode()
        except UnicodeDecodeError:
            # It is part of a character, unless it has a byte that UTF-8 never does.
            if b"\xff" in found[token]:
                found[token] = b""
    for token in _misread(tokenizer, texts):
        found[token] = b""
    return found


def _reader_for(tokenizer: Tokenizer) -> Callable[[str], bytes]:
    """Byte-level vocabularies spell each byte as a visible character, and so a space too."""
    characters = bytes_to_unicode()
    sample = "".join(map(tokenizer.token, tokenizer.encode("a a", add_special_tokens=False)))
    if characters[ord(" ")] not in sample:
        return _read_sentencepiece
    to_latin1 = {ord(character): byte for byte, character in characters.items()}
    alphabet = set(characters.values())

    def read_byte_level(spelling: str) -> bytes:
        if alphabet.issuperset(spelling):
            return spelling.translate(to_latin1).encode("latin-1")
        return spelling.encode()

    return read_byte_level


def _read_sentencepiece(spelling: str) -> bytes:
    if byte := _BYTE_TOKEN.fullmatch(spelling):
        return bytes.fromhex(byte[1])
    return spelling.replace(SPACE, " ").encode()


def _misread(tokenizer: Tokenizer, texts: dict[int, str]) -> list[int]:
    """The tokens that do not print as they are spelled, such as unused ones."""
    # A text's first token may lose its leading space.
    before = tokenizer.encode("a", add_special_tokens=False)
    start = len(tokenizer.decode(before))

    def print_as_spelled(tokens: list[int]) -> bool:
        printed = tokenizer.decode(before + tokens)[start:]
        return printed == "".join(texts[token] for token in tokens)

    ids = list(texts)
    misread = []
    for first in range(0, len(ids), _CHECKED_AT_ONCE):
        group = ids[first : first + _CHECKED_AT_ONCE]
        if not print_as_spelled(group):
            misread += [token for token in group if not print_as_spelled([token])]
    return misread
