"""Launch decode attention: partial softmaxes over splits of the KV cache, and then their merge."""

from dataclasses import dataclass

from qpack.format_spec.base.sizes import ceil_div
from qpack.loaders.core.dtypes import ITEM_BYTES
from qpack.loaders.gpu.catalog import (
    ATTENTION_THREADS,
    MERGE_ATTENTION,
    AttentionKernel,
    attention_kernel,
)
from qpack.loaders.gpu.runtime.device import Array2D, Shape, Stream
from .arguments import ATTENTION, DTYPE_CODES, struct

# More queries would not leave their sums in registers.
_MOST_QUERIES = 8
# A thread block waits for its loads, so a multiprocessor needs a second one to stay busy.
_BLOCKS_FOR_EACH_MULTIPROCESSOR = 2
# With fewer positions, a split would write more than it reads.
_LEAST_POSITIONS = 32
_MOST_HEAD_SIZE, _LOAD_BYTES = 1024, 16


@dataclass(frozen=True)
class KeysOrValues:
    """Part of a KV cache. `first` has the slots of one KV head; heads are `head_stride` apart."""

    first: Array2D
    heads: int
    head_stride: int


@dataclass(frozen=True)
class DecodeAttention:
    """One token's attention. The fields are those of `Attention` in attention.cu."""

    queries: Array2D
    keys: KeysOrValues
    values: KeysOrValues
    position: Array2D
    scale: float
    window: int | None = None
    cap: float | None = None
    sinks: Array2D | None = None

    @property
    def is_supported(self) -> bool:
        """The kernel loads 8 numbers at a time, from aligned addresses."""
        arrays = (self.queries, self.keys.first, self.values.first)
        strides = [self.keys.head_stride, self.values.head_stride, *(a.stride for a in arrays)]
        return not any(stride % 8 for stride in strides) and all(
            one.dtype == self.queries.dtype
            and one.cols <= _MOST_HEAD_SIZE
            and not (one.cols % 8 or one.address % _LOAD_BYTES)
            for one in arrays
        )

    @property
    def kernel(self) -> AttentionKernel:
        queries = ceil_div(self._group, ceil_div(self._group, _MOST_QUERIES))
        sizes = (self.queries.cols, self.values.first.cols)
        return attention_kernel(self.queries.dtype, *sizes, queries)

    def grid(self, multiprocessors: int) -> Shape:
        """Its x splits the positions."""
        groups = ceil_div(self._group, self.kernel.queries)
        wanted = ceil_div(
            _BLOCKS_FOR_EACH_MULTIPROCESSOR * multiprocessors, groups * self.keys.heads
        )
        return min(wanted, ceil_div(self._most_live, _LEAST_POSITIONS)), groups, self.keys.heads

    def partial_shape(self, multiprocessors: int) -> tuple[int, int]:
        """The rows and columns of the float32 array that `launch` needs."""
        return self.queries.rows * self.grid(multiprocessors)[0], self.values.first.cols + 2

    def launch(self, stream: Stream, partial: Array2D, out: Array2D) -> None:
        grid = (partial.rows // self.queries.rows, *self.grid(1)[1:])
        item, keys, values = ITEM_BYTES[self.queries.dtype], self.keys.first, self.values.first
        task = struct(
            ATTENTION,
            queries=self.queries.address,
            keys=keys.address,
            values=values.address,
            sinks=self.sinks.address if self.sinks else 0,
            position=self.position.address,
            partial=partial.address,
            out=out.address,
            query_stride=self.queries.stride * item,
            key_head_stride=self.keys.head_stride * item,
            key_stride=keys.stride * item,
            value_head_stride=self.values.head_stride * item,
            value_stride=values.stride * item,
            group=self._group,
            window=self._most_live,
            slots=keys.rows,
            splits=grid[0],
            dtype=DTYPE_CODES[out.dtype],
            sinks_dtype=DTYPE_CODES[self.sinks.dtype] if self.sinks else 0,
            scale=self.scale,
            cap=self.cap or 0,
        )
        stream.launch(self.kernel, grid, (ATTENTION_THREADS, 1, 1), task)
        stream.launch(MERGE_ATTENTION, (self.queries.rows, 1, 1), (values.cols, 1, 1), task)

    @property
    def _group(self) -> int:
        return self.queries.rows // self.keys.heads

    @property
    def _most_live(self) -> int:
        return min(self.window or self.keys.first.rows, self.keys.first.rows)
