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
        self._gpu, self._arch, self._check_open = tuning.device, arch, check_open
        self._self_tests = self_tests(self._gpu)
        self.product = MatmulLauncher([matrix_at(*place) for place in placed], self._arch, tuning)
        self._addresses = [address for address, _ in placed]

    def _call(self, arrays: Arrays) -> StreamContext:
        return StreamContext(self._gpu, arrays, self._check_open, self._addresses)

    def matmul(self, arrays: Arrays, x: Array, bias: Array, out: Array) -> None:
        with self._call(arrays) as call:
            given, y, temporary_like = call.activations(x, self._arch), call.in_place(out), None
            added = None if bias is None else call.readable(bias)
            if y is None or y.overlaps(given) or (added and y.overlaps(added)):
                temporary_like, y = call.temporary_like(out)
            self.product.multiply(call.stream, given, added, y, call.scratch)
            if temporary_like is not None:
                arrays.assign(out, temporary_like)

    def fusable(self, dtype: str, batch: int, normed: bool, gate: str | None) -> set[str]:
        off = self._gpu.switched_off
        if dtype == "bfloat16" and self._arch < BFLOAT16_ARCH:
            return set()
        asked = (normed and "norm" not in off, None if "gate" in off else gate)
        steps = self.product.steps(dtype, batch, False, *asked)
        if steps.gemms or not steps.launches:
            return set()
        problem = steps.launches[0].problem
        found = {"norm": problem.normed, "gate": problem.gate, "residual": problem.gate == gate}
        return {name for name, is_taken in found.items() if is_taken} - off

    def fused_matmul(self, arrays: Arrays, x: Array, bias: Array, out: Array, fused: Fused) -> None:
        with self._call(arrays) as call:
            given, y = call.activations(x, self._arch), call.in_place(out)
            added, weights, kept = (
                None if array is None else call.readable(array, 16)
                for array in (bias, fused.norm, fused.residual)
            )
            assert y is not None
            addresses = (kept.address if kept else 0, weights.address if weights else 0)
            steps = self.product.steps(given.dtype, given.rows, False, bool(weights), fused.gate)
            for launch in steps.launches:
                launch.multiply(
                    call.stream, given, added, y, 0, *addresses, fused.epsilon, call.scratch
                )

    def router_logits(self, arrays: Arrays, x: Array, bias: Array) -> Array:
        weights, *others = self.product.matrices
        is_suited = isinstance(weights, Array2D) and not others and len(x) <= EXACT_TOKENS
        if not (is_suited and self._routes_with(catalog.ROUTER_LOGITS)):
            return None
        assert isinstance(weights, Array2D)
        with self._call(arrays) as call:
            given, (added,) = call.readable(x), call.any_readable(bias)
            logits, table = call.result(given.rows, weights.rows, "float32")
            router.router_logits(call.stream, router.RouterInput(weights, given, table, added))
            return logits

    def choose_experts(
        self, arrays: Arrays, choice: RoutingRule, logits: Array, correction: Array, scales: Array
    ) -> tuple[Array, Array, Array] | None:
        tokens, experts = logits.shape
        if not (router.can_choose(choice, experts) and self._routes_with(catalog.CHOOSE_EXPERTS)):
            return None
        with self._call(arrays) as call:
            scores, score_table = call.result(tokens, experts, "float32")
            weights, weight_table = call.result(tokens, choice.chosen, "float32")
            ids, id_table = call.result(tokens, choice.chosen, "int64")
            given, (added, factors) = call.readable(logits), call.any_readable(correction, scales)
            task = router.Choice(choice, given, weight_table, id_table, added, factors, score_table)
            router.choose_experts(call.stream, task)
            return scores, weights, ids

    def _routes_with(self, kernel: catalog.Kernel) -> bool:
        return "router" not in self._gpu.switched_off and self._self_tests.trusts(kernel)

    def argmax(self, arrays: Arrays, x: Array) -> Array:
        with self._call(arrays) as call:
            given = call.activations(x, self._arch)
            ids, id_table = call.result(given.rows, 1, "int64")
            steps = self.product.steps(given.dtype, given.rows, ranking=True)
            if not steps.gemms and self._self_tests.trusts(catalog.KEYS_TO_IDS):
                quantized.argmax(call.stream, steps.launches, given, id_table)
            else:
                self._rank_logits(call, given, None, id_table)
            return ids

    def topk(self, arrays: Arrays, x: Array, k: int) -> tuple[Array, Array]:
        with self._call(arrays) as call:
            given = call.activations(x, self._arch)
            values, value_table = call.result(given.rows, k, "float32")
            ids, id_table = call.result(given.rows, k, "int64")
            self._rank_logits(call, given, value_table, id_table)
            return values, ids

    def rows(self, arrays: Arrays, ids: Array, dtype: str) -> Array:
        with self._call(arrays) as call:
            matrix = self.product.matrices[0]
            values, table = call.result(math.prod(ids.shape), matrix.cols, dtype)
            self.dequantize_into(call, matrix, table, call.readable(ids))
            return values

    def dequantize(self, arrays: Arrays, rows: range, dtype: str) -> Array:
        pieces, base = [], 0
        for matrix in self.product.matrices:
            if own := range(matrix.rows)[max(rows.start - base, 0) : max(rows.stop - base, 0)]:
                # The kernel must start at a tile boundary.
                tile_rows = matrix.layout.contract.rows if isinstance(matrix, Matrix) else 1
                pieces.append(matrix.some_rows(range(own.start - own.start % tile_rows, own.stop)))
            base += matrix.rows
        with self._call(arrays) as call:
            values, table = call.result(sum(piece.rows for piece in pieces), pieces[0].cols, dtype)
            for piece in pieces:
                self.dequantize_into(call, piece, table.some_rows(range(piece.rows)))
                table = table.some_rows(range(piece.rows, table.rows))
            return values[-len(rows) :]

    def dequantize_into(
        self, call: Temporaries, source: Matrix | Array2D, out: Array2D, ids: Array2D | None = None
    ) -> None:
        """Dequantize into `out`, by way of float32 if the 16-bit kernel fails its self-test."""
        if isinstance(source, Matrix) and not self._self_tests.trusts(
            catalog.dequantize_kernel(source.layout.name, out.dtype)
        ):
            exact = call.temporary(out.rows, out.cols, "float32")
            dequantize(call.stream, source, exact, ids)
            source, ids = exact, None
        if isinstance(source, Array2D):
            self._self_tests.require(catalog.COPY_ROWS)
        dequantize(call.stream, source, out, ids)

    def _rank_logits(
        self, call: StreamContext, x: Array2D, values: Array2D | None, ids: Array2D
    ) -> None:
        kernel = top_k_kernel(self._gpu)
        rows = self.product.rows
        step = min(x.rows, max(1, _LOGIT_BYTES // (rows * ITEM_BYTES["float32"])))
        buffer = call.temporary(step, rows, "float32")
        for tokens in pieces_of(x.rows, step):
            logits, best = buffer.some_rows(range(len(tokens))), values and values.some_rows(tokens)
            self.product.multiply(call.stream, x.some_rows(tokens), None, logits, call.scratch)
            top_k(call.stream, kernel, logits, best, ids.some_rows(tokens))


def top_k_kernel(gpu: Device) -> catalog.Kernel:
    kernel = catalog.TOP_K if self_tests(gpu).trusts(catalog.TOP_K) else catalog.PLAIN_TOP_K
    self_tests(gpu).require(kernel)
    return kernel


def matrix_at(address: int, storage: Storage) -> Matrix | Array2D:
    rows, cols, fits = storage.rows, storage.cols, storage.fits_float16
    if storage.format in LAYOUTS:
        place = (storage.expert, storage.experts)
        return Matrix.at(address, LAYOUTS[storage.format], rows, cols, *place, fits)
    stack = Array2D(address, storage.format, storage.experts * rows, cols, cols, fits)
    return stack.some_rows(range(storage.expert * rows, (storage.expert + 1) * rows))
