"""A record for each quantization type."""

from . import float8, k_quants, raw_only, small_blocks
from .record import QuantType

RECORDS = {
    record.name: record
    for module in (k_quants, small_blocks, raw_only, float8)
    for record in module.RECORDS
}


def record_of(name: str) -> QuantType:
    """The type's record. The default has no kernels, and one fp16 scale at the block's start."""
    return RECORDS.get(name) or QuantType(name)
