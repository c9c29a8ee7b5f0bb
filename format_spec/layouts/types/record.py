"""Everything that qpack knows about a quantization type, except its decoder in C++."""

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
    """Scales that are not stored as plain fp16.

    `top_bytes` takes a block's bytes at `places`, along the last axis, and returns the high bytes
    of fp16 numbers of about the same size.
    """

    places: tuple[int, ...]
    top_bytes: Callable[[Bytes], NDArray[Any]]


@dataclass(frozen=True)
class QuantType:
    """A quantization type. With `pieces`, it has kernels for raw blocks and for its `families`."""

    name: str
    # The byte offsets of a block's fp16 scales. `odd_scales` describes any other encoding.
    scale_offsets: tuple[int, ...] = (0,)
    odd_scales: OddScales | None = None
    # For types whose weights can underflow float16: the least RMS of the scales at which the
    # weights survive rounding to float16.
    least_scale: float = 0
    # The class in gguf.quants that has its codebook.
    codebook: str = ""
    # Dequantizes [block, byte] to [block, weight]. Set only where the gguf package cannot.
    decode: Callable[[Bytes], NDArray[np.float32]] | None = None
    # Set only where the gguf package lacks the type, or has the wrong size.
    type_id: int | None = None
    block_weights: int = 0
    block_bytes: int | None = None
    # Whether its range is so narrow that a converter gives a tensor a second scale, in ".scale".
    has_tensor_scale: bool = False
    # The name of its numbers' dtype, if it is not quantized.
    dtype: str = ""
    # Fields of 16 bits are fp16, and those named in `signed` are two's complement.
    fields: tuple[Field, ...] = ()
    signed: tuple[str, ...] = ()
    formula: str = ""
    pieces: Callable[[Interleave], Sequence[Piece]] | None = None
    families: tuple[str, ...] = ()
    # The planes of row32-wide, which is row32 with each scale stored as a whole byte.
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
