"""Time one matrix shape with every matmul implementation."""

import math
from collections.abc import Mapping, Sequence

from qpack.bench.results import BatchResult, MatrixResult, Timing
from qpack.bench.workload import MatrixShape
from .contenders import Contender, own_contenders
from .rig import Rig
from .torch_int4 import TorchInt4


def measure_matrix(
    rig: Rig,
    shape: MatrixShape,
    count: int,
    batches: Sequence[int],
    bandwidth: float,
    with_int4: bool,
) -> MatrixResult:
    assert shape.layout is not None
    with rig.scope():
        sample = shape.sample()
        raw = rig.raw_blocks(shape, sample)
        packed = rig.packed(shape, raw)
        pack, unpack = _time_packing(rig, shape, raw, packed[0])
        contenders = own_contenders(rig, shape, sample, raw, packed)
        if with_int4:
            contenders["torch_int4"] = TorchInt4(rig, shape.rows, shape.cols)
        baseline = "raw_tensor_core" if "raw_tensor_core" in contenders else "raw"
        results = {
            batch: _compare(_time(rig, contenders, batch, shape.cols, bandwidth), baseline, pack)
            for batch in batches
        }
    size = (shape.rows, shape.cols, count, packed[1])
    return MatrixResult(shape.kind.name, shape.layout.name, *size, baseline, pack, unpack, results)


def _time_packing(
    rig: Rig, shape: MatrixShape, raw: int, tiles: int
) -> tuple[float | None, float | None]:
    """The microseconds to pack and to unpack on the GPU. Both leave the buffers unchanged."""
    if (tiling := shape.tiling) is None:
        return None, None
    rows, held = range(shape.rows), range(tiling.tile_rows)
    pack = rig.seconds_for_each([lambda: rig.repacker.apply(rig.stream, tiling, raw, rows, tiles)])
    unpack = rig.seconds_for_each(
        [lambda: rig.repacker.undo(rig.stream, tiling, tiles, held, raw, rows)]
    )
    return pack * 1e6, unpack * 1e6


def _time(
    rig: Rig, contenders: Mapping[str, Contender], batch: int, cols: int, bandwidth: float
) -> dict[str, Timing]:
    timings = {}
    with rig.scope():
        x, on_device = rig.activations(batch, cols)
        for name, contender in contenders.items():
            if trial := contender.trial(x, on_device):
                trial.calls[-1]()
                error = trial.error()
                seconds = rig.seconds_for_each(trial.calls)
                rate, correct = contender.nbytes / seconds, error <= contender.tolerance
                timings[name] = Timing(seconds * 1e6, rate / 1e9, rate / bandwidth, error, correct)
    return timings


def _compare(timings: dict[str, Timing], baseline: str, pack_time: float | None) -> BatchResult:
    if "packed" not in timings:
        return BatchResult(timings, {}, None)
    own = timings["packed"].microseconds
    speedups = {name: t.microseconds / own for name, t in timings.items() if name != "packed"}
    saving = timings[baseline].microseconds - own if baseline in timings else 0
    calls = math.ceil(pack_time / saving) if pack_time and saving > 0 else None
    return BatchResult(timings, speedups, calls)
