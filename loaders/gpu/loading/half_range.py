"""Detect, during a load, the matrices that would overflow or underflow in float16."""

import threading
from collections import defaultdict
from collections.abc import Iterator
from typing import TypeVar

import numpy as np
from numpy.typing import NDArray

from qpack.format_spec.artifact.manifest import Tensor
from qpack.format_spec.artifact.scales import scale_tops
from qpack.format_spec.artifact.transforms import Tiling
from qpack.format_spec.base.digests import Bytes
from qpack.format_spec.layouts.types import record_of

# The top byte of 8 in float16. No type multiplies a scale by more than 4,096.
_LARGE_SCALE = 0x48
_SQUARES = (np.arange(_LARGE_SCALE, dtype=np.uint16) << 8).view(np.float16).astype(float) ** 2
# As the top 16 bits of a float32: 65,280 (just under float16's maximum), and the sign bit.
_LARGE_NUMBER = 0x477F
_SIGN = 0x8000
_SMALLEST_NORMAL = 2.0**-14
_SAMPLE_STEP = 64

_Item = TypeVar("_Item", bound=np.generic)


class HalfRange:
    """Finds the tensors that do not fit float16. Any thread can pass it any part of a tensor.

    Most quantized weights can only be too large, since they are multiples of the smallest float16.
    Other weights can also be too small: the root mean square of each expert's nonzero values must
    be a normal float16, and that of its scales at least their type's `least_scale`.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._too_large: set[str] = set()
        self._surplus: dict[tuple[str, int], float] = defaultdict(float)

    @property
    def exceeded_by(self) -> frozenset[str]:
        too_small = {name for (name, _), surplus in self._surplus.items() if surplus < 0}
        return frozenset(self._too_large | too_small)

    def look_at_blocks(
        self, tensor: Tensor, start: int, data: Bytes, tiling: Tiling | None
    ) -> None:
        """Check the scales in raw blocks or tiles. `data` starts at byte `start` of the tensor."""
        tops = scale_tops(tensor.type, data, tiling).ravel()
        if tops.max(initial=0) >= _LARGE_SCALE:
            self._too_large.add(tensor.name)
        elif tops.size and (least := record_of(tensor.type.name).least_scale):
            expert_bytes = (tiling or tensor).nbytes // tensor.experts
            first = start * tops.size // data.size
            each = expert_bytes * tops.size // data.size
            for expert, own in _by_expert(tops, first, each):
                counts = np.bincount(own, minlength=_LARGE_SCALE)
                self._add(tensor, expert, float(counts @ _SQUARES) / least**2 - own.size)

    def look_at_numbers(self, tensor: Tensor, start: int, data: Bytes, item_bytes: int) -> None:
        """Check float32 or bfloat16 values. `data` starts at element `start` of the tensor."""
        tops = data.reshape(-1).view(np.uint16)[item_bytes // 2 - 1 :: item_bytes // 2]
        if max(int(tops.view(np.int16).max()), int(tops.max()) - _SIGN) >= _LARGE_NUMBER:
            self._too_large.add(tensor.name)
            return
        for expert, own in _by_expert(tops, start, tensor.rows * tensor.cols):
            # For ordinary weights a sample reaches the threshold, even if the rest were zero.
            surplus = _energy(own[::_SAMPLE_STEP]) - own.size
            if surplus < 0:
                surplus = _energy(own) - int(np.count_nonzero(own & _SIGN - 1))
            self._add(tensor, expert, surplus)

    def _add(self, tensor: Tensor, expert: int, surplus: float) -> None:
        with self._lock:
            self._surplus[tensor.name, expert] += surplus


def _by_expert(
    items: NDArray[_Item], start: int, each: int
) -> Iterator[tuple[int, NDArray[_Item]]]:
    for expert in range(start // each, (start + items.size - 1) // each + 1):
        yield expert, items[max(expert * each - start, 0) : (expert + 1) * each - start]


def _energy(tops: NDArray[np.uint16]) -> float:
    """The sum of squares, in units of the smallest normal float16."""
    values = (tops.astype(np.uint32) << 16).view(np.float32) / _SMALLEST_NORMAL
    return float(np.square(values).sum())
