"""What a weight asks of its device. Arguments arrive checked and not empty, in any strides."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import NDArray

from ..format_spec.base.digests import Bytes
from ..format_spec.base.errors import QpackError
from ..format_spec.layouts.ggml_types import decode
from ..format_spec.store import Store
from .arrays import Array, Arrays, is_torch
from .parts import Part
from .plan import Placement

# Decoding makes several temporary arrays; at this size they stay in the CPU's cache.
_WEIGHTS_AT_ONCE = 1 << 19


@dataclass(frozen=True, eq=False)
class Selection:
    """Some experts of a tensor. One that is not a stack has a single expert."""

    placement: Placement
    experts: range

    @property
    def rows(self) -> int:
        return self.placement.tensor.rows

    @property
    def cols(self) -> int:
        return self.placement.tensor.cols

    @property
    def all_rows(self) -> range:
        return range(self.experts.start * self.rows, self.experts.stop * self.rows)


class Backend(ABC):
    """The loaded tensors of one model. `device` is where its arrays live, as torch names it."""

    def __init__(self, store: Store, device: str) -> None:
        self.store, self.device = store, device
        self.closed = False
        self._arrays: dict[bool, Arrays] = {}

    def __deepcopy__(self, _: object) -> Self:
        """Weights never change, so copies of a model share them."""
        return self

    def close(self) -> None:
        self.closed = True
        self._arrays.clear()
        self.store.close()

    def check_open(self) -> None:
        if self.closed:
            raise QpackError(f"the model from {self.store.path} is closed")

    def arrays_for(self, example: object) -> Arrays:
        """torch's if `example` is its tensor or dtype, and the device's own if not."""
        torch = is_torch(example)
        if torch not in self._arrays:
            self._arrays[torch] = self._open_arrays(torch)
        return self._arrays[torch]

    def fits_float16(self, placement: Placement) -> bool:
        """Whether the weights are known to survive rounding to float16."""
        return False

    @abstractmethod
    def _open_arrays(self, torch: bool) -> Arrays: ...

    @abstractmethod
    def matmul(
        self, segments: Sequence[Selection], arrays: Arrays, x: Array, bias: Array, out: Array
    ) -> None: ...

    @abstractmethod
    def argmax(self, segments: Sequence[Selection], arrays: Arrays, x: Array) -> Array: ...

    @abstractmethod
    def topk(
        self, segments: Sequence[Selection], arrays: Arrays, x: Array, k: int
    ) -> tuple[Array, Array]: ...

    @abstractmethod
    def rows(self, selection: Selection, arrays: Arrays, ids: Array, dtype: str) -> Array: ...

    def dequantize(self, placement: Placement, rows: range, arrays: Arrays, dtype: str) -> Array:
        """Rows numbered through all experts. This and `raw_blocks` read the file."""
        values = np.empty((len(rows), placement.tensor.cols), np.float32)
        for some, decoded in self._decode(placement, rows):
            values[some.start - rows.start : some.stop - rows.start] = decoded
        return arrays.from_numpy(values, dtype)

    def raw_blocks(self, selection: Selection, arrays: Arrays) -> Array:
        part, rows = selection.placement.part, selection.all_rows
        if not part.source.row_bytes:
            blocks = self.store.read_source(part.source, range(part.source.nbytes))
        else:
            blocks = np.empty((len(rows), part.tensor.row_bytes), np.uint8)
            for group in part.groups(self.store, rows):
                blocks[group.start - rows.start : group.stop - rows.start] = self._read(part, group)
        return arrays.from_numpy(blocks, "uint8")

    def _decode(
        self, placement: Placement, rows: range
    ) -> Iterator[tuple[range, NDArray[np.float32]]]:
        for group in placement.part.groups(self.store, rows):
            yield from decode_rows(placement, group, self._read(placement.part, group))

    def _read(self, part: Part, group: range) -> Bytes:
        blocks = part.read(self.store, group)
        self.store.scales.report()
        return blocks


def decode_rows(
    placement: Placement, rows: range, blocks: Bytes
) -> Iterator[tuple[range, NDArray[np.float32]]]:
    """The values of [row, byte] blocks, a few rows at a time."""
    tensor = placement.tensor
    step = max(1, _WEIGHTS_AT_ONCE // tensor.cols)
    for first in range(0, len(rows), step):
        values = decode(tensor.type, blocks[first : first + step])
        yield rows[first : first + step], values.reshape(-1, tensor.cols)
