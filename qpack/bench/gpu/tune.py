"""Autotuning: time every pipeline and launch shape for each matmul, and save the fastest."""

from collections.abc import Sequence
from functools import partial
from itertools import chain

from qpack.bench.workload import Workload
from qpack.loaders.gpu.engines import TENSOR_CORE
from qpack.loaders.gpu.launch.quantized import launch_for
from qpack.loaders.gpu.launch.shapes import LaunchShape, Problem
from qpack.loaders.gpu.matmul.choice import pipeline_groups
from qpack.loaders.gpu.matmul.launcher import MatmulLauncher
from qpack.loaders.gpu.runtime.device import Array2D
from .rig import Rig, switched_off

_PASS = TENSOR_CORE.passes[-1]


def tune(rig: Rig, workload: Workload, batches: Sequence[int]) -> None:
    singles = [(shape,) for shape in workload.quantized_shapes]
    done: set[str] = set()
    for shapes in dict.fromkeys([*workload.layers, *singles]):
        with rig.scope():
            count = rig.copies_to_rotate(min(shape.rows * shape.row_bytes for shape in shapes))
            copies = list(zip(*(rig.matrices(shape, count)[0] for shape in shapes), strict=True))
            for batch in batches:
                _tune_shapes(rig, [rig.launcher(copy) for copy in copies], batch, done)
            if max(batches) >= _PASS:
                _find_crossover(rig, [rig.launcher(copy) for copy in copies])
    rig.tuning.save()


def _tune_shapes(rig: Rig, launchers: Sequence[MatmulLauncher], batch: int, done: set[str]) -> None:
    """Tune one batch size, both alone and with the norm and gate that a decode step fuses in."""
    _, x = rig.activations(batch, launchers[0].matrices[0].cols)
    y = rig.table(batch, launchers[0].rows)
    for normed, gate in ((False, None), (True, "silu")):
        steps = (launcher.steps("float16", batch, False, normed, gate) for launcher in launchers)
        for launches in zip(*(step.launches for step in steps), strict=True):
            problems = [launch.problem for launch in launches]
            if (problem := problems[0]).key not in done:
                done.add(problem.key)
                pipelines = chain(
                    *pipeline_groups(problem, rig.device.arch, rig.device.switched_off)
                )
                trusted = [
                    pipeline for pipeline in pipelines if rig.tests.trusts(problem.kernel(pipeline))
                ]
                seconds = partial(_seconds, rig, problems, x, y)
                rig.tuning.record(
                    problem, min(problem.candidates(trusted, rig.device), key=seconds)
                )


def _seconds(
    rig: Rig, copies: Sequence[Problem], x: Array2D, y: Array2D, shape: LaunchShape
) -> float:
    launches = [launch_for(problem, shape) for problem in copies]
    calls = [
        partial(launch.multiply, rig.stream, x, None, y, norm=x.address, scratch=rig.scratch)
        for launch in launches
    ]
    return rig.seconds_for_each(calls)


def _find_crossover(rig: Rig, launchers: Sequence[MatmulLauncher]) -> None:
    """Record the largest batch at which the fused kernel beats dequantizing and calling cuBLAS."""
    launches = launchers[0].steps("float16", _PASS).launches
    problems = [launch.problem for launch in launches if launch.problem.engine is TENSOR_CORE]
    if not problems:
        return
    for problem in problems:
        rig.tuning.record_crossover(problem, TENSOR_CORE.largest_batch)
    best = _PASS
    for batch in range(2 * _PASS, TENSOR_CORE.largest_batch + 1, _PASS):
        _, x = rig.activations(batch, problems[0].matrices[0].cols)
        y = rig.table(batch, launchers[0].rows)
        calls = [
            partial(launcher.multiply, rig.stream, x, None, y, rig.scratch)
            for launcher in launchers
        ]
        fused = rig.seconds_for_each(calls)
        with switched_off(rig.device, "several_passes"):
            if rig.seconds_for_each(calls) < fused:
                break
        best = batch
    for problem in problems:
        rig.tuning.record_crossover(problem, best)
