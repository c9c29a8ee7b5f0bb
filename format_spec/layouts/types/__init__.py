"""A record for each quantization type."""

from . import k_quants, others, small_blocks
from .record import QuantType

RECORDS = {record.name: record for m in (k_quants, small_blocks, others) for record in m.RECORDS}


def record_of(name: str) -> QuantType:
    """A type with no record of its own has no kernels, and starts with its one scale."""
    return RECORDS.get(name) or QuantType(name)
