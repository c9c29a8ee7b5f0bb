"""Each kernel's self-test: run it on a small input, and compare the result with NumPy's."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from qpack.format_spec.artifact.transforms import tiling_of
from qpack.format_spec.layouts.shipped import LAYOUTS, RAW
from qpack.loaders.core.dtypes import FLOATS
from qpack.loaders.gpu.catalog import CACHE_KERNELS, DequantizeKernel, Kernel
from qpack.loaders.gpu.launch import dense, quantized
from qpack.loaders.gpu.launch.dequantize import dequantize
from qpack.loaders.gpu.launch.replay import Replayer
from qpack.loaders.gpu.runtime.device import CompileError, Device
from . import cache_probe, operator_probes, product_probes, router_probes
from .test_data import ROWS, TestData, is_close, rounded


def find_fault(device: Device, kernel: Kernel) -> str | None:
    try:
        with TestData.on(device) as bench:
            is_right = all(_PROBES[kernel.kind](bench, kernel))
    except CompileError as error:
        return str(error)
    return None if is_right else f"{kernel.name} failed its self-test"


def cublas_is_right(device: Device) -> bool:
    with TestData.on(device) as bench:
        (x, given), (weights, held) = (bench.numbers(rows, 64, "float16") for rows in (20, ROWS))
        y, space = bench.empty(20, ROWS, "float32"), bench.empty(1, 1 << 16, "uint8")
        device.gemm(bench.stream.handle, given, held, y, False, range(space.address, space.end))
        return is_close(bench.get(y), x @ weights.T)


def _dequantize(bench: TestData, kernel: DequantizeKernel) -> Iterator[bool]:
    values, matrix = bench.matrix(kernel.layout, 2 * kernel.layout.contract.cols)
    for ids in (None, np.array([ROWS - 1, 0, 9])):
        expected = rounded(values if ids is None else values[ids], kernel.dtype)
        out = bench.empty(len(expected), matrix.cols, kernel.dtype)
        dequantize(bench.stream, matrix, out, None if ids is None else bench.put(ids, "int64"))
        yield np.array_equal(bench.get(out), expected)


def _move_bytes(bench: TestData, kernel: Kernel) -> Iterator[bool]:
    """Pack and unpack a matrix, in one layout for each number of planes."""
    replayer, stream = Replayer(bench.stream.device), bench.stream
    packed = {len(one.contract.planes): one for one in LAYOUTS.values() if one.variant != RAW}
    for layout in packed.values():
        tiling = tiling_of(layout, ROWS, 2 * layout.contract.cols)
        blocks = bench.random.integers(0, 256, (ROWS, tiling.row_bytes), np.uint8)
        tiles, back = (
            bench.empty(1, tiling.nbytes, "uint8"),
            bench.empty(ROWS, tiling.row_bytes, "uint8"),
        )
        rows, held = range(ROWS), range(tiling.tile_rows)
        # Two launches share the first tile.
        for some_rows in (rows[:5], rows[5:]):
            raw = bench.put(blocks[some_rows], "uint8")
            replayer.apply(stream, tiling, raw.address, some_rows, tiles.address)
        replayer.undo(stream, tiling, tiles.address, held, back.address, rows)
        yield np.array_equal(bench.get(tiles)[0], tiling.apply(blocks, held))
        yield np.array_equal(bench.get(back), blocks)


def _copy_rows(bench: TestData, kernel: Kernel) -> Iterator[bool]:
    ids = np.array([2, 0])
    for source, target in zip(FLOATS, (*FLOATS[1:], FLOATS[0]), strict=True):
        (values, given), (bias, added) = (bench.numbers(rows, 300, source) for rows in (3, 1))
        out = bench.empty(2, 300, target)
        dense.copy_rows(bench.stream, given, out, bench.put(ids, "int32"), added)
        yield np.array_equal(bench.get(out), rounded((values[ids] + bias).astype("f4"), target))


def _mixed_matmul(bench: TestData, kernel: Kernel) -> Iterator[bool]:
    for own, other in zip(FLOATS, (*FLOATS[1:], FLOATS[0]), strict=True):
        (weights, held), (x, given) = bench.numbers(5, 150, own), bench.numbers(2, 150, other)
        (bias, added), y = bench.numbers(1, 5, own), bench.empty(2, 5, "float32")
        dense.mixed_matmul(bench.stream, held, given, added, y)
        yield is_close(bench.get(y), x @ weights.T + bias)


def _keys_to_ids(bench: TestData, kernel: Kernel) -> Iterator[bool]:
    ids = np.arange(40)[:, None] * 1000
    quantized.keys_to_ids(bench.stream, keys := bench.put(~ids, "int64"))
    yield np.array_equal(bench.get(keys), ids)


def _top_k(bench: TestData, kernel: Kernel) -> Iterator[bool]:
    logits = bench.random.integers(-300, 300, (2, 1100))
    values, ids = bench.empty(2, 5, "float32"), bench.empty(2, 5, "int64")
    dense.top_k(bench.stream, kernel, bench.put(logits, "float32"), values, ids)
    yield np.array_equal(bench.get(ids), np.argsort(-logits, kind="stable")[:, :5])
    yield np.array_equal(bench.get(values), -np.sort(-logits)[:, :5])


def _copy_bytes(bench: TestData, kernel: Kernel) -> Iterator[bool]:
    data = bench.random.integers(0, 256, (1, 20_000), np.uint8)
    source, out = bench.put(data, "uint8"), bench.empty(1, data.size, "uint8")
    dense.copy_bytes(bench.stream, out.address, source.address, data.size)
    yield np.array_equal(bench.get(out), data)


_PROBES: dict[str, Callable[[TestData, Any], Iterator[bool]]] = {
    **dict.fromkeys(operator_probes.SAMPLES, operator_probes.simple),
    "epilogue": operator_probes.epilogue,
    "rope_store": operator_probes.around_attention,
    "merge_splits": operator_probes.around_attention,
    "split_attention": operator_probes.split_attention,
    "tiled_attention": operator_probes.tiled_attention,
    "delta_rule": operator_probes.delta_rule,
    "route_tokens": router_probes.route_tokens,
    "matmul": product_probes.matmul,
    "routed_fp32": product_probes.routed_fp32,
    "sort_pairs": product_probes.sort_pairs,
    **dict.fromkeys((kernel.name for kernel in CACHE_KERNELS), cache_probe.visits),
    "router_logits": router_probes.logits,
    "choose_experts": router_probes.choose,
    "add_parts": router_probes.add_parts,
    "dequantize": _dequantize,
    "move_bytes": _move_bytes,
    "copy_rows": _copy_rows,
    "copy_bytes": _copy_bytes,
    "mixed_matmul": _mixed_matmul,
    "keys_to_ids": _keys_to_ids,
    "top_k": _top_k,
    "plain_top_k": _top_k,
}
