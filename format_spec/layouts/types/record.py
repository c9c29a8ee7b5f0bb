"""Everything that qpack knows about a quantization type, but for its decoder in CUDA."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from qpack.format_spec.base.digests import Bytes
from ..contracts import Field, Piece, Plane
from ..interleave import Interleave


@dataclass(frozen=True)
class QuantType:
    """A type with `pieces` has kernels for its raw blocks, and for the tiles of its `families`."""

    name: str
    # Where a raw block keeps its fp16 scales; or if one is scattered, how to gather its top byte.
    scale_offsets: tuple[int, ...] = (0,)
    gather_scale: Callable[[Bytes], Bytes] | None = None
    # Only where the gguf package has it wrong.
    block_bytes: int | None = None
    # Fields of 16 bits are fp16, and those named in `signed` are two's complement.
    fields: tuple[Field, ...] = ()
    signed: tuple[str, ...] = ()
    formula: str = ""
    pieces: Callable[[Interleave], Sequence[Piece]] | None = None
    families: tuple[str, ...] = ()
    # row32 with scales as whole bytes.
    wide_planes: tuple[Plane, ...] = ()

    def field_value(self, name: str, bits: int) -> float | int:
        if any(field.name == name and field.bits == 16 for field in self.fields):
            return float(np.uint16(bits).view(np.float16))
        return int(np.uint8(bits).view(np.int8)) if name in self.signed else bits
