"""Limits on the sizes and counts in a file, which bound a reader's work. SPEC.md lists them."""

from .errors import FormatError

MIB = 1 << 20

MAX_TENSORS = 16_384
MAX_KEYS = 16_384
MAX_SHARDS = 512
MAX_RANK = 32
MAX_WEIGHTS = 1 << 48
MAX_NAME_BYTES = 65_535
MAX_ALL_NAMES_BYTES = 4 * MIB
MAX_GGUF_HEADER_BYTES = 128 * MIB
MAX_STRINGS = 3_500_000
MAX_ARRAYS = 131_072
MAX_NESTING = 16

MAX_ARTIFACT_HEADER_BYTES = 32 * MIB
MAX_MANIFEST_VALUES = 1_600_000
MAX_CHUNKS = 524_288
MAX_CHUNK_BYTES = 32 * MIB
MAX_LAYOUTS = 64
MAX_PLANES = 4
MAX_PIECES = 256
MAX_MODES = 24
MAX_FIELD_BITS = 64
MAX_TILE_ROWS = 256
MAX_TILE_BYTES = 65_536
MAX_ALIGNMENT = 4096

# Keeps a tile row of any shipped layout within one chunk.
MAX_PACKED_ROW_BYTES = MIB // 2


def enforce(what: str, found: int, limit: int) -> None:
    if found > limit:
        raise FormatError(f"{what} is {found:,}, over the limit of {limit:,}")
