"""An MoE matmul whose experts are in host memory: it reads them through the expert cache."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from qpack.format_spec.base.sizes import pieces_of
from qpack.loaders.gpu.catalog import CACHE_KERNELS
from qpack.loaders.gpu.engines import EXACT_TOKENS
from qpack.loaders.gpu.launch.expert_cache import Visit
from qpack.loaders.gpu.launch.matrix import Matrix
from qpack.loaders.gpu.launch.routes import Routes
from qpack.loaders.gpu.offload.expert_cache import ExpertCache
from qpack.loaders.gpu.self_tests.results import self_tests
from . import gemm
from .stream_context import Temporaries


class CachedLauncher:
    def __init__(self, cache: ExpertCache, matrices: Sequence[Matrix]) -> None:
        self._cache = cache
        self._tensors = list(filter(None, map(cache.tensor_of, matrices)))

    def multiply(
        self,
        context: Temporaries,
        routes: Routes,
        pass_tokens: int,
        multiply: Callable[[Routes], None],
    ) -> None:
        """Call `multiply` until it has covered all experts. A pass takes `pass_tokens`.

        An expert that gets no slot is read where it lies, unless it could be read in several
        passes. It is then staged in scratch memory, so that it crosses the bus only once.
        """
        cache = self._cache
        tensors = self._tensors
        held = len(routes.held)
        is_staged = routes.tokens > pass_tokens
        tests = self_tests(context.stream.device)
        if not ((cache.state or is_staged) and all(map(tests.trusts, CACHE_KERNELS))):
            multiply(routes)
            return
        at_once = held
        if is_staged:
            sizes = [tensor.slot_bytes for tensor in tensors]
            most = min(held, routes.pairs)
            room = min(max(gemm.SLICE_BYTES // sum(sizes), 1), most)
            staging = context.scratch(room * sum(sizes))
            tensors = []
            for tensor in self._tensors:
                tensors.append(tensor._replace(staging=staging))
                staging += room * tensor.slot_bytes
            at_once = held if room == most else room
        for wanted in pieces_of(held, at_once):
            own = replace(routes, wanted=wanted)
            visit = Visit(own, tensors, cache.state, cache.half_life, routes.tokens > EXACT_TOKENS)
            visit.around(context.stream, context.small_scratch(visit.scratch_bytes), multiply)
