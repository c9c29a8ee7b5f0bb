"""Time the MoE matmul on expert weights, against fp16 cuBLAS on each chosen expert."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

import numpy as np
from numpy.typing import NDArray

from qpack.bench.gpu.contenders import LauncherContender, checked_rows, relative_error
from qpack.bench.gpu.rig import Rig
from qpack.bench.workload import ExpertsShape
from qpack.format_spec.artifact.transforms import padded_rows_for
from qpack.format_spec.layouts.ggml_types import decode
from qpack.format_spec.layouts.targets import OLDEST_ARCH
from qpack.loaders.gpu.launch.matrix import Matrix
from qpack.loaders.gpu.launch.routes import Routes
from qpack.loaders.gpu.matmul.routed_launcher import RoutedLauncher
from .results import ExpertsResult, RoutedTiming


def measure_experts(rig: Rig, stack: ExpertsShape, batches: Sequence[int]) -> ExpertsResult:
    shape = stack.expert
    timings = {}
    assert shape.layout is not None
    for batch in batches:
        draws = np.random.default_rng(0).random((batch, stack.experts))
        ids = draws.argsort()[:, : stack.chosen].astype(np.int32)
        with rig.scope():
            seconds, error = _time_routed(rig, stack, ids)
        with rig.scope():
            speedup = _time_cublas(rig, stack, ids) / seconds
        rate = len(np.unique(ids)) * shape.rows * shape.row_bytes / seconds
        timings[batch] = RoutedTiming(
            microseconds=seconds * 1e6,
            gb_per_second=rate / 1e9,
            bandwidth_share=rig.bandwidth_share(rate),
            error=error,
            correct=error <= LauncherContender.tolerance,
            speedup=speedup,
        )
    return ExpertsResult(
        shape.kind.name,
        shape.layout.name,
        stack.experts,
        stack.chosen,
        shape.rows,
        shape.cols,
        timings,
    )


def _time_routed(rig: Rig, stack: ExpertsShape, ids: NDArray[np.int32]) -> tuple[float, float]:
    """The seconds of one MoE matmul, and the relative error of the last token's results."""
    shape = stack.expert
    stream = rig.stream
    assert shape.layout is not None
    stride = padded_rows_for(shape.rows, shape.layout.contract)
    count = rig.copies_to_rotate(len(np.unique(ids)) * shape.rows * shape.row_bytes)
    copies, _ = rig.matrices(replace(shape, rows=stack.experts * stride), count)
    firsts = [
        replace(copy, rows=shape.rows, expert_rows=stride)
        for copy in copies
        if isinstance(copy, Matrix)
    ]
    x, given = rig.activations(len(ids), shape.cols)
    y = rig.table(ids.size, shape.rows)
    routes = Routes(rig.table(len(ids), stack.chosen, "int32"), range(stack.experts), stack.experts)
    rig.device.upload(stream.handle, routes.ids.address, ids.reshape(-1).view(np.uint8))
    launchers = [RoutedLauncher([first], rig.device.arch, rig.tuning) for first in firsts]
    calls = [
        partial(launcher.multiply, stream, routes, given, None, y, rig.scratch)
        for launcher in launchers
    ]

    calls[0]()
    last = y.some_rows(range(ids.size - stack.chosen, ids.size))
    rows = checked_rows(shape.rows)
    found = rig.device.download(stream.handle, last.address, last.end - last.address)
    sample = shape.sample()
    truth = decode(shape.kind, sample[np.add.outer(ids[-1] * stride, rows) % len(sample)])
    expected = truth.reshape(stack.chosen, len(rows), -1) @ x[-1].astype(np.float64)
    error = relative_error(found.view(np.float16).reshape(stack.chosen, -1)[:, rows], expected)
    return rig.seconds_for_each(calls), error


def _time_cublas(rig: Rig, stack: ExpertsShape, ids: NDArray[np.int32]) -> float:
    """The seconds that cuBLAS takes, not counting gathering tokens or reading the ids back."""
    shape = stack.expert
    counts = np.unique(ids, return_counts=True)[1].tolist()
    _, x = rig.activations(max(counts), shape.cols)
    y = rig.table(max(counts), shape.rows)
    copies = rig.copies_to_rotate(2 * len(counts) * shape.rows * shape.cols)
    calls: list[Callable[[], object]] = []
    for count in counts * copies:
        # Planning for a V100 makes dense weights use cuBLAS, not a qpack kernel.
        cublas = rig.launcher([rig.table(shape.rows, shape.cols)], OLDEST_ARCH)
        inputs = x.some_rows(range(count))
        outputs = y.some_rows(range(count))
        calls.append(partial(cublas.multiply, rig.stream, inputs, None, outputs, rig.scratch))
    return rig.seconds_for_each(calls) * len(counts)
