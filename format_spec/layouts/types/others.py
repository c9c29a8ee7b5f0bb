"""Codebook, ternary and 4-bit float types."""

from .record import QuantType

RECORDS = (
    # Its one scale is spread over the top nibbles of the block's last four words.
    QuantType(
        "IQ1_M", (), lambda blocks: (blocks[:, [55]] & 0xF0 | blocks[:, [53]] >> 4).view("B")
    ),
    QuantType("TQ1_0", scale_offsets=(52,)),
    QuantType("TQ2_0", scale_offsets=(64,)),
    QuantType("MXFP4", scale_offsets=()),
    QuantType("NVFP4", scale_offsets=()),
)
