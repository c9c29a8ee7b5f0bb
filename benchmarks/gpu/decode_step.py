"""Time all the fused matmuls of one decode step, as one CUDA graph."""

from collections import Counter
from collections.abc import Sequence
from functools import partial

from qpack.bench.gpu.rig import Rig
from qpack.bench.workload import Workload
from qpack.loaders.gpu.runtime.device import Array2D
from .results import DecodeStep, StepTiming


def measure_decode_step(rig: Rig, workload: Workload, batches: Sequence[int]) -> DecodeStep:
    counts = Counter(shape for layer in workload.layers for shape in layer)
    timings = {}
    with rig.scope():
        staged = {shape: rig.matrices(shape, count) for shape, count in counts.items()}
        nbytes = sum(count * staged[shape][1] for shape, count in counts.items())
        layers = [
            (
                rig.launcher([staged[shape][0].pop() for shape in layer]),
                layer[0].cols,
            )
            for layer in workload.layers
        ]
        for batch in batches:
            with rig.scope():
                inputs = {shape.cols: rig.activations(batch, shape.cols)[1] for shape in counts}
                out = rig.table(batch, max(layer.rows for layer, _ in layers)).address
                calls = [
                    partial(
                        layer.multiply,
                        rig.stream,
                        inputs[cols],
                        None,
                        Array2D.dense(out, "float16", batch, layer.rows),
                        rig.scratch,
                    )
                    for layer, cols in layers
                ]
                seconds = rig.seconds_for_each(calls) * len(calls)
            rate = nbytes / seconds
            timings[batch] = StepTiming(seconds * 1e6, rate / 1e9, rig.bandwidth_share(rate))
    return DecodeStep(len(layers), nbytes, timings)
