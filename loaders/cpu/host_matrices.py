"""argmax and top-k on the CPU, where they cost little beside the matmul that gives the logits."""

from abc import abstractmethod
from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from qpack.format_spec.base.sizes import pieces_of
from qpack.loaders.core.arrays import Array, Arrays, ArraysFor
from qpack.loaders.core.backend import Matrices

_LOGITS_AT_ONCE = 1 << 22


class HostMatrices(Matrices):
    """NaN outranks every number, and ties go to the lowest id."""

    def __init__(self, arrays_for: ArraysFor, rows: int) -> None:
        super().__init__(arrays_for)
        self._rows = rows

    @abstractmethod
    def product(self, arrays: Arrays, x: Array) -> NDArray[np.float32]:
        """`x @ w.T`, shaped [token, row]."""

    def argmax(self, arrays: Arrays, x: Array) -> Array:
        ids = [logits.argmax(1) for logits in self._logits(arrays, x)]
        return arrays.from_numpy(np.concatenate(ids), "int64")

    def topk(self, arrays: Arrays, x: Array, k: int) -> tuple[Array, Array]:
        found = [_best(logits, k) for logits in self._logits(arrays, x)]
        values, ids = map(np.concatenate, zip(*found, strict=True))
        return arrays.from_numpy(values, "float32"), arrays.from_numpy(ids, "int64")

    def _logits(self, arrays: Arrays, x: Array) -> Iterator[NDArray[np.float32]]:
        x = x.reshape(-1, x.shape[-1])
        for tokens in pieces_of(len(x), max(1, _LOGITS_AT_ONCE // self._rows)):
            yield self.product(arrays, x[tokens.start : tokens.stop])


def _best(logits: NDArray[np.float32], k: int) -> tuple[NDArray[np.float32], NDArray[np.int64]]:
    """Sorts keys that hold a logit's rank above its id, since partitioning is not stable."""
    bits = logits.view(np.int32)
    sizes = (bits & 0x7FFFFFFF).astype(np.int64)
    ranks = np.where(np.isnan(logits), -0x7FFFFFFF, np.where(bits < 0, sizes, -sizes))
    keys = np.partition(ranks << 32 | np.arange(logits.shape[1]), k - 1)[:, :k]
    ids = np.sort(keys) & 0xFFFFFFFF
    return np.take_along_axis(logits, ids, 1), ids
