"""Matrices that share an input, and the launches that multiply by them."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from itertools import accumulate

from ..catalog import ACTIVATION_DTYPES, ENGINES, EXACT_TOKENS, KEYS_TO_IDS, Engine, matmul_kernel
from ..checks.known_answer import known_answers
from ..launch import quantized
from ..launch.arguments import MAX_SEGMENTS
from ..launch.matrix import Matrix
from ..launch.quantized import MatmulLaunch
from ..launch.shapes import LaunchShape, Problem
from ..runtime.device import Device, Stream, Table
from .gemm import Gemm


class Layer:
    def __init__(
        self,
        device: Device,
        segments: Sequence[Matrix | Table],
        shape_for: Callable[[Problem], LaunchShape],
        engines: Mapping[str, Engine] = ENGINES,
    ) -> None:
        self._shape_for, self._engines = shape_for, engines
        self._answers = known_answers(device)
        *starts, self.rows = accumulate((segment.rows for segment in segments), initial=0)
        self._segments = [(at, s) for at, s in zip(starts, segments, strict=True) if s.rows]
        self._routes: dict[
            tuple[str, int, bool], tuple[list[MatmulLaunch], list[tuple[int, Matrix | Table]]]
        ] = {}
        self._largest_batch = max(engine.largest_batch for engine in engines.values())

    def multiply(
        self, stream: Stream, x: Table, bias: Table | None, y: Table, scratch: Callable[[int], int]
    ) -> None:
        """`scratch` gives the address of so many bytes. It is called at most once."""
        launches, others = self._route(x, any_batch=False)
        for launch in launches:
            launch.multiply(stream, x, bias, y)
        if others:
            products = [
                Gemm.of(
                    stream,
                    segment,
                    x,
                    bias and bias.some_cols(first, segment.rows),
                    y.some_cols(first, segment.rows),
                )
                for first, segment in others
            ]
            nbytes = max(product.scratch_bytes for product in products)
            address = scratch(nbytes) if nbytes else 0
            for product in products:
                product.multiply(address)

    def fused_argmax(self, stream: Stream, x: Table, ids: Table) -> bool:
        """Does nothing, and says so, if a segment has no fused kernel for x."""
        launches, others = self._route(x, any_batch=True)
        if others or not self._answers.trusts(KEYS_TO_IDS):
            return False
        quantized.argmax(stream, launches, x, ids)
        return True

    def _route(
        self, x: Table, any_batch: bool
    ) -> tuple[list[MatmulLaunch], list[tuple[int, Matrix | Table]]]:
        """The fused launches, and the segments that are left for the general path."""
        key = (x.dtype, min(x.rows, self._largest_batch + 1), any_batch)
        if key not in self._routes:
            problems, others = self.problems(x.dtype, x.rows, any_batch)
            launches = [MatmulLaunch(p, starts, self._shape_for(p)) for starts, p in problems]
            self._routes[key] = launches, others
        return self._routes[key]

    def problems(
        self, dtype: str, batch: int, any_batch: bool = False
    ) -> tuple[list[tuple[Sequence[int], Problem]], list[tuple[int, Matrix | Table]]]:
        by_kernel: dict[tuple[str, int], list[tuple[int, Matrix]]] = defaultdict(list)
        others: list[tuple[int, Matrix | Table]] = []
        for first, segment in self._segments:
            if isinstance(segment, Matrix) and (
                tokens := self._tokens_a_pass(segment, dtype, batch, any_batch)
            ):
                by_kernel[segment.layout.name, tokens].append((first, segment))
            else:
                others.append((first, segment))
        problems: list[tuple[Sequence[int], Problem]] = []
        for (_, tokens), members in by_kernel.items():
            engine = self._engines[members[0][1].layout.family]
            for i in range(0, len(members), MAX_SEGMENTS):
                starts, matrices = zip(*members[i : i + MAX_SEGMENTS], strict=True)
                problems.append((starts, Problem(matrices, engine, dtype, tokens)))
        return problems, others

    def _tokens_a_pass(self, matrix: Matrix, dtype: str, batch: int, any_batch: bool) -> int | None:
        """A kernel that fails its check gives way to one for fewer tokens, and at last to none."""
        engine = self._engines[matrix.layout.family]
        if dtype not in ACTIVATION_DTYPES or (batch > engine.largest_batch and not any_batch):
            return None
        if dtype == "float16" and not matrix.fits_float16:
            batch = min(batch, EXACT_TOKENS)
        for tokens in reversed(engine.passes):
            kernel = matmul_kernel(matrix.layout.name, engine, dtype, tokens)
            if tokens <= engine.tokens_for(batch) and self._answers.trusts(kernel):
                return tokens
        return None
