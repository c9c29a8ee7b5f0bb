"""The cuBLAS path, for prefill, float32 inputs and dense weights: dequantize, then GEMM."""

from dataclasses import dataclass

from msgspec.structs import replace

from qpack.format_spec.base.limits import MIB
from qpack.format_spec.base.sizes import ceil_div, pieces_of, round_up
from qpack.loaders.core.dtypes import ITEM_BYTES
from qpack.loaders.gpu.catalog import COPY_ROWS
from qpack.loaders.gpu.launch.dense import copy_rows, mixed_matmul
from qpack.loaders.gpu.launch.dequantize import dequantize
from qpack.loaders.gpu.launch.matrix import Matrix
from qpack.loaders.gpu.runtime.device import Array2D, Stream
from qpack.loaders.gpu.self_tests.results import self_tests

# Scratch memory for dequantized weights. It fits a whole 14,336 x 4,096 matrix in 16 bits, since
# thinner slices would give cuBLAS too few tiles to fill a GPU.
SLICE_BYTES = 112 * MIB
# With this much L2 cache, a slice takes half of it, so that cuBLAS reads it from there.
_LARGE_L2_BYTES = 32 * MIB
# The part of SLICE_BYTES that may hold float32 copies of activations and results.
_STAGING_BYTES = 48 * MIB
_SLICE_ROW_MULTIPLE = 32
_ALIGNMENT = 256


def workspace_bytes(arch: int) -> int:
    """cuBLAS recommends 32 MiB from Hopper on."""
    return (32 if arch >= 90 else 16) * MIB


@dataclass(frozen=True)
class Gemm:
    """One matrix on the cuBLAS path, which writes the outputs from index `first` on.

    Its weights are converted to `dtype`. If that is None, mixed_matmul reads them as they are.
    """

    first: int
    weights: Matrix | Array2D
    dtype: str | None

    def prepare(self, stream: Stream, x: Array2D, bias: Array2D | None, y: Array2D) -> "GemmLaunch":
        converts = isinstance(self.weights, Array2D) and self.weights.dtype != self.dtype
        if self.dtype and (bias or converts or self.dtype != x.dtype):
            self_tests(stream.device).require(COPY_ROWS)
        own = (self.first, self.weights.rows)
        bias = bias and bias.some_cols(*own)
        return GemmLaunch(stream, self.weights, x, bias, y.some_cols(*own), self.dtype)


@dataclass(frozen=True)
class GemmLaunch:
    stream: Stream
    weights: Matrix | Array2D
    x: Array2D
    bias: Array2D | None
    y: Array2D
    dtype: str | None

    @property
    def scratch_bytes(self) -> int:
        if self.dtype is None:
            return 0
        return workspace_bytes(self.stream.device.arch) + self._slice_bytes + self._staging_bytes

    def multiply(self, scratch: int) -> None:
        stream = self.stream
        weights = self.weights
        x = self.x
        y = self.y
        if self.dtype is None:
            assert isinstance(weights, Array2D)
            mixed_matmul(stream, weights, x, self.bias, y)
            return
        workspace = range(scratch, scratch + workspace_bytes(stream.device.arch))
        for rows in pieces_of(weights.rows, self._slice_rows):
            some = weights.some_rows(rows)
            if not (isinstance(some, Array2D) and some.dtype == self.dtype):
                expanded = Array2D.dense(workspace.stop, self.dtype, len(rows), x.cols)
                dequantize(stream, some, expanded)
                some = expanded
            bias = self.bias and self.bias.some_cols(rows.start, len(rows))
            self._multiply_slice(some, bias, y.some_cols(rows.start, len(rows)), workspace)

    def _multiply_slice(
        self, weights: Array2D, bias: Array2D | None, y: Array2D, workspace: range
    ) -> None:
        stream = self.stream
        if not self._is_staged:
            if bias:
                copy_rows(stream, replace(bias, rows=y.rows, stride=0), y)
            stream.device.gemm(stream.handle, self.x, weights, y, bias is not None, workspace)
            return
        staging = workspace.stop + self._slice_bytes
        for tokens in pieces_of(y.rows, self._staged_tokens):
            x = self.x.some_rows(tokens)
            sums = Array2D.dense(staging, "float32", len(tokens), y.cols)
            if x.dtype != weights.dtype:
                widened = Array2D.dense(round_up(sums.end, _ALIGNMENT), "float32", x.rows, x.cols)
                copy_rows(stream, x, widened)
                x = widened
            stream.device.gemm(stream.handle, x, weights, sums, False, workspace)
            copy_rows(stream, sums, y.some_rows(tokens), bias=bias)

    @property
    def _is_staged(self) -> bool:
        """Whether results go through a float32 buffer.

        That is needed if x must be converted, since cuBLAS takes inputs of one dtype, or if writing
        the bias into y for cuBLAS to add to would round it.
        """
        rounds_bias = self.bias is not None and self.y.dtype not in ("float32", self.bias.dtype)
        return rounds_bias or self.dtype != self.x.dtype

    @property
    def _is_ready(self) -> bool:
        return isinstance(self.weights, Array2D) and self.weights.dtype == self.dtype

    @property
    def _row_bytes(self) -> int:
        return self.x.cols * ITEM_BYTES[self.dtype or self.x.dtype]

    @property
    def _slice_rows(self) -> int:
        """The rows in a slice, chosen to give as few slices as possible, of about equal size."""
        unit = _SLICE_ROW_MULTIPLE
        rows = self.weights.rows
        if self._is_ready and not self._is_staged:
            return rows
        room = SLICE_BYTES - _STAGING_BYTES if self._is_staged else SLICE_BYTES
        if (l2_bytes := self.stream.device.l2_bytes) >= _LARGE_L2_BYTES and not self._is_ready:
            room = min(room, l2_bytes // 2)
        units = ceil_div(rows, unit)
        fitting = max(room // (unit * self._row_bytes), 1)
        count = ceil_div(units, fitting)
        return min(ceil_div(units, count) * unit, rows)

    @property
    def _slice_bytes(self) -> int:
        return 0 if self._is_ready else round_up(self._slice_rows * self._row_bytes, _ALIGNMENT)

    @property
    def _token_bytes(self) -> int:
        widened_cols = 0 if self.dtype == self.x.dtype else self.x.cols
        return ITEM_BYTES["float32"] * (self._slice_rows + widened_cols)

    @property
    def _staged_tokens(self) -> int:
        return min(max((_STAGING_BYTES - _ALIGNMENT) // self._token_bytes, 1), self.x.rows)

    @property
    def _staging_bytes(self) -> int:
        return self._staged_tokens * self._token_bytes + _ALIGNMENT if self._is_staged else 0
