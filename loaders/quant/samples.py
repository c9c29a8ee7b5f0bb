"""Random but valid blocks, for checking and timing kernels."""

import numpy as np

from qpack.format_spec.base.digests import Bytes
from qpack.format_spec.layouts.ggml_types import GgmlType
from qpack.format_spec.layouts.types import record_of

# Scales that are not plain fp16 are drawn at random, and kept if they are of similar magnitude.
_DRAWS = 1 << 16
_TOP_BYTES = range(1, 11)


def random_blocks(kind: GgmlType, rows: int, cols: int, random: np.random.Generator) -> Bytes:
    """Random blocks, shaped [row, byte]. Some scales are fp16 subnormals, as in real models."""
    count = rows * cols // kind.block_weights
    blocks = np.frombuffer(bytearray(random.bytes(count * kind.block_bytes)), np.uint8)
    for offset in kind.scale_offsets:
        scales = random.uniform(2e-5, 2e-4, (count, 1)).astype(np.float16)
        blocks.reshape(count, -1)[:, offset : offset + 2] = scales.view(np.uint8)
    if odd := record_of(kind.name).odd_scales:
        drawn = random.integers(0, 256, (_DRAWS, len(odd.places)), np.uint8)
        fitting = drawn[np.isin(odd.top_bytes(drawn), _TOP_BYTES).all(axis=1)]
        blocks.reshape(count, -1)[:, odd.places] = random.choice(fitting, count)
    return blocks.reshape(rows, -1)
