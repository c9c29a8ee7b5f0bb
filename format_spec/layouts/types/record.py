"""Everything that qpack knows about a quantization type, but for its decoder in CUDA."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import gguf
import numpy as np
from numpy.typing import NDArray

from qpack.format_spec.base.digests import Bytes
from qpack.format_spec.layouts.contracts import Field, Piece, Plane
from qpack.format_spec.layouts.interleave import Interleave


@dataclass(frozen=True)
class OddScales:
    """`top_bytes` turns a block's bytes at `places`, as the last axis, into like fp16 numbers'."""

    places: tuple[int, ...]
    top_bytes: Callable[[Bytes], NDArray[Any]]


@dataclass(frozen=True)
class QuantType:
    """A type with `pieces` has kernels for its raw blocks, and for the tiles of its `families`."""

    name: str
    # Where a raw block keeps its fp16 scales; or how it keeps them, if in some other way.
    scale_offsets: tuple[int, ...] = (0,)
    odd_scales: OddScales | None = None
    # If weights have bits below float16's last place: the root mean square that the scales need,
    # for the weights to survive rounding to it.
    least_scale: float = 0
    # The class in gguf.quants that has its codebook.
    codebook: str = ""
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

    @property
    def codebook_values(self) -> NDArray[np.int8]:
        source = getattr(gguf.quants, self.codebook)
        source.init_grid()
        return np.array(source.kvalues if source.grid is None else source.grid, np.int8).ravel()

    def field_value(self, name: str, bits: int) -> float | int:
        if any(field.name == name and field.bits == 16 for field in self.fields):
            return float(np.uint16(bits).view(np.float16))
        return int(np.uint8(bits).view(np.int8)) if name in self.signed else bits
