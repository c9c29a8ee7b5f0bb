"""The operator that decodes blocks which are a step's input, and not one of the loaded weights."""

from dataclasses import dataclass

from qpack.format_spec.base.digests import Bytes
from qpack.format_spec.layouts.ggml_types import WEIGHT_DTYPES, GgmlType, decode
from qpack.format_spec.layouts.shipped import RAW, find_layout
from .base import Floats, Operator


@dataclass(frozen=True, eq=False)
class Dequantize(Operator):
    """`blocks` has the raw blocks of each row of `out`. Both are contiguous."""

    kind: GgmlType
    blocks: Bytes
    out: Floats

    @property
    def format(self) -> str | None:
        """The name of their layout or their dtype, or None if their type has no kernels."""
        layout = find_layout(self.kind.name, RAW)
        return layout.name if layout else WEIGHT_DTYPES.get(self.kind.name)

    def run_in_numpy(self) -> None:
        self.out[...] = decode(self.kind, self.blocks).reshape(self.out.shape)
