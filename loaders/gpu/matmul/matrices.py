"""Matrices on a GPU: turns operations on the caller's arrays into kernel launches."""

import math

from qpack.format_spec.base.limits import MIB
from qpack.format_spec.base.sizes import pieces_of
from qpack.format_spec.layouts.shipped import LAYOUTS
from qpack.format_spec.layouts.targets import BFLOAT16_ARCH
from qpack.loaders.core.arrays import Array, Arrays, ArraysFor
from qpack.loaders.core.backend import Fused, Hold, Matrices, Placed, RoutingRule, Storage
from qpack.loaders.core.dtypes import ITEM_BYTES
from qpack.loaders.gpu import catalog
from qpack.loaders.gpu.engines import EXACT_TOKENS
from qpack.loaders.gpu.launch import quantized, router
from qpack.loaders.gpu.launch.dense import top_k
from qpack.loaders.gpu.launch.dequantize import dequantize
from qpack.loaders.gpu.launch.matrix import Matrix
from qpack.loaders.gpu.runtime.device import Array2D, Device
from qpack.loaders.gpu.self_tests.results import self_tests
from .autotuning import Tuning
from .launcher import MatmulLauncher
from .stream_context import StreamContext, Temporaries

_LOGIT_BYTES = 64 * MIB


class GpuMatrices(Matrices):
    """Matrices at borrowed GPU addresses. `check_open` raises once they are freed."""

    def __init__(
        self, placed: Placed, tuning: Tuning, arch: int, arrays_for: ArraysFor, check_open: Hold
    ) -> None:
        super().__init__(arrays_for)
        self._gpu = tuning.device
        self._arch = arch
        self._check_open = check_open
        self._self_tests = self_tests(self._gpu)
        self.launcher = MatmulLauncher([matrix_at(*place) for place in placed], self._arch, tuning)
        self._addresses = [address for address, _ in placed]

    def _context(self, arrays: Arrays) -> StreamContext:
        return StreamContext(self._gpu, arrays, self._check_open, self._addresses)

    def matmul(self, arrays: Arrays, x: Array, bias: Array, out: Array) -> None:
        with self._context(arrays) as context:
            gpu_x = context.activations(x, self._arch)
            y = context.in_place(out)
            staged_out = None
            gpu_bias = None if bias is None else context.readable(bias)
            if y is None or y.overlaps(gpu_x) or (gpu_bias and y.overlaps(gpu_bias)):
                staged_out, y = context.temporary_like(out)
            self.launcher.multiply(context.stream, gpu_x, gpu_bias, y, context.scratch)
            if staged_out is not None:
                arrays.assign(out, staged_out)

    def fusable(self, dtype: str, batch: int, normed: bool, gate: str | None) -> set[str]:
        off = self._gpu.switched_off
        if dtype == "bfloat16" and self._arch < BFLOAT16_ARCH:
            return set()
        steps = self.launcher.steps(
            dtype, batch, normed=normed and "norm" not in off, gate=None if "gate" in off else gate
        )
        if steps.gemms or not steps.launches:
            return set()
        problem = steps.launches[0].problem
        found = {
            "norm": problem.normed_tokens,
            "gate": problem.gate,
            "residual": problem.gate == gate,
        }
        return {name for name, is_taken in found.items() if is_taken} - off

    def fused_matmul(self, arrays: Arrays, x: Array, bias: Array, out: Array, fused: Fused) -> None:
        with self._context(arrays) as context:
            gpu_x = context.activations(x, self._arch)
            y = context.in_place(out)
            gpu_bias, norm, residual = (
                None if array is None else context.readable(array, 16)
                for array in (bias, fused.norm, fused.residual)
            )
            assert y is not None
            steps = self.launcher.steps(gpu_x.dtype, gpu_x.rows, normed=bool(norm), gate=fused.gate)
            for launch in steps.launches:
                launch.multiply(
                    context.stream,
                    gpu_x,
                    gpu_bias,
                    y,
                    residual=residual.address if residual else 0,
                    norm=norm.address if norm else 0,
                    epsilon=fused.epsilon,
                    scratch=context.scratch,
                )

    def router_logits(self, arrays: Arrays, x: Array, bias: Array) -> Array:
        weights, *others = self.launcher.matrices
        is_suited = isinstance(weights, Array2D) and not others and len(x) <= EXACT_TOKENS
        if not (is_suited and self._routes_with(catalog.ROUTER_LOGITS)):
            return None
        assert isinstance(weights, Array2D)
        with self._context(arrays) as context:
            gpu_x = context.readable(x)
            gpu_bias = None if bias is None else context.readable(bias)
            logits, table = context.result(gpu_x.rows, weights.rows, "float32")
            router.router_logits(
                context.stream, router.RouterInput(weights, gpu_x, table, gpu_bias)
            )
            return logits

    def choose_experts(
        self, arrays: Arrays, rule: RoutingRule, logits: Array, correction: Array, scales: Array
    ) -> tuple[Array, Array, Array] | None:
        tokens, experts = logits.shape
        if not (router.can_choose(rule, experts) and self._routes_with(catalog.CHOOSE_EXPERTS)):
            return None
        with self._context(arrays) as context:
            scores, score_table = context.result(tokens, experts, "float32")
            weights, weight_table = context.result(tokens, rule.chosen, "float32")
            ids, id_table = context.result(tokens, rule.chosen, "int64")
            gpu_logits = context.readable(logits)
            gpu_correction, gpu_scales = context.any_readable(correction, scales)
            task = router.Choice(
                rule, gpu_logits, weight_table, id_table, gpu_correction, gpu_scales, score_table
            )
            router.choose_experts(context.stream, task)
            return scores, weights, ids

    def _routes_with(self, kernel: catalog.Kernel) -> bool:
        return "router" not in self._gpu.switched_off and self._self_tests.trusts(kernel)

    def argmax(self, arrays: Arrays, x: Array) -> Array:
        with self._context(arrays) as context:
            gpu_x = context.activations(x, self._arch)
            ids, id_table = context.result(gpu_x.rows, 1, "int64")
            steps = self.launcher.steps(gpu_x.dtype, gpu_x.rows, ranking=True)
            if not steps.gemms and self._self_tests.trusts(catalog.KEYS_TO_IDS):
                quantized.argmax(context.stream, steps.launches, gpu_x, id_table)
            else:
                self._rank_logits(context, gpu_x, None, id_table)
            return ids

    def topk(self, arrays: Arrays, x: Array, k: int) -> tuple[Array, Array]:
        with self._context(arrays) as context:
            gpu_x = context.activations(x, self._arch)
            values, value_table = context.result(gpu_x.rows, k, "float32")
            ids, id_table = context.result(gpu_x.rows, k, "int64")
            self._rank_logits(context, gpu_x, value_table, id_table)
            return values, ids

    def rows(self, arrays: Arrays, ids: Array, dtype: str) -> Array:
        with self._context(arrays) as context:
            matrix = self.launcher.matrices[0]
            values, table = context.result(math.prod(ids.shape), matrix.cols, dtype)
            dequantize_into(context, matrix, table, context.readable(ids))
            return values

    def dequantize(self, arrays: Arrays, rows: range, dtype: str) -> Array:
        pieces = []
        base = 0
        for matrix in self.launcher.matrices:
            if own := range(matrix.rows)[max(rows.start - base, 0) : max(rows.stop - base, 0)]:
                # The kernel must start at a tile boundary.
                tile_rows = matrix.layout.contract.rows if isinstance(matrix, Matrix) else 1
                pieces.append(matrix.some_rows(range(own.start - own.start % tile_rows, own.stop)))
            base += matrix.rows
        with self._context(arrays) as context:
            values, table = context.result(
                sum(piece.rows for piece in pieces), pieces[0].cols, dtype
            )
            for piece in pieces:
                dequantize_into(context, piece, table.some_rows(range(piece.rows)))
                table = table.some_rows(range(piece.rows, table.rows))
            return values[-len(rows) :]

    def _rank_logits(
        self, context: StreamContext, x: Array2D, values: Array2D | None, ids: Array2D
    ) -> None:
        kernel = top_k_kernel(self._gpu)
        rows = self.launcher.rows
        step = min(x.rows, max(1, _LOGIT_BYTES // (rows * ITEM_BYTES["float32"])))
        buffer = context.temporary(step, rows, "float32")
        for tokens in pieces_of(x.rows, step):
            logits = buffer.some_rows(range(len(tokens)))
            best = values and values.some_rows(tokens)
            self.launcher.multiply(
                context.stream, x.some_rows(tokens), None, logits, context.scratch
            )
            top_k(context.stream, kernel, logits, best, ids.some_rows(tokens))


def dequantize_into(
    context: Temporaries, source: Matrix | Array2D, out: Array2D, ids: Array2D | None = None
) -> None:
    """Dequantize into `out`, by way of float32 if the 16-bit kernel fails its self-test."""
    tests = self_tests(context.stream.device)
    if isinstance(source, Matrix) and not tests.trusts(
        catalog.dequantize_kernel(source.layout.name, out.dtype)
    ):
        exact = context.temporary(out.rows, out.cols, "float32")
        dequantize(context.stream, source, exact, ids)
        source = exact
        ids = None
    if isinstance(source, Array2D):
        tests.require(catalog.COPY_ROWS)
    dequantize(context.stream, source, out, ids)


def top_k_kernel(gpu: Device) -> catalog.Kernel:
    kernel = catalog.TOP_K if self_tests(gpu).trusts(catalog.TOP_K) else catalog.PLAIN_TOP_K
    self_tests(gpu).require(kernel)
    return kernel


def matrix_at(address: int, storage: Storage) -> Matrix | Array2D:
    rows = storage.rows
    cols = storage.cols
    fits = storage.fits_float16
    if storage.format in LAYOUTS:
        place = (storage.expert, storage.experts)
        return Matrix.at(address, LAYOUTS[storage.format], rows, cols, *place, fits)
    stack = Array2D(address, storage.format, storage.experts * rows, cols, cols, fits)
    return stack.some_rows(range(storage.expert * rows, (storage.expert + 1) * rows))
