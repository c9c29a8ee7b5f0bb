"""The experts of an MoE layer on a GPU, ready to multiply."""

import dataclasses

from msgspec.structs import replace

from qpack.loaders.core.arrays import Array, Arrays, ArraysFor
from qpack.loaders.core.backend import ExpertMatrices, Hold, Placed, Routing
from qpack.loaders.gpu.launch.arguments import MAX_SEGMENTS
from qpack.loaders.gpu.launch.matrix import as_matrix
from qpack.loaders.gpu.launch.routes import Routes
from qpack.loaders.gpu.offload.expert_cache import ExpertCache
from qpack.loaders.gpu.runtime.device import Array2D
from .autotuning import Tuning
from .cached_launcher import CachedLauncher
from .matrices import GpuMatrices, matrix_at
from .routed_launcher import RoutedLauncher
from .stream_context import StreamContext, Temporaries


class GpuExperts(ExpertMatrices):
    """Expert weights at borrowed GPU addresses. `check_open` raises once they are freed."""

    def __init__(
        self, placed: Placed, tuning: Tuning, arch: int, arrays_for: ArraysFor, check_open: Hold
    ) -> None:
        super().__init__(arrays_for)
        self._placed = placed
        self._tuning = tuning
        self._check_open = check_open
        self._addresses = [address for address, _ in placed]
        self._arch = arch
        self._experts = placed[0][1].stacked or 0
        matrices = [
            dataclasses.replace(as_matrix(matrix_at(address, storage)), tensor=index)
            for index, (address, storage) in enumerate(placed)
        ]
        cache = len(matrices) <= MAX_SEGMENTS and ExpertCache.holding(tuning.device, matrices)
        self._cached = CachedLauncher(cache, matrices) if cache else None
        self._launcher = RoutedLauncher(matrices, self._arch, tuning)
        self.takes_gate = self._launcher.takes_gate

    def matmul(self, arrays: Arrays, x: Array, bias: Array, out: Array, routing: Routing) -> None:
        with StreamContext(
            self._tuning.device, arrays, self._check_open, self._addresses
        ) as context:
            gpu_x = context.activations(x, self._arch)
            ids = context.readable(routing.ids)
            gpu_bias, factors = context.any_readable(bias, routing.factors)
            y = context.in_place(out)
            staged_out = None
            if y is None or any(array and y.overlaps(array) for array in (gpu_x, ids, gpu_bias)):
                staged_out, y = context.temporary_like(out)
            held = range(routing.first, routing.first + self._experts)
            routes = Routes(ids, held, routing.total, factors)
            self.multiply(context, routes, gpu_x, gpu_bias, y, routing.gate)
            if staged_out is not None:
                arrays.assign(out, staged_out)

    def multiply(
        self,
        context: Temporaries,
        routes: Routes,
        x: Array2D,
        bias: Array2D | None,
        y: Array2D,
        gate: str | None,
    ) -> None:
        def multiply(own: Routes) -> None:
            self._launcher.multiply(context.stream, own, x, bias, y, context.small_scratch, gate)

        if self._cached:
            tokens = self._launcher.pass_tokens(routes, x.dtype, gate)
            self._cached.multiply(context, routes, tokens, multiply)
        else:
            multiply(routes)

    def expert(self, index: int) -> GpuMatrices:
        placed = [
            (address, replace(storage, expert=storage.expert + index))
            for address, storage in self._placed
        ]
        return GpuMatrices(placed, self._tuning, self._arch, self.arrays_for, self._check_open)
