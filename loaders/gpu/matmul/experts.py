"""The experts of an MoE layer on a GPU, ready to multiply."""

import dataclasses

from msgspec.structs import replace

from qpack.loaders.core.arrays import Array, Arrays, ArraysFor
from qpack.loaders.core.backend import ExpertMatrices, Hold, Placed, Routing
from qpack.loaders.gpu.launch.arguments import MAX_SEGMENTS
from qpack.loaders.gpu.launch.matrix import Matrix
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
        self._placed, self._tuning, self._check_open = placed, tuning, check_open
        self._addresses = [address for address, _ in placed]
        self._arch, self._experts = arch, placed[0][1].stacked or 0
        firsts = (matrix_at(*place) for place in placed)
        matrices = [m if isinstance(m, Matrix) else Matrix.of_numbers(m) for m in firsts]
        matrices = [dataclasses.replace(one, tensor=index) for index, one in enumerate(matrices)]
        cache = len(matrices) <= MAX_SEGMENTS and ExpertCache.holding(tuning.device, matrices)
        self._cached = CachedLauncher(cache, matrices) if cache else None
        self._product = RoutedLauncher(matrices, self._arch, tuning)
        self.takes_gate = self._product.takes_gate

    def matmul(self, arrays: Arrays, x: Array, bias: Array, out: Array, routing: Routing) -> None:
        with StreamContext(self._tuning.device, arrays, self._check_open, self._addresses) as call:
            given, ids = call.activations(x, self._arch), call.readable(routing.ids)
            added, factors = call.any_readable(bias, routing.factors)
            y, temporary_like = call.in_place(out), None
            if y is None or any(one and y.overlaps(one) for one in (given, ids, added)):
                temporary_like, y = call.temporary_like(out)
            held = range(routing.first, routing.first + self._experts)
            routes = Routes(ids, held, routing.total, factors)
            self.multiply(call, routes, given, added, y, routing.gate)
            if temporary_like is not None:
                arrays.assign(out, temporary_like)

    def multiply(
        self,
        call: Temporaries,
        routes: Routes,
        x: Array2D,
        bias: Array2D | None,
        y: Array2D,
        gate: str | None,
    ) -> None:
        def multiply(own: Routes) -> None:
            self._product.multiply(call.stream, own, x, bias, y, call.small_scratch, gate)

        if self._cached:
            tokens = self._product.pass_tokens(routes, x.dtype, gate)
            self._cached.multiply(call, routes, tokens, multiply)
        else:
            multiply(routes)

    def expert(self, index: int) -> GpuMatrices:
        placed = [
            (address, replace(storage, expert=storage.expert + index))
            for address, storage in self._placed
        ]
        return GpuMatrices(placed, self._tuning, self._arch, self.arrays_for, self._check_open)
