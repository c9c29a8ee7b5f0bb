"""Types that are never packed into tiles, so that their contracts give only the block size."""

from typing import Any

import gguf
import numpy as np
from numpy.typing import NDArray

from qpack.format_spec.base.digests import Bytes
from qpack.format_spec.layouts.contracts import Field, Piece
from .record import OddScales, QuantType


def _opaque(name: str, **facts: Any) -> QuantType:
    nbytes = facts.get("block_bytes") or gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[name]][1]
    pieces = [Piece("byte", 0, f"b:8:1 k:{nbytes}:8")]
    return QuantType(name, fields=(Field("byte", nbytes, 8),), pieces=lambda _: pieces, **facts)


def _grid(name: str, **facts: Any) -> QuantType:
    return _opaque(name, codebook=name, least_scale=2**-16, **facts)


def _signs_times_scale(blocks: Bytes) -> NDArray[np.float32]:
    scales = blocks[:, :2].view(np.float16).astype(np.float32)
    return np.where(np.unpackbits(blocks[:, 2:], axis=1, bitorder="little"), scales, -scales)


def _bit_pairs_times_scale(blocks: Bytes) -> NDArray[np.float32]:
    scales = blocks[:, :2].view(np.float16).astype(np.float32)
    codes = blocks[:, 2:, None] >> np.array([0, 2, 4, 6], np.uint8) & 3
    return (codes.reshape(len(blocks), -1).astype(np.float32) - 1) * scales


RECORDS = (
    _grid("IQ1_S"),
    # Its one scale is spread over the top nibbles of the block's last four words.
    _grid(
        "IQ1_M",
        scale_offsets=(),
        odd_scales=OddScales((53, 55), lambda both: both[..., :1] >> 4 | both[..., 1:] & 0xF0),
    ),
    *map(_grid, ("IQ2_XXS", "IQ2_XS", "IQ2_S", "IQ3_XXS", "IQ3_S")),
    _opaque("TQ1_0", scale_offsets=(52,)),
    _opaque("TQ2_0", scale_offsets=(64,)),
    # Its E4M3 scales are divided by 128 here, as they are in its decoder.
    _opaque(
        "NVFP4",
        scale_offsets=(),
        odd_scales=OddScales((0, 1, 2, 3), lambda scales: scales >> 1 & 0x3F),
        codebook="NVFP4",
        has_tensor_scale=True,
    ),
    _opaque("Q1_0", decode=_signs_times_scale),
    _opaque("Q2_0", type_id=42, block_weights=64, block_bytes=18, decode=_bit_pairs_times_scale),
)
