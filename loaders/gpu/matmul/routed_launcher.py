"""The MoE matmul. Expert ids stay on the GPU, so the launches depend only on shapes."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from qpack.format_spec.base.sizes import ceil_div
from qpack.loaders.gpu.catalog import RUN_PAIRS, SORT_PAIRS, routed_fp32_kernel
from qpack.loaders.gpu.engines import EXACT_TOKENS
from qpack.loaders.gpu.launch.matrix import Matrix
from qpack.loaders.gpu.launch.quantized import ProductLaunch, RoutedFp32Launch
from qpack.loaders.gpu.launch.routes import Routes
from qpack.loaders.gpu.runtime.device import Array2D, Stream
from qpack.loaders.gpu.self_tests.results import self_tests
from .autotuning import Tuning
from .choice import MatmulRequest, fuse_launches

# Limits past which (token, expert) pairs are sorted first. Without sorting there is a thread block
# for each pair, which scans the ids, and most then find no work.
_MOST_UNSORTED = 1024
_UNSORTED_FOR_EACH_EXPERT = 4


@dataclass(frozen=True)
class _Step:
    """One launch of an MoE matmul.

    If gate and up projections need a launch each, the first `starts` y with the gate projection.
    The second computes the up projection, and combines the two with the activation `gate_of_y`.
    """

    launch: ProductLaunch
    starts: bool = False
    gate_of_y: str | None = None


class RoutedLauncher:
    """An MoE matmul. `matrices` has the first expert of each tensor, and all share an input."""

    def __init__(self, matrices: Sequence[Matrix], arch: int, tuning: Tuning) -> None:
        self._matrices = matrices
        self._arch = arch
        self._tuning = tuning
        self._halves = _halves_of(matrices)
        self.takes_gate = self._halves is not None
        self._chosen: dict[MatmulRequest, list[_Step]] = {}

    def multiply(
        self,
        stream: Stream,
        routes: Routes,
        x: Array2D,
        bias: Array2D | None,
        y: Array2D,
        scratch: Callable[[int], int],
        gate: str | None = None,
    ) -> None:
        """Launch the matmul. `scratch(nbytes)` returns the address of scratch memory."""
        is_sparse = routes.pairs <= _UNSORTED_FOR_EACH_EXPERT * routes.all_experts
        is_searched = (
            is_sparse or routes.tokens <= EXACT_TOKENS
        ) and routes.pairs <= _MOST_UNSORTED
        for step in self._steps(routes, x.dtype, gate):
            slots = step.launch.tokens
            if not (is_searched or (routes.runs and routes.runs.cols == slots)):
                self_tests(stream.device).require(SORT_PAIRS)
                routes = routes.sorted(stream, slots, scratch)
            own = replace(routes, factors=None) if step.starts else routes
            added = bias.some_cols(y.cols, y.cols) if bias and step.gate_of_y else bias
            own.multiply(stream, step.launch, x, added, y, step.gate_of_y)

    def pass_tokens(self, routes: Routes, dtype: str, gate: str | None) -> int:
        """How many of an expert's tokens share one read of it."""
        return min(step.launch.tokens for step in self._steps(routes, dtype, gate))

    def _steps(self, routes: Routes, dtype: str, gate: str | None) -> list[_Step]:
        """Choose and cache the launches. Sizes are bucketed, to keep the cache small."""
        # A pass is as wide as an expert's tokens are on average. A busier expert takes several.
        batch = min(routes.tokens, ceil_div(routes.pairs, routes.all_experts), RUN_PAIRS)
        all_runs = min(routes.pairs, routes.all_experts + routes.pairs // max(batch, EXACT_TOKENS))
        runs = 1 << max(all_runs * len(routes.held) // routes.all_experts - 1, 0).bit_length()
        off = self._tuning.device.switched_off
        request = MatmulRequest(dtype, batch, gate=gate, switched_off=off, runs=runs)
        if request not in self._chosen:
            self._chosen[request] = self._choose(request)
        return self._chosen[request]

    def _choose(self, request: MatmulRequest) -> list[_Step]:
        if request.gate is None or self._halves is None:
            return [_Step(launch) for launch in self._launches(self._matrices, request)]
        if self._halves[0].layout == self._halves[1].layout:
            fused, _ = fuse_launches(self._halves, request, self._arch, self._tuning)
            if [launch.problem.gate for launch in fused] == [request.gate]:
                return [_Step(fused[0])]
        gate, up = (self._launches([half], request._replace(gate=None))[0] for half in self._halves)
        return [_Step(gate, starts=True), _Step(up, gate_of_y=request.gate)]

    def _launches(self, matrices: Sequence[Matrix], request: MatmulRequest) -> list[ProductLaunch]:
        fused, others = fuse_launches(matrices, request, self._arch, self._tuning)
        for _, index in others:
            kernel = routed_fp32_kernel(matrices[index].layout.name)
            self_tests(self._tuning.device).require(kernel)
        return [*fused, *(RoutedFp32Launch(matrices[index], first) for first, index in others)]


def _halves_of(matrices: Sequence[Matrix]) -> Sequence[Matrix] | None:
    """The gate and up halves of the rows, or None unless each is a tile-aligned matrix."""
    first = matrices[0]
    half = sum(matrix.rows for matrix in matrices) // 2
    if len(matrices) == 1 and half % first.layout.contract.rows == 0:
        return [first.some_rows(range(half)), first.some_rows(range(half, first.rows))]
    return matrices if [matrix.rows for matrix in matrices] == [half, half] else None
