"""Weights on a GPU: one allocation for a model, and the bridge from arrays to addresses."""

import math
import threading
import weakref
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from itertools import accumulate

from qpack.format_spec.base.errors import UsageError
from qpack.format_spec.base.limits import MIB
from qpack.format_spec.base.sizes import ceil_div
from qpack.format_spec.store import Store
from ..arrays import Array, Arrays, dtype_name
from ..backend import Backend, Selection
from ..dtypes import ITEM_BYTES
from ..plan import ALIGNMENT, Placement
from .catalog import BFLOAT16_ARCH, COPY_ROWS, MOVE_BYTES, PLAIN_TOP_K, TOP_K, dequantize_kernel
from .checks.known_answer import known_answers
from .launch.dense import top_k
from .launch.dequantize import dequantize
from .launch.matrix import Matrix
from .launch.replay import Replayer
from .loading.upload import Uploader
from .matmul.call import Call
from .matmul.layer import Layer
from .matmul.winners import Tuning
from .runtime.device import Allocation, Device, Table

# Kernels read activations 16 bytes at a time.
_ACTIVATION_ALIGNMENT = 16
_LOGIT_BYTES = 64 * MIB


class RangeExceededError(Exception):
    """Tensors that were expanded to float16 do not fit it. The load must be planned again."""

    def __init__(self, names: frozenset[str]) -> None:
        self.names = names


class GpuBackend(Backend):
    def __init__(
        self, store: Store, placements: Sequence[Placement], gpu: Device, arch: int
    ) -> None:
        super().__init__(store, gpu.label)
        self._gpu, self._arch, self._answers = gpu, arch, known_answers(gpu)
        self._tuning, self._replayer = Tuning(gpu), Replayer(gpu)
        self._layers: dict[tuple[tuple[str, int], ...], Layer] = {}
        # A call is several launches, which must not mix with another thread's, or with `close`.
        self._lock = threading.Lock()
        *offsets, nbytes = accumulate((p.aligned_bytes for p in placements), initial=0)
        with gpu.beside_captures(), ExitStack() as unless_loaded:
            memory = gpu.allocate(max(nbytes, ALIGNMENT), f"loading {store.path}")
            self._release = weakref.finalize(self, _release, gpu, memory, self._replayer)
            self._release.atexit = False
            unless_loaded.callback(self._release)
            self._addresses = {
                placement.tensor.name: memory.address + offset
                for placement, offset in zip(placements, offsets, strict=True)
            }
            with gpu.new_stream() as stream:
                gpu.zero(stream, memory.address, nbytes)
            uploader = Uploader(store, gpu, self._replayer, self._addresses)
            self._beyond_float16 = uploader.upload(placements, nbytes)
            rounded = {p.tensor.name for p in placements if p.dtype == "float16"}
            if spoiled := self._beyond_float16 & rounded:
                raise RangeExceededError(spoiled)
            store.scales.report()
            unless_loaded.pop_all()

    def close(self) -> None:
        with self._lock:
            try:
                self._release()
            finally:
                super().close()

    def _open_arrays(self, torch: bool) -> Arrays:
        return self._gpu.arrays(torch)

    def fits_float16(self, placement: Placement) -> bool:
        return placement.tensor.name not in self._beyond_float16

    def matrix(self, placement: Placement, expert: int = 0) -> Matrix | Table:
        tensor, address = placement.tensor, self._addresses[placement.tensor.name]
        fits = self.fits_float16(placement)
        if placement.layout:
            shape = (tensor.rows, tensor.cols, expert, tensor.experts)
            return replace(Matrix.at(address, placement.layout, *shape), fits_float16=fits)
        assert placement.dtype is not None
        rows = tensor.experts * tensor.rows
        stack = Table(address, placement.dtype, rows, tensor.cols, tensor.cols, fits)
        return stack.some_rows(range(expert * tensor.rows, (expert + 1) * tensor.rows))

    def matmul(
        self, segments: Sequence[Selection], arrays: Arrays, x: Array, bias: Array, out: Array
    ) -> None:
        with self._call(arrays) as call:
            x_table = self._activations(call, x)
            bias_table = None if bias is None else call.readable(bias)
            with call.writable(out, apart_from=[x_table, bias_table]) as y:
                self._layer(segments).multiply(call.stream, x_table, bias_table, y, call.scratch)

    def argmax(self, segments: Sequence[Selection], arrays: Arrays, x: Array) -> Array:
        with self._call(arrays) as call:
            layer, x_table = self._layer(segments), self._activations(call, x)
            ids, id_table = call.result(x_table.rows, 1, "int64")
            if not layer.fused_argmax(call.stream, x_table, id_table):
                _rank_logits(call, layer, x_table, None, id_table)
            return ids

    def topk(
        self, segments: Sequence[Selection], arrays: Arrays, x: Array, k: int
    ) -> tuple[Array, Array]:
        with self._call(arrays) as call:
            x_table = self._activations(call, x)
            values, value_table = call.result(x_table.rows, k, "float32")
            ids, id_table = call.result(x_table.rows, k, "int64")
            _rank_logits(call, self._layer(segments), x_table, value_table, id_table)
            return values, ids

    def rows(self, selection: Selection, arrays: Arrays, ids: Array, dtype: str) -> Array:
        with self._call(arrays) as call:
            values, table = call.result(math.prod(ids.shape), selection.cols, dtype)
            matrix = self.matrix(selection.placement, selection.experts.start)
            _expand(call, matrix, table, call.readable(ids))
            return values

    def dequantize(self, placement: Placement, rows: range, arrays: Arrays, dtype: str) -> Array:
        with self._call(arrays) as call:
            if placement.is_expanded:
                return super().dequantize(placement, rows, arrays, dtype)
            height, tiling = placement.tensor.rows, placement.tiling
            unwanted = rows.start % height % tiling.tiled.rows if tiling else 0
            start = rows.start - unwanted
            values, table = call.result(rows.stop - start, placement.tensor.cols, dtype)
            for expert in range(start // height, ceil_div(rows.stop, height)):
                base = expert * height
                first, stop = max(start, base), min(rows.stop, base + height)
                source = self.matrix(placement, expert).some_rows(range(first - base, stop - base))
                _expand(call, source, table.some_rows(range(first - start, stop - start)))
            return values[unwanted:]

    def raw_blocks(self, selection: Selection, arrays: Arrays) -> Array:
        placement, rows = selection.placement, selection.all_rows
        with self._call(arrays) as call:
            is_held = not (placement.is_expanded or placement.path == "unsupported")
            if not is_held or (placement.tiling and not self._answers.trusts(MOVE_BYTES)):
                return super().raw_blocks(selection, arrays)
            address, width = self._addresses[placement.tensor.name], placement.tensor.row_bytes
            blocks, table = call.result(len(rows), width, "uint8")
            if tiling := placement.tiling:
                held = range(tiling.tile_rows)
                self._replayer.undo(call.stream, tiling, address, held, table.address, rows)
            else:
                start = address + rows.start * width
                self._gpu.copy(call.stream.handle, table.address, start, len(rows) * width)
            return blocks

    @contextmanager
    def _call(self, arrays: Arrays) -> Iterator[Call]:
        with self._lock, self._gpu.active():
            self.check_open()
            call = Call(self._gpu, arrays)
            try:
                yield call
            finally:
                self._gpu.note_use(call.stream.handle)

    def _activations(self, call: Call, x: Array) -> Table:
        if self._arch < BFLOAT16_ARCH and dtype_name(x.dtype) == "bfloat16":
            raise UsageError(f"bfloat16 needs sm_{BFLOAT16_ARCH}, not sm_{self._arch}; use float16")
        return call.readable(x, _ACTIVATION_ALIGNMENT)

    def _layer(self, segments: Sequence[Selection]) -> Layer:
        key = tuple((s.placement.tensor.name, s.experts.start) for s in segments)
        if key not in self._layers:
            matrices = [self.matrix(s.placement, s.experts.start) for s in segments]
            self._layers[key] = Layer(self._gpu, matrices, self._tuning.shape_for)
        return self._layers[key]


def _release(gpu: Device, memory: Allocation, replayer: Replayer) -> None:
    """Whether the model was closed or only dropped, work on any stream may still read it."""
    try:
        gpu.wait_for_uses()
    finally:
        memory.release()
        replayer.release()


def _expand(call: Call, source: Matrix | Table, out: Table, ids: Table | None = None) -> None:
    """A 16-bit kernel that fails its check gives way to the float32 one, which the load checked."""
    answers = known_answers(call.stream.device)
    if isinstance(source, Table):
        answers.require(COPY_ROWS)
    elif not answers.trusts(dequantize_kernel(source.layout.name, out.dtype)):
        answers.require(COPY_ROWS)
        dequantize(call.stream, source, exact := call.temporary(out.rows, out.cols, "float32"), ids)
        source, ids = exact, None
    dequantize(call.stream, source, out, ids)


def _rank_logits(call: Call, layer: Layer, x: Table, values: Table | None, ids: Table) -> None:
    answers = known_answers(call.stream.device)
    answers.require(kernel := TOP_K if answers.trusts(TOP_K) else PLAIN_TOP_K)
    step = min(x.rows, max(1, _LOGIT_BYTES // (layer.rows * ITEM_BYTES["float32"])))
    buffer = call.temporary(step, layer.rows, "float32")
    for first in range(0, x.rows, step):
        tokens = range(first, min(first + step, x.rows))
        logits = buffer.some_rows(range(len(tokens)))
        layer.multiply(call.stream, x.some_rows(tokens), None, logits, call.scratch)
        top_k(
            call.stream, kernel, logits, values and values.some_rows(tokens), ids.some_rows(tokens)
        )
