"""Multiply by matrices that share an input. Kernels are chosen once for each batch size."""

from collections.abc import Callable, Sequence

from qpack.loaders.gpu.engines import TENSOR_CORE
from qpack.loaders.gpu.launch.matrix import Matrix
from qpack.loaders.gpu.runtime.device import Array2D, Stream
from .autotuning import Tuning
from .choice import MatmulRequest, Steps, choose

_PAST_FUSING = TENSOR_CORE.largest_batch + 1


class MatmulLauncher:
    def __init__(self, matrices: Sequence[Matrix | Array2D], arch: int, tuning: Tuning) -> None:
        self.matrices = matrices
        self.rows = sum(matrix.rows for matrix in matrices)
        self._arch = arch
        self._tuning = tuning
        self._chosen: dict[tuple[object, ...], Steps] = {}

    def steps(
        self,
        dtype: str,
        batch: int,
        ranking: bool = False,
        normed: bool = False,
        gate: str | None = None,
    ) -> Steps:
        off = self._tuning.device.switched_off
        key = (dtype, min(batch, _PAST_FUSING), ranking, normed, gate, off)
        if key not in self._chosen:
            self._chosen[key] = choose(self.matrices, MatmulRequest(*key), self._arch, self._tuning)
        return self._chosen[key]

    def multiply(
        self,
        stream: Stream,
        x: Array2D,
        bias: Array2D | None,
        y: Array2D,
        scratch: Callable[[int], int],
    ) -> None:
        """Launch the matmul. `scratch(nbytes)` returns the address of scratch memory."""
        steps = self.steps(x.dtype, x.rows)
        for launch in steps.launches:
            launch.multiply(stream, x, bias, y, scratch=scratch)
        if steps.gemms:
            gemms = [gemm.prepare(stream, x, bias, y) for gemm in steps.gemms]
            nbytes = max(gemm.scratch_bytes for gemm in gemms)
            address = scratch(nbytes) if nbytes else 0
            for gemm in gemms:
                gemm.multiply(address)
