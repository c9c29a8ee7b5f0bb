"""XXH3-128 checksums and canonical JSON. Checksums detect corruption; they are not signatures."""

from typing import TypeAlias

import msgspec
import numpy as np
import xxhash
from numpy.typing import NDArray

Bytes: TypeAlias = NDArray[np.uint8]


def digest(data: bytes | memoryview) -> str:
    # Not every release of xxhash lets go of the GIL in its one-call functions.
    running = running_digest()
    running.update(data)
    return running.hexdigest()


def running_digest() -> xxhash.xxh3_128:
    return xxhash.xxh3_128()


def canonical_json(value: object) -> bytes:
    """UTF-8 with sorted keys and no white space."""
    return msgspec.json.encode(value, order="sorted")
