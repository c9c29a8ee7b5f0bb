"""Picks the kernels for each of the engine's operators, and queues them."""

from dataclasses import replace

from qpack.format_spec.base.errors import FallbackWarning, warn
from qpack.loaders.operators.attention import Attend
from qpack.loaders.operators.base import Operator
from qpack.loaders.operators.dequantize import Dequantize
from qpack.loaders.operators.elementwise import Argmax
from qpack.loaders.operators.matmul import Matmul, RoutedMatmul, Rows
from qpack.loaders.operators.moe import Route, Router
from . import catalog
from .engines import EXACT_TOKENS
from .launch import attention, router
from .launch.dense import top_k
from .launch.operators import launch_of
from .matmul.matrices import top_k_kernel
from .matmul.operators import MatmulOperators, matrices_of, queue_checked
from .matmul.workspace import Workspace
from .numpy_fallback import run_in_numpy
from .runtime.device import Array2D, NoKernelError
from .runtime.memory import GpuMemory
from .self_tests.results import self_tests

_COUNTER_BYTES = 4


class Dispatcher:
    """`arch` is what the load planned for, and no sequence is longer than `context`."""

    def __init__(self, memory: GpuMemory, arch: int, context: int) -> None:
        self._memory = memory
        self._arch = arch
        self._context = context
        self._stream = memory.stream
        self._device = memory.stream.device
        self._tests = self_tests(self._device)
        self.workspace = Workspace(memory)
        self._products = MatmulOperators(memory, self.workspace)
        self._router_counters = memory.block(EXACT_TOKENS * _COUNTER_BYTES, "the routers")
        # Why some operators have run in NumPy, if any have.
        self.fallbacks: set[str] = set()

    def queue(self, operator: Operator) -> None:
        try:
            self._launch(operator)
        except NoKernelError as error:
            if (cause := str(error)) not in self.fallbacks:
                warn(
                    f"some operators run in NumPy, slowly and outside any CUDA graph: {cause}",
                    FallbackWarning,
                )
                self.fallbacks.add(cause)
            run_in_numpy(self._memory, operator)

    def _launch(self, operator: Operator) -> None:
        self.workspace.begin_operator()
        match operator:
            case Rows():
                self._products.rows(operator)
            case Dequantize():
                self._products.dequantize(operator)
            case Matmul():
                self._products.matmul(operator)
            case RoutedMatmul():
                self._products.routed_matmul(operator)
            case Attend():
                self._attend(operator)
            case Router():
                self._router(operator)
            case Route():
                self._tests.require_for_operator(catalog.CHOOSE_EXPERTS)
                router.choose_experts(self._stream, self._choice(operator))
            case Argmax(logits=logits, ids=ids, largest=largest):
                table = self._memory.table
                tables = (table(logits), table(largest[:, None]), table(ids[:, None]))
                top_k(self._stream, top_k_kernel(self._device), *tables)
            case _:
                queue_checked(self.workspace, launch_of(self._memory, operator))

    def _attend(self, attend: Attend) -> None:
        """A few tokens cannot fill a tile, nor the GPU, so their positions are split instead."""
        tiled = attention.tiled_kernel(attend)
        if (
            attend.batch.size > EXACT_TOKENS
            and tiled is not None
            and tiled.oldest_arch <= self._arch
            and tiled.shared_bytes <= self._device.shared_bytes
            and self._tests.trusts(tiled)
        ):
            attention.tiled_launch(self._memory, attend, tiled).queue(self._stream)
            return
        splits = attention.splits_for(attend, self._device.multiprocessors, self._context)
        nbytes = attention.partial_bytes(attend, splits)
        partial = self.workspace.small_scratch(nbytes) if splits > 1 else 0
        for launch in attention.split_launches(self._memory, attend, splits, partial):
            queue_checked(self.workspace, launch)

    def _router(self, fused: Router) -> None:
        memory = self._memory
        normalize = fused.normalize
        matmul = fused.logits
        weights, *others = matrices_of(matmul.linear.weight).launcher.matrices
        norm = None if normalize is None else normalize.norm
        router_norm = matmul.norm or norm
        is_fusable = (
            isinstance(weights, Array2D)
            and not others
            and matmul.linear.scales is None
            and (norm is None or norm.bias is None)
            and (norm is None or matmul.norm is None or matmul.norm.epsilon == norm.epsilon)
            and len(matmul.x) <= EXACT_TOKENS
            and "router" not in self._device.switched_off
        )
        if not (is_fusable and self._tests.trusts(catalog.ROUTE_TOKENS)):
            for part in fused.parts():
                self.queue(part)
            return
        assert isinstance(weights, Array2D)
        task = router.RouterInput(
            weights,
            x=memory.table(matmul.x if normalize is None else normalize.x),
            logits=memory.table(matmul.out),
            bias=memory.optional_table(matmul.linear.bias),
        )
        if router_norm is not None:
            task = replace(
                task, norm=memory.table(router_norm.weights), epsilon=router_norm.epsilon
            )
        if normalize is not None:
            experts_norm = memory.table(normalize.norm.weights)
            task = replace(task, experts_norm=experts_norm, normed=memory.table(normalize.out))
        choice = self._choice(fused.route)
        router.route_tokens(self._stream, task, choice, self._router_counters.address)

    def _choice(self, route: Route) -> router.Choice:
        if not router.can_choose(route.rule, route.logits.shape[1]):
            raise NoKernelError(
                f"the router's kernel takes at most {catalog.WARP} experts, from as many groups"
            )
        table = self._memory.table
        logits = table(route.logits)
        weights = table(route.weights)
        ids = table(route.ids)
        correction = self._memory.optional_table(route.correction)
        return router.Choice(
            route.rule, logits, weights, ids, correction, least_sum=route.least_sum
        )
