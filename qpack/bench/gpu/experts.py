"""Time the MoE matmul on expert weights, against fp16 cuBLAS on each chosen expert."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

import numpy as np
from numpy.typing import NDArray

from qpack.bench.results import ExpertsResult, RoutedTiming
from qpack.bench.workload import ExpertsShape
from qpack.format_spec.artifact.transforms import padded_rows_for
from qpack.format_spec.layouts.ggml_types import decode
from qpack.format_spec.layouts.targets import OLDEST_ARCH
from qpack.loaders.gpu.launch.matrix import Matrix
from qpack.loaders.gpu.launch.routes import Routes
from qpack.loaders.gpu.matmul.routed_launcher import RoutedLauncher
from .contenders import ProductContender, checked_rows, relative_error
from .rig import Rig


def measure_experts(
    rig: Rig, stack: ExpertsShape, batches: Sequence[int], bandwidth: float
) -> ExpertsResult:
    shape, timings = stack.expert, {}
    assert shape.layout is not None
    for batch in batches:
        draws = np.random.default_rng(0).random((batch, stack.experts))
        ids = draws.argsort()[:, : stack.chosen].astype(np.int32)
        with rig.scope():
            seconds, error = _time_routed(rig, stack, ids)
        with rig.scope():
            speedup = _time_cublas(rig, stack, ids) / seconds
        rate = len(np.unique(ids)) * shape.rows * shape.row_bytes / seconds
        figures = (seconds * 1e6, rate / 1e9, rate / bandwidth)
        timings[batch] = RoutedTiming(*figures, error, error <= ProductContender.tolerance, speedup)
    sizes = (stack.experts, stack.chosen, shape.rows, shape.cols)
    return ExpertsResult(shape.kind.name, shape.layout.name, *sizes, timings)


def _time_routed(rig: Rig, stack: ExpertsShape, ids: NDArray[np.int32]) -> tuple[float, float]:
    """The seconds of one MoE matmul, and the relative error of the last token's results."""
    shape, stream = stack.expert, rig.stream
    assert shape.layout is not None
    stride = padded_rows_for(shape.rows, shape.layout.contract)
    count = rig.copies_to_rotate(len(np.unique(ids)) * shape.rows * shape.row_bytes)
    copies, _ = rig.matrices(replace(shape, rows=stack.experts * stride), count)
    firsts = [
        replace(m, rows=shape.rows, expert_rows=stride) for m in copies if isinstance(m, Matrix)
    ]
    (x, given), y = rig.activations(len(ids), shape.cols), rig.table(ids.size, shape.rows)
    routes = Routes(rig.table(len(ids), stack.chosen, "int32"), range(stack.experts), stack.experts)
    rig.device.upload(stream.handle, routes.ids.address, ids.reshape(-1).view(np.uint8))
    products = [RoutedLauncher([first], rig.device.arch, rig.tuning) for first in firsts]
    calls = [partial(p.multiply, stream, routes, given, None, y, rig.scratch) for p in products]

    calls[0]()
    last, rows = y.some_rows(range(ids.size - stack.chosen, ids.size)), checked_rows(shape.rows)
    found = rig.device.download(stream.handle, last.address, last.end - last.address)
    sample = shape.sample()
    truth = decode(shape.kind, sample[np.add.outer(ids[-1] * stride, rows) % len(sample)])
    expected = truth.reshape(stack.chosen, len(rows), -1) @ x[-1].astype(np.float64)
    error = relative_error(found.view(np.float16).reshape(stack.chosen, -1)[:, rows], expected)
    return rig.seconds_for_each(calls), error


def _time_cublas(rig: Rig, stack: ExpertsShape, ids: NDArray[np.int32]) -> float:
    """The seconds that cuBLAS takes, not counting gathering tokens or reading the ids back."""
    shape, counts = stack.expert, np.unique(ids, return_counts=True)[1].tolist()
    x, y = rig.activations(max(counts), shape.cols)[1], rig.table(max(counts), shape.rows)
    copies = rig.copies_to_rotate(2 * len(counts) * shape.rows * shape.cols)
    calls: list[Callable[[], object]] = []
    for count in counts * copies:
        # Planning for a V100 makes dense weights use cuBLAS, not a qpack kernel.
        cublas = rig.product([rig.table(shape.rows, shape.cols)], OLDEST_ARCH)
        own = (x.some_rows(range(count)), None, y.some_rows(range(count)))
        calls.append(partial(cublas.multiply, rig.stream, *own, rig.scratch))
    return rig.seconds_for_each(calls) * len(counts)
