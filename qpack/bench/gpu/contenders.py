"""The matmul implementations that the benchmark compares on one matrix."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from qpack.bench.workload import MatrixShape
from qpack.format_spec.layouts.ggml_types import decode
from qpack.format_spec.layouts.shipped import Layout
from qpack.format_spec.layouts.targets import OLDEST_ARCH
from qpack.loaders.gpu.engines import TENSOR_CORE
from qpack.loaders.gpu.launch.matrix import Matrix
from qpack.loaders.gpu.runtime.device import Array2D
from .rig import Rig

# The relative error allowed, given that the results are fp16.
_TOLERANCE = 1e-3
_CHECKED_ROWS = 256


@dataclass(frozen=True)
class Trial:
    """A call for each copy of the weights, and a function for the last call's relative error."""

    calls: Sequence[Callable[[], object]]
    error: Callable[[], float]


class Contender(Protocol):
    nbytes: int
    tolerance: float

    def trial(self, x: NDArray[np.float16], on_device: Array2D) -> Trial | None: ...


def checked_rows(rows: int) -> NDArray[np.intp]:
    """The rows whose results are checked: evenly spaced, including the first and the last."""
    return np.unique(np.linspace(0, rows - 1, _CHECKED_ROWS).astype(np.intp))


def relative_error(found: NDArray[np.floating], expected: NDArray[np.floating]) -> float:
    return float(np.linalg.norm(found - expected) / (np.linalg.norm(expected) or 1))


class LauncherContender:
    """Anything that qpack's own launch code can run: its kernels, and cuBLAS on dense weights."""

    tolerance = _TOLERANCE

    def __init__(
        self,
        rig: Rig,
        copies: Sequence[Matrix | Array2D],
        nbytes: int,
        truth: NDArray[np.float64],
        arch: int | None = None,
        largest_batch: int | None = None,
    ) -> None:
        self._rig = rig
        self.nbytes = nbytes
        self._truth = truth
        self._layers = [rig.launcher([copy], arch) for copy in copies]
        self._largest_batch = largest_batch

    def trial(self, x: NDArray[np.float16], on_device: Array2D) -> Trial | None:
        rig = self._rig
        if self._largest_batch and len(x) > self._largest_batch:
            return None
        y = rig.table(len(x), self._layers[0].rows)

        def error() -> float:
            tokens = sorted({0, len(x) // 2, len(x) - 1})
            rows = [y.some_rows(range(token, token + 1)) for token in tokens]
            found = [
                rig.device.download(rig.stream.handle, row.address, 2 * y.cols) for row in rows
            ]
            picked = np.stack(found).view(np.float16)[:, checked_rows(y.cols)]
            return relative_error(picked, x[tokens].astype(np.float64) @ self._truth.T)

        arguments = (rig.stream, on_device, None, y, rig.scratch)
        return Trial([partial(layer.multiply, *arguments) for layer in self._layers], error)


class StagedMatrix:
    """A matrix on the GPU, as raw blocks and in its layout, with the values of its checked rows."""

    def __init__(self, rig: Rig, shape: MatrixShape) -> None:
        self.rig = rig
        self.shape = shape
        sample = shape.sample()
        self.raw = rig.raw_blocks(shape, sample)
        self.packed, self.packed_bytes = rig.packed(shape, self.raw)
        blocks = sample[checked_rows(shape.rows) % len(sample)]
        self.truth = decode(shape.kind, blocks).reshape(len(blocks), -1).astype(np.float64)

    def contenders(self) -> dict[str, Contender]:
        """qpack's own ways to multiply it."""
        rig = self.rig
        shape = self.shape
        found: dict[str, Contender] = {}
        if shape.layout and shape.tiling:
            tiles = self._copies(self.packed, self.packed_bytes, shape.layout)
            found["packed"] = LauncherContender(rig, tiles, self.packed_bytes, self.truth)
        raw_bytes = shape.rows * shape.row_bytes
        raws = self._copies(self.raw, raw_bytes, shape.raw_layout)
        # Planning for a V100 selects the portable kernel for raw blocks.
        found["raw"] = LauncherContender(rig, raws, raw_bytes, self.truth, arch=OLDEST_ARCH)
        if rig.device.arch >= TENSOR_CORE.oldest_arch:
            found["raw_tensor_core"] = LauncherContender(
                rig, raws, raw_bytes, self.truth, largest_batch=TENSOR_CORE.largest_batch
            )
        return found

    def _copies(self, address: int, nbytes: int, layout: Layout) -> list[Matrix]:
        addresses = self.rig.copies(address, nbytes, self.rig.copies_to_rotate(nbytes))
        return [Matrix.at(copy, layout, self.shape.rows, self.shape.cols) for copy in addresses]
