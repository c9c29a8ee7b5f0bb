"""The matmul implementations that the benchmark compares on one matrix."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from qpack.bench.workload import MatrixShape
from qpack.format_spec.base.digests import Bytes
from qpack.format_spec.layouts.ggml_types import decode
from qpack.format_spec.layouts.targets import OLDEST_ARCH
from qpack.loaders.gpu.catalog import dequantize_kernel
from qpack.loaders.gpu.engines import TENSOR_CORE
from qpack.loaders.gpu.launch.dequantize import dequantize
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


class ProductContender:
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
        self._rig, self.nbytes, self._truth = rig, nbytes, truth
        self._layers = [rig.product([copy], arch) for copy in copies]
        self._largest_batch = largest_batch

    def trial(self, x: NDArray[np.float16], on_device: Array2D) -> Trial | None:
        rig = self._rig
        if self._largest_batch and len(x) > self._largest_batch:
            return None
        y = rig.table(len(x), self._layers[0].rows)

        def error() -> float:
            tokens = sorted({0, len(x) // 2, len(x) - 1})
            rows = [y.some_rows(range(token, token + 1)) for token in tokens]
            found = [rig.device.download(rig.stream.handle, r.address, 2 * r.cols) for r in rows]
            picked = np.stack(found).view(np.float16)[:, checked_rows(y.cols)]
            return relative_error(picked, x[tokens].astype(np.float64) @ self._truth.T)

        arguments = (rig.stream, on_device, None, y, rig.scratch)
        return Trial([partial(layer.multiply, *arguments) for layer in self._layers], error)


def own_contenders(
    rig: Rig, shape: MatrixShape, sample: Bytes, raw: int, packed: tuple[int, int]
) -> dict[str, Contender]:
    blocks = sample[checked_rows(shape.rows) % len(sample)]
    truth = decode(shape.kind, blocks).reshape(len(blocks), -1).astype(np.float64)

    def rotated(address: int, nbytes: int) -> list[int]:
        return rig.copies(address, nbytes, rig.copies_to_rotate(nbytes))

    size, raw_bytes = (shape.rows, shape.cols), shape.rows * shape.row_bytes
    raws = [Matrix.at(at, shape.raw_layout, *size) for at in rotated(raw, raw_bytes)]
    contenders: dict[str, Contender] = {}
    if shape.layout and shape.tiling:
        tiles = [Matrix.at(at, shape.layout, *size) for at in rotated(*packed)]
        contenders["packed"] = ProductContender(rig, tiles, packed[1], truth)
    # Planning for a V100 selects the portable kernel for raw blocks, and cuBLAS for dense weights.
    contenders["raw"] = ProductContender(rig, raws, raw_bytes, truth, OLDEST_ARCH)
    if rig.device.arch >= TENSOR_CORE.oldest_arch:
        most = TENSOR_CORE.largest_batch
        contenders["raw_tensor_core"] = ProductContender(rig, raws, raw_bytes, truth, None, most)

    dense = rig.table(*size)
    rig.tests.require(dequantize_kernel(shape.raw_layout.name, dense.dtype))
    dequantize(rig.stream, raws[0], dense)
    dense_bytes = dense.end - dense.address
    tables = [Array2D.dense(at, "float16", *size) for at in rotated(dense.address, dense_bytes)]
    contenders["cublas_fp16"] = ProductContender(rig, tables, dense_bytes, truth, OLDEST_ARCH)
    return contenders
