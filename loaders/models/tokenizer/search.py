"""Finds the tokens and merges that can occur in a text, without decoding the others.

A string can occur only if its first bytes do. Those are hashed, so a few others are found too.
"""

import numpy as np
from numpy.typing import NDArray

from qpack.format_spec.gguf.strings import Strings, words_at

# Of a merge's first 8 bytes, one may be the space between its halves.
_PREFIX_BYTES = 7
_HASH_BITS = 22
# Fibonacci hashing's multiplier: 2**64 over the golden ratio.
_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)


class Substrings:
    """The hashes of the short substrings of a text."""

    def __init__(self, text: str) -> None:
        words = words_at(text.encode() + bytes(7))
        self._table = np.zeros(1 << _HASH_BITS, np.bool_)
        for length in range(1, _PREFIX_BYTES + 1):
            self._table[_hashes(words, length)] = True

    def find(self, hashes: NDArray[np.int32]) -> NDArray[np.intp]:
        """The indices of the strings, given by their hashes, that may occur in the text."""
        return np.flatnonzero(self._table.take(hashes))


def token_hashes(tokens: Strings) -> NDArray[np.int32]:
    return _hashes(tokens.prefixes, _PREFIX_BYTES)


def merge_hashes(merges: Strings) -> NDArray[np.int32]:
    """The hashes of the tokens that merges make: each is a merge without its separating space."""
    words = merges.prefixes
    # The lowest bit of each byte that is a space, other than the first byte.
    spaces = (words.view(np.uint8) == ord(" ")).view(np.uint64)
    spaces &= ~np.uint64(1)
    before_space = ~spaces & (spaces - np.uint64(1))
    joined = (words & before_space) | ((words >> np.uint64(8)) & ~before_space)
    return _hashes(joined, _PREFIX_BYTES)


def _hashes(words: NDArray[np.uint64], length: int) -> NDArray[np.int32]:
    """The hash of the first `length` bytes of each word."""
    mixed = words & np.uint64((1 << 8 * length) - 1)
    mixed *= _MULTIPLIER
    mixed >>= np.uint64(64 - _HASH_BITS)
    return mixed.astype(np.int32)
