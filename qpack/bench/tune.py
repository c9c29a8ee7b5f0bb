"""Time every launch shape for each matrix and fused layer, and keep the fastest."""

from collections.abc import Sequence
from functools import partial

from ..loaders.gpu.launch.quantized import MatmulLaunch
from ..loaders.gpu.launch.shapes import LaunchShape
from ..loaders.gpu.matmul.product import Product
from ..loaders.gpu.runtime.device import Table
from .rig import Rig
from .workload import MatrixShape, Workload


def tune(rig: Rig, workload: Workload, batches: Sequence[int]) -> None:
    singles = [(shape,) for shape in workload.quantized_shapes]
    done: set[str] = set()
    for shapes in dict.fromkeys([*workload.layers, *singles]):
        with rig.scope():
            _tune_layer(rig, shapes, batches, done)
    rig.tuning.save()


def _tune_layer(
    rig: Rig, shapes: Sequence[MatrixShape], batches: Sequence[int], done: set[str]
) -> None:
    count = rig.copies_to_rotate(min(shape.rows * shape.row_bytes for shape in shapes))
    copies = zip(*(rig.matrices(shape, count)[0] for shape in shapes), strict=True)
    layers = [Product(matrices, rig.tuning) for matrices in copies]
    for batch in batches:
        for launch in zip(*(layer.steps("float16", batch)[0] for layer in layers), strict=True):
            problem = launch[0].problem
            if problem.key not in done:
                done.add(problem.key)
                x, y = rig.activations(batch, shapes[0].cols)[1], rig.table(batch, layers[0].rows)
                seconds = partial(_seconds, rig, launch, x, y)
                trusted = (
                    shape
                    for shape in problem.candidates(rig.device.arch)
                    if rig.answers.trusts(problem.kernel(shape.cache_mode))
                )
                rig.tuning.record(problem, min(trusted, key=seconds))


def _seconds(
    rig: Rig,
    copies: Sequence[MatmulLaunch],
    x: Table,
    y: Table,
    shape: LaunchShape,
) -> float:
    launches = [MatmulLaunch(copy.problem, shape) for copy in copies]
    return rig.seconds_for_each([partial(one.multiply, rig.stream, x, None, y) for one in launches])
