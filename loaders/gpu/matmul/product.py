"""Multiply by matrices that share an input, with kernels that are picked once for each batch."""

from collections.abc import Callable, Mapping, Sequence

from ..catalog import ENGINES, Engine
from ..checks.known_answer import known_answers
from ..launch.matrix import Matrix
from ..launch.quantized import MatmulLaunch
from ..runtime.device import Stream, Table
from .choice import choose
from .gemm import Gemm
from .winners import Tuning


class Product:
    def __init__(
        self,
        matrices: Sequence[Matrix | Table],
        tuning: Tuning,
        engines: Mapping[str, Engine] = ENGINES,
    ) -> None:
        self.matrices, self.rows = matrices, sum(matrix.rows for matrix in matrices)
        self._context = (engines, known_answers(tuning.device), tuning.shape_for)
        self._chosen: dict[tuple[str, int, bool], tuple[list[MatmulLaunch], list[Gemm]]] = {}
        self._past_fusing = 1 + max(engine.largest_batch for engine in engines.values())

    def steps(
        self, dtype: str, batch: int, ranking: bool = False
    ) -> tuple[list[MatmulLaunch], list[Gemm]]:
        key = (dtype, min(batch, self._past_fusing), ranking)
        if key not in self._chosen:
            self._chosen[key] = choose(self.matrices, *key, *self._context)
        return self._chosen[key]

    def multiply(
        self, stream: Stream, x: Table, bias: Table | None, y: Table, scratch: Callable[[int], int]
    ) -> None:
        """`scratch` gives the address of so many bytes. It is called at most once."""
        launches, gemms = self.steps(x.dtype, x.rows)
        for launch in launches:
            launch.multiply(stream, x, bias, y)
        if gemms:
            calls = [gemm.call(stream, x, bias, y) for gemm in gemms]
            nbytes = max(call.scratch_bytes for call in calls)
            address = scratch(nbytes) if nbytes else 0
            for call in calls:
                call.multiply(address)
