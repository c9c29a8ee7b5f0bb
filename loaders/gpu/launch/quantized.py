"""Launch the matmul kernels that read quantized weights directly."""

import struct
from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from qpack.format_spec.base.sizes import ceil_div, pieces_of
from qpack.loaders.gpu.catalog import KEYS_TO_IDS, RUN_PAIRS, WARP, Kernel, routed_fp32_kernel
from qpack.loaders.gpu.runtime.device import Array2D, Dim3, Stream
from .arguments import DTYPE_CODES, GATE_CODES, MATRIX, MAX_SEGMENTS, PRODUCT, ROUTES
from .matrix import Matrix
from .shapes import LaunchShape, Problem
from .sums import add_parts

MAX_GRID_Y = 65_535
_NEVER = int(np.iinfo(np.int32).max)
# PRODUCT as opaque bytes, as `by_value` would pass it.
_OPAQUE_PRODUCT = np.dtype((np.void, PRODUCT.itemsize))
# Packs the fields of PRODUCT between its segments and its routes, several times faster than NumPy.
_OPERAND_FIELDS = struct.Struct("6Q7if")
_NO_ROUTES = bytes(ROUTES.itemsize)


class ProductLaunch:
    """A launch of a kernel that takes a `Product`. All but the activations is precomputed."""

    tokens: int
    _kernel: Kernel
    _segments: bytes
    _thread_blocks: int
    _block: Dim3
    _shared = 0
    _gate = 0
    _slices = 1

    def multiply(
        self,
        stream: Stream,
        x: Array2D,
        bias: Array2D | None,
        y: Array2D,
        keys: int = 0,
        residual: int = 0,
        norm: int = 0,
        epsilon: float = 0,
        scratch: Callable[[int], int] | None = None,
        routes: bytes = _NO_ROUTES,
        runs: tuple[int, int] | None = None,
    ) -> None:
        """Launch the kernel. `Product` in product.cu explains the arguments; `keys` is its `best`.

        Only a SlicedLaunch needs `scratch`. For an MoE matmul, `runs` is the grid's y and z.
        """
        fields = _OPERAND_FIELDS.pack(
            x.address, y.address, bias.address if bias else 0, keys, residual, norm,
            y.rows, x.cols, y.stride, DTYPE_CODES[x.dtype], DTYPE_CODES[y.dtype],
            DTYPE_CODES[bias.dtype] if bias else 0, self._gate, epsilon,
        )  # fmt: skip
        product = np.frombuffer(self._segments + fields + routes, _OPAQUE_PRODUCT)
        if runs:
            grid = (self._thread_blocks, *runs)
        else:
            passes = (y.rows - 1) // self.tokens + 1
            grid = (self._thread_blocks, passes, self._slices)
        stream.device.launch(
            stream.handle, self._kernel, grid, self._block, (product,), self._shared
        )


class MatmulLaunch(ProductLaunch):
    def __init__(self, problem: Problem, shape: LaunchShape) -> None:
        self.problem = problem
        self.shape = shape
        self._kernel = problem.kernel(shape.pipeline)
        self.tokens = problem.tokens
        self._gate = GATE_CODES[problem.gate]
        self._slices = shape.slices
        self._block = (WARP, shape.split, shape.row_warps)
        self._shared = problem.shared_bytes(shape)
        segments = np.zeros(MAX_SEGMENTS, MATRIX)
        self._thread_blocks = 0
        segments["first_thread_block"] = _NEVER
        for i, count in enumerate(problem.thread_blocks(shape)):
            matrix = problem.matrices[i]
            first = self._thread_blocks if count else _NEVER
            kind = problem.layouts.index(matrix.layout)
            segments[i] = matrix.fields(problem.first_outputs[i], first, kind)
            self._thread_blocks += count
        self._segments = segments.tobytes()

    def rank(self, stream: Stream, x: Array2D, keys: Array2D) -> None:
        """Update each token's argmax key with these rows. y is not written, so x stands in."""
        for some in pieces_of(x.rows, MAX_GRID_Y * self.tokens):
            own = x.some_rows(some)
            self.multiply(stream, own, None, own, keys.some_rows(some).address)


class SlicedLaunch(MatmulLaunch):
    """Splits the columns among thread blocks. A second launch adds the slices' results."""

    def __init__(self, problem: Problem, shape: LaunchShape) -> None:
        self._first = problem.first_outputs[0]
        firsts = [first - self._first for first in problem.first_outputs]
        super().__init__(replace(problem, first_outputs=firsts, gate=None), shape)
        self.problem = problem
        self._rows = sum(matrix.rows for matrix in problem.matrices)

    def multiply(
        self,
        stream: Stream,
        x: Array2D,
        bias: Array2D | None,
        y: Array2D,
        keys: int = 0,
        residual: int = 0,
        norm: int = 0,
        epsilon: float = 0,
        scratch: Callable[[int], int] | None = None,
        routes: bytes = _NO_ROUTES,
        runs: tuple[int, int] | None = None,
    ) -> None:
        assert scratch and not keys
        size = x.rows * self._rows
        gate = self.problem.gate
        first = Array2D.dense(scratch(4 * size * self._slices), "float32", x.rows, self._rows)
        super().multiply(stream, x, None, first)
        own = y.some_cols(self._first, self._rows // 2 if gate else self._rows)
        if bias:
            bias = bias.some_cols(self._first, self._rows)
        if residual:
            residual += own.address - y.address
        add_parts(stream, first, self._slices, size, own, bias, gate, residual)


def launch_for(problem: Problem, shape: LaunchShape) -> MatmulLaunch:
    return SlicedLaunch(problem, shape) if shape.slices > 1 else MatmulLaunch(problem, shape)


class RoutedFp32Launch(ProductLaunch):
    """A launch of the fallback MoE matmul in routed_fp32.cu."""

    tokens = RUN_PAIRS
    _block = (WARP, 1, 8)

    def __init__(self, matrix: Matrix, first_output: int) -> None:
        self._kernel = routed_fp32_kernel(matrix.layout.name)
        self._thread_blocks = ceil_div(matrix.rows, WARP)
        self._segments = np.array([matrix.fields(first_output)] * MAX_SEGMENTS, MATRIX).tobytes()


def argmax(stream: Stream, launches: Sequence[MatmulLaunch], x: Array2D, ids: Array2D) -> None:
    stream.device.zero(stream.handle, ids.address, ids.end - ids.address)
    for launch in launches:
        launch.rank(stream, x, ids)
    keys_to_ids(stream, ids)


def keys_to_ids(stream: Stream, keys: Array2D) -> None:
    grid = (ceil_div(keys.rows, WARP), 1, 1)
    block = (WARP, 1, 1)
    stream.launch(KEYS_TO_IDS, grid, block, np.uint64(keys.address), np.int32(keys.rows))
