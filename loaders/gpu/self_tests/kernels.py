"""Each kernel's self-test: run it on a small input, and compare the result with NumPy's."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from qpack.format_spec.artifact.transforms import tiling_of
from qpack.format_spec.layouts.shipped import LAYOUTS, RAW
from qpack.format_spec.layouts.types.float8 import E4M3_DTYPE
from qpack.loaders.core.dtypes import FLOATS
from qpack.loaders.gpu.catalog import CACHE_KERNELS, DequantizeKernel, Kernel
from qpack.loaders.gpu.launch import dense, quantized
from qpack.loaders.gpu.launch.dequantize import dequantize
from qpack.loaders.gpu.launch.repack import Repacker
from qpack.loaders.gpu.runtime.device import CompileError, Device
from . import expert_cache, matmuls, operators, routers
from .fixture import ROWS, Fixture, is_close, rounded

# Each dtype that weights can have, with another one.
_MIXED_DTYPES = [*zip(FLOATS, (*FLOATS[1:], FLOATS[0]), strict=True), (E4M3_DTYPE, "float16")]


def find_fault(device: Device, kernel: Kernel) -> str | None:
    """Run the kernel's self-test. Returns what went wrong, or None if it passed."""
    try:
        with Fixture.on(device) as fixture:
            is_right = all(_SELF_TESTS[kernel.kind](fixture, kernel))
    except CompileError as error:
        return str(error)
    return None if is_right else f"{kernel.name} failed its self-test"


def cublas_is_right(device: Device) -> bool:
    with Fixture.on(device) as fixture:
        x, gpu_x = fixture.numbers(20, 64, "float16")
        weights, gpu_weights = fixture.numbers(ROWS, 64, "float16")
        y = fixture.empty(20, ROWS, "float32")
        scratch = fixture.empty(1, 1 << 16, "uint8")
        workspace = range(scratch.address, scratch.end)
        device.gemm(fixture.stream.handle, gpu_x, gpu_weights, y, False, workspace)
        return is_close(fixture.get(y), x @ weights.T)


def _dequantize(fixture: Fixture, kernel: DequantizeKernel) -> Iterator[bool]:
    values, matrix = fixture.matrix(kernel.layout, 2 * kernel.layout.contract.cols)
    for ids in (None, np.array([ROWS - 1, 0, 9])):
        expected = rounded(values if ids is None else values[ids], kernel.dtype)
        out = fixture.empty(len(expected), matrix.cols, kernel.dtype)
        dequantize(fixture.stream, matrix, out, None if ids is None else fixture.put(ids, "int64"))
        yield np.array_equal(fixture.get(out), expected)


def _move_bytes(fixture: Fixture, kernel: Kernel) -> Iterator[bool]:
    """Pack and unpack a matrix, in one layout for each number of planes."""
    repacker = Repacker(fixture.stream.device)
    stream = fixture.stream
    packed = [layout for layout in LAYOUTS.values() if layout.variant != RAW]
    by_planes = {len(layout.contract.planes): layout for layout in packed}
    for layout in by_planes.values():
        tiling = tiling_of(layout, ROWS, 2 * layout.contract.cols)
        blocks = fixture.random.integers(0, 256, (ROWS, tiling.row_bytes), np.uint8)
        tiles = fixture.empty(1, tiling.nbytes, "uint8")
        unpacked = fixture.empty(ROWS, tiling.row_bytes, "uint8")
        rows = range(ROWS)
        held = range(tiling.tile_rows)
        # Two launches share the first tile.
        for some_rows in (rows[:5], rows[5:]):
            raw = fixture.put(blocks[some_rows], "uint8")
            repacker.apply(stream, tiling, raw.address, some_rows, tiles.address)
        repacker.undo(stream, tiling, tiles.address, held, unpacked.address, rows)
        yield np.array_equal(fixture.get(tiles)[0], tiling.apply(blocks, held))
        yield np.array_equal(fixture.get(unpacked), blocks)


def _copy_rows(fixture: Fixture, kernel: Kernel) -> Iterator[bool]:
    ids = np.array([2, 0])
    for source, target in _MIXED_DTYPES:
        values, gpu_values = fixture.numbers(3, 300, source)
        bias, gpu_bias = fixture.numbers(1, 300, source if source in FLOATS else target)
        out = fixture.empty(2, 300, target)
        dense.copy_rows(fixture.stream, gpu_values, out, fixture.put(ids, "int32"), gpu_bias)
        expected = rounded((values[ids] + bias).astype(np.float32), target)
        yield np.array_equal(fixture.get(out), expected)


def _mixed_matmul(fixture: Fixture, kernel: Kernel) -> Iterator[bool]:
    for weight_dtype, x_dtype in _MIXED_DTYPES:
        weights, gpu_weights = fixture.numbers(5, 150, weight_dtype)
        x, gpu_x = fixture.numbers(2, 150, x_dtype)
        bias, gpu_bias = fixture.numbers(1, 5, weight_dtype if weight_dtype in FLOATS else x_dtype)
        y = fixture.empty(2, 5, "float32")
        dense.mixed_matmul(fixture.stream, gpu_weights, gpu_x, gpu_bias, y)
        yield is_close(fixture.get(y), x @ weights.T + bias)


def _keys_to_ids(fixture: Fixture, kernel: Kernel) -> Iterator[bool]:
    ids = np.arange(40)[:, None] * 1000
    keys = fixture.put(~ids, "int64")
    quantized.keys_to_ids(fixture.stream, keys)
    yield np.array_equal(fixture.get(keys), ids)


def _top_k(fixture: Fixture, kernel: Kernel) -> Iterator[bool]:
    logits = fixture.random.integers(-300, 300, (2, 1100))
    values = fixture.empty(2, 5, "float32")
    ids = fixture.empty(2, 5, "int64")
    dense.top_k(fixture.stream, kernel, fixture.put(logits, "float32"), values, ids)
    yield np.array_equal(fixture.get(ids), np.argsort(-logits, kind="stable")[:, :5])
    yield np.array_equal(fixture.get(values), -np.sort(-logits)[:, :5])


def _copy_bytes(fixture: Fixture, kernel: Kernel) -> Iterator[bool]:
    data = fixture.random.integers(0, 256, (1, 20_000), np.uint8)
    source = fixture.put(data, "uint8")
    out = fixture.empty(1, data.size, "uint8")
    dense.copy_bytes(fixture.stream, out.address, source.address, data.size)
    yield np.array_equal(fixture.get(out), data)


# By kind of kernel. Each takes that kind's own subclass of Kernel, and yields what it compared.
_SELF_TESTS: dict[str, Callable[[Fixture, Any], Iterator[bool]]] = {
    **dict.fromkeys(operators.SAMPLES, operators.simple),
    "epilogue": operators.epilogue,
    "rope_store": operators.around_attention,
    "merge_splits": operators.around_attention,
    "split_attention": operators.split_attention,
    "tiled_attention": operators.tiled_attention,
    "delta_rule": operators.delta_rule,
    "route_tokens": routers.route_tokens,
    "matmul": matmuls.matmul,
    "routed_fp32": matmuls.routed_fp32,
    "sort_pairs": matmuls.sort_pairs,
    **dict.fromkeys((kernel.name for kernel in CACHE_KERNELS), expert_cache.cache_kernels),
    "router_logits": routers.router_logits,
    "choose_experts": routers.choose_experts,
    "add_parts": matmuls.add_parts,
    "dequantize": _dequantize,
    "move_bytes": _move_bytes,
    "copy_rows": _copy_rows,
    "copy_bytes": _copy_bytes,
    "mixed_matmul": _mixed_matmul,
    "keys_to_ids": _keys_to_ids,
    "top_k": _top_k,
    "plain_top_k": _top_k,
}
