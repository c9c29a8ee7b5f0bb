"""A small problem for each kernel, whose answer NumPy knows."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from qpack.format_spec.artifact.transforms import tiling_of
from qpack.format_spec.base.sizes import round_up
from qpack.format_spec.layouts.ggml_types import decode, type_by_name
from qpack.format_spec.layouts.shipped import LAYOUTS, RAW, Layout
from qpack.loaders.dtypes import FLOATS, ITEM_BYTES
from .. import catalog
from ..catalog import DequantizeKernel, Kernel, MatmulKernel
from ..launch import dense, quantized, rotary
from ..launch.dequantize import dequantize
from ..launch.matrix import Matrix
from ..launch.replay import Replayer
from ..launch.shapes import RING_STAGES, LaunchShape, Problem
from ..runtime.device import CompileError, Device, Stream, Table
from .samples import random_blocks

# The documented errors of a product: exact, and with weights or results rounded to 16 bits.
_TOLERANCES = {"float32": 1e-4, "float16": 1e-3, "bfloat16": 4e-3}
# A tile and a padded one, in any layout.
_ROWS = 33
_MEMORY_BYTES = 1 << 20
_ALIGNMENT = 256


def find_fault(device: Device, kernel: Kernel) -> str | None:
    try:
        with Bench.on(device) as bench:
            is_right = all(_PROBES[kernel.kind](bench, kernel))
    except CompileError as error:
        return str(error)
    return None if is_right else f"{kernel.name} failed its known-answer check"


def cublas_is_right(device: Device) -> bool:
    with Bench.on(device) as bench:
        (x, given), (weights, held) = (bench.numbers(rows, 64, "float16") for rows in (20, _ROWS))
        y, space = bench.empty(20, _ROWS, "float32"), bench.empty(1, 1 << 16, "uint8")
        device.gemm(bench.stream.handle, given, held, y, False, range(space.address, space.end))
        return _is_close(bench.get(y), x @ weights.T)


class Bench:
    """A stream and some memory of a probe's own, so that it can run while others capture."""

    def __init__(self, stream: Stream, memory: range) -> None:
        self.stream, self._memory = stream, memory
        self.random = np.random.default_rng(0)

    @staticmethod
    @contextmanager
    def on(device: Device) -> Iterator["Bench"]:
        with device.beside_captures(), ExitStack() as cleanup:
            memory = device.allocate(_MEMORY_BYTES, "a known-answer check")
            cleanup.callback(memory.release)
            stream = Stream(device, cleanup.enter_context(device.new_stream()))
            # An earlier probe may have left the right answer here.
            device.zero(stream.handle, memory.address, _MEMORY_BYTES)
            yield Bench(stream, range(memory.address, memory.address + _MEMORY_BYTES))

    def empty(self, rows: int, cols: int, dtype: str) -> Table:
        table = Table.dense(self._memory.start, dtype, rows, cols)
        assert table.end <= self._memory.stop
        self._memory = range(round_up(table.end, _ALIGNMENT), self._memory.stop)
        return table

    def put(self, array: NDArray[Any], dtype: str) -> Table:
        table = self.empty(array.size // array.shape[-1], array.shape[-1], dtype)
        data = _encoded(array, dtype).reshape(-1).view(np.uint8)
        self.stream.device.upload(self.stream.handle, table.address, data)
        return table

    def get(self, table: Table) -> NDArray[Any]:
        nbytes = table.rows * table.cols * ITEM_BYTES[table.dtype]
        data = self.stream.device.download(self.stream.handle, table.address, nbytes)
        return _decoded(data, table.dtype).reshape(table.rows, -1)

    def numbers(self, rows: int, cols: int, dtype: str) -> tuple[NDArray[np.float64], Table]:
        values = _rounded(self.random.standard_normal((rows, cols)), dtype)
        return values.astype(np.float64), self.put(values, dtype)

    def matrix(self, layout: Layout, blocks: int) -> tuple[NDArray[np.float32], Matrix]:
        """Packed on the host, so that one kernel's check does not rest on another."""
        kind, cols = type_by_name(layout.contract.type), blocks * layout.contract.cols
        data = random_blocks(kind, _ROWS, cols, self.random)
        values = decode(kind, data).reshape(_ROWS, cols)
        if layout.variant != RAW:
            tiling = tiling_of(layout, _ROWS, cols)
            data = tiling.apply(data, range(tiling.tile_rows))
        return values, Matrix.at(self.put(data, "uint8").address, layout, _ROWS, cols)


def _encoded(array: NDArray[Any], dtype: str) -> NDArray[Any]:
    if dtype != "bfloat16":
        return np.ascontiguousarray(array, dtype)
    bits = array.astype(np.float32).view(np.uint32)
    return ((bits + 0x7FFF + (bits >> 16 & 1)) >> 16).astype(np.uint16)


def _decoded(data: NDArray[Any], dtype: str) -> NDArray[Any]:
    if dtype != "bfloat16":
        return data.view(dtype)
    return (data.view(np.uint16).astype(np.uint32) << 16).view(np.float32)


def _rounded(array: NDArray[Any], dtype: str) -> NDArray[Any]:
    return _decoded(_encoded(array, dtype), dtype)


def _is_close(found: NDArray[Any], expected: NDArray[Any], dtype: str = "float32") -> bool:
    with np.errstate(all="ignore"):
        return bool(
            np.linalg.norm(found - expected) <= _TOLERANCES[dtype] * np.linalg.norm(expected)
        )


def _matmul(bench: Bench, kernel: MatmulKernel) -> Iterator[bool]:
    """Every type, more than a pass of tokens, and enough columns to go round the ring."""
    layouts = kernel.layouts if kernel.layouts[1:] else kernel.layouts * 2
    cols, tokens = _probe_cols(kernel), 3 if kernel.normed else kernel.tokens + 1
    parts, matrices = zip(
        *(bench.matrix(one, cols // one.contract.cols) for one in layouts), strict=True
    )
    rows, epsilon = len(layouts) * _ROWS, 0.5
    (x, given), (norm, held) = (bench.numbers(n, cols, kernel.dtype) for n in (tokens, 1))
    if kernel.normed:
        x = _rounded(x / np.sqrt(np.mean(x**2, 1, keepdims=True) + epsilon) * norm, kernel.dtype)
    firsts = range(0, rows, _ROWS)
    problem = Problem(
        matrices, firsts, kernel.engine, kernel.dtype, kernel.tokens, tokens * kernel.normed
    )
    shape = LaunchShape(2, catalog.STAGED.get(kernel.feed, 2), kernel.feed)
    if problem.shared_bytes(shape) > bench.stream.device.shared_bytes:
        shape = LaunchShape(1, shape.row_warps, kernel.feed)

    def run(y: Table, bias: Table | None = None, gate: str | None = None, **addresses: int) -> Any:
        launch = quantized.MatmulLaunch(replace(problem, gate=gate), shape)
        launch.multiply(
            bench.stream, given, bias, y, **addresses, norm=held.address, epsilon=epsilon
        )
        return bench.get(y)

    found = run(y := bench.empty(tokens, rows, "float32"))
    is_exact = kernel.tokens <= catalog.EXACT_TOKENS and not kernel.normed
    yield _is_close(found, x @ np.vstack(parts).T, "float32" if is_exact else kernel.dtype)
    run(y, keys=(keys := bench.empty(tokens, 1, "int64")).address)
    yield np.array_equal(~bench.get(keys)[:, 0] & 0xFFFFFFFF, found.argmax(1))
    bias, added = bench.numbers(1, rows, "float32")
    expected, gate = found + bias, None if kernel.layouts[1:] else "silu"
    if gate:
        expected = expected[:, :_ROWS] * expected[:, _ROWS:] / (1 + np.exp(-expected[:, :_ROWS]))
    residual, kept = bench.numbers(tokens, expected.shape[1], kernel.dtype)
    narrow = run(bench.empty(tokens, kept.cols, kernel.dtype), added, gate, residual=kept.address)
    yield _is_close(narrow, expected + residual, kernel.dtype)


def _probe_cols(kernel: MatmulKernel) -> int:
    """For two warps. A type of small blocks ends in part of a step."""
    widest = max(kernel.layouts, key=lambda layout: layout.contract.cols)
    if kernel.feed == catalog.REGISTERS:
        return (2 * kernel.engine.ring(widest, kernel.tokens) + 1) * widest.contract.cols
    return 2 * RING_STAGES * catalog.STEP_COLS + widest.contract.cols


def _rotate_and_cache(bench: Bench, kernel: Kernel) -> Iterator[bool]:
    for dtype, interleaved in zip(FLOATS, (True, False, True), strict=True):
        heads = rotary.Heads(2, 1, 80, interleaved, 0.5)
        (qkv, given), (angles, table) = bench.numbers(2, 4 * 80, dtype), bench.numbers(4, 80, dtype)
        norm, held = bench.numbers(1, 80, dtype)
        queries, cache = bench.empty(2 * 2, 80, dtype), bench.empty(2 * 4, 80, dtype)
        position, norms = bench.put(np.array([1]), "int64"), (0, held.address)
        rotary.rotate_and_cache(bench.stream, heads, norms, given, table, position, queries, cache)
        by_head = qkv.reshape(2, 4, 80).swapaxes(0, 1)
        if interleaved:
            by_head[:3] = np.concatenate([by_head[:3, :, ::2], by_head[:3, :, 1::2]], -1)
        by_head[2] *= norm / np.sqrt(np.mean(by_head[2] ** 2, 1, keepdims=True) + heads.epsilon)
        turns = angles[1:3, :40] + 1j * angles[1:3, 40:]
        turned = (by_head[:3, :, :40] + 1j * by_head[:3, :, 40:]) * turns
        by_head[:3] = np.concatenate([turned.real, turned.imag], -1)
        yield _is_close(bench.get(queries).reshape(2, 2, 80), by_head[:2], dtype)
        yield _is_close(bench.get(cache).reshape(2, 4, 80)[:, 1:3], by_head[2:], dtype)


def _dequantize(bench: Bench, kernel: DequantizeKernel) -> Iterator[bool]:
    values, matrix = bench.matrix(kernel.layout, 2)
    for ids in (None, np.array([_ROWS - 1, 0, 9])):
        expected = _rounded(values if ids is None else values[ids], kernel.dtype)
        out = bench.empty(len(expected), matrix.cols, kernel.dtype)
        dequantize(bench.stream, matrix, out, None if ids is None else bench.put(ids, "int64"))
        yield np.array_equal(bench.get(out), expected)


def _move_bytes(bench: Bench, kernel: Kernel) -> Iterator[bool]:
    """In a layout of each number of planes."""
    replayer, stream = Replayer(bench.stream.device), bench.stream
    packed = {len(one.contract.planes): one for one in LAYOUTS.values() if one.variant != RAW}
    for layout in packed.values():
        tiling = tiling_of(layout, _ROWS, 2 * layout.contract.cols)
        blocks = bench.random.integers(0, 256, (_ROWS, tiling.row_bytes), np.uint8)
        tiles, back = (
            bench.empty(1, tiling.nbytes, "uint8"),
            bench.empty(_ROWS, tiling.row_bytes, "uint8"),
        )
        rows, held = range(_ROWS), range(tiling.tile_rows)
        replayer.apply(stream, tiling, bench.put(blocks, "uint8").address, rows, tiles.address)
        replayer.undo(stream, tiling, tiles.address, held, back.address, rows)
        yield np.array_equal(bench.get(tiles)[0], tiling.apply(blocks, held))
        yield np.array_equal(bench.get(back), blocks)


def _copy_rows(bench: Bench, kernel: Kernel) -> Iterator[bool]:
    ids = np.array([2, 0])
    for source, target in zip(FLOATS, (*FLOATS[1:], FLOATS[0]), strict=True):
        (values, given), (bias, added) = (bench.numbers(rows, 300, source) for rows in (3, 1))
        out = bench.empty(2, 300, target)
        dense.copy_rows(bench.stream, given, out, bench.put(ids, "int32"), added)
        yield np.array_equal(bench.get(out), _rounded((values[ids] + bias).astype("f4"), target))


def _mixed_matmul(bench: Bench, kernel: Kernel) -> Iterator[bool]:
    for own, other in zip(FLOATS, (*FLOATS[1:], FLOATS[0]), strict=True):
        (weights, held), (x, given) = bench.numbers(5, 150, own), bench.numbers(2, 150, other)
        (bias, added), y = bench.numbers(1, 5, own), bench.empty(2, 5, "float32")
        dense.mixed_matmul(bench.stream, held, given, added, y)
        yield _is_close(bench.get(y), x @ weights.T + bias)


def _keys_to_ids(bench: Bench, kernel: Kernel) -> Iterator[bool]:
    ids = np.arange(40)[:, None] * 1000
    quantized.keys_to_ids(bench.stream, keys := bench.put(~ids, "int64"))
    yield np.array_equal(bench.get(keys), ids)


def _top_k(bench: Bench, kernel: Kernel) -> Iterator[bool]:
    logits = bench.random.integers(-300, 300, (2, 1100))
    values, ids = bench.empty(2, 5, "float32"), bench.empty(2, 5, "int64")
    dense.top_k(bench.stream, kernel, bench.put(logits, "float32"), values, ids)
    yield np.array_equal(bench.get(ids), np.argsort(-logits, kind="stable")[:, :5])
    yield np.array_equal(bench.get(values), -np.sort(-logits)[:, :5])


def _copy_bytes(bench: Bench, kernel: Kernel) -> Iterator[bool]:
    data = bench.random.integers(0, 256, (1, 20_000), np.uint8)
    source, out = bench.put(data, "uint8"), bench.empty(1, data.size, "uint8")
    dense.copy_bytes(bench.stream, out.address, source.address, data.size)
    yield np.array_equal(bench.get(out), data)


_PROBES: dict[str, Callable[[Bench, Any], Iterator[bool]]] = {
    "matmul": _matmul,
    "rotate_and_cache": _rotate_and_cache,
    "dequantize": _dequantize,
    "move_bytes": _move_bytes,
    "copy_rows": _copy_rows,
    "copy_bytes": _copy_bytes,
    "mixed_matmul": _mixed_matmul,
    "keys_to_ids": _keys_to_ids,
    "top_k": _top_k,
    "plain_top_k": _top_k,
}
