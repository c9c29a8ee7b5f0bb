"""Time one matrix shape as packed tiles and as raw blocks, and find the break-even count."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial

from qpack.bench.results import BatchResult, MatrixResult, Timing
from qpack.bench.workload import MatrixShape
from .contenders import Contender, StagedMatrix
from .rig import Rig


def measure_matrix(
    rig: Rig,
    shape: MatrixShape,
    count: int,
    batches: Sequence[int],
    contenders_for: Callable[[StagedMatrix], Mapping[str, Contender]] = StagedMatrix.contenders,
) -> MatrixResult:
    assert shape.layout is not None
    with rig.scope():
        staged = StagedMatrix(rig, shape)
        pack, unpack = _time_packing(staged)
        contenders = contenders_for(staged)
        baseline = "raw_tensor_core" if "raw_tensor_core" in contenders else "raw"
        results = {
            batch: _compare(_time(rig, contenders, batch, shape.cols), baseline, pack)
            for batch in batches
        }
    return MatrixResult(
        type=shape.kind.name,
        layout=shape.layout.name,
        rows=shape.rows,
        cols=shape.cols,
        count=count,
        nbytes=staged.packed_bytes,
        packing_baseline=baseline,
        pack_microseconds=pack,
        unpack_microseconds=unpack,
        batches=results,
    )


def wrong_results(matrices: Iterable[MatrixResult]) -> Iterator[str]:
    for matrix in matrices:
        for batch, found in matrix.batches.items():
            for name, timing in found.timings.items():
                if not timing.correct:
                    yield (
                        f"{name} gave a wrong result for {matrix.type} {matrix.rows} x "
                        f"{matrix.cols} at batch {batch}: a relative error of {timing.error:.1e}."
                    )


def _time_packing(staged: StagedMatrix) -> tuple[float | None, float | None]:
    """The microseconds to pack and to unpack on the GPU. Both leave the buffers unchanged."""
    rig = staged.rig
    tiling = staged.shape.tiling
    if tiling is None:
        return None, None
    rows = range(staged.shape.rows)
    held = range(tiling.tile_rows)
    pack = partial(rig.repacker.apply, rig.stream, tiling, staged.raw, rows, staged.packed)
    unpack = partial(rig.repacker.undo, rig.stream, tiling, staged.packed, held, staged.raw, rows)
    return rig.seconds_for_each([pack]) * 1e6, rig.seconds_for_each([unpack]) * 1e6


def _time(
    rig: Rig, contenders: Mapping[str, Contender], batch: int, cols: int
) -> dict[str, Timing]:
    timings = {}
    with rig.scope():
        x, on_device = rig.activations(batch, cols)
        for name, contender in contenders.items():
            if trial := contender.trial(x, on_device):
                trial.calls[-1]()
                error = trial.error()
                seconds = rig.seconds_for_each(trial.calls)
                rate = contender.nbytes / seconds
                timings[name] = Timing(
                    microseconds=seconds * 1e6,
                    gb_per_second=rate / 1e9,
                    bandwidth_share=rig.bandwidth_share(rate),
                    error=error,
                    correct=error <= contender.tolerance,
                )
    return timings


def _compare(timings: dict[str, Timing], baseline: str, pack_time: float | None) -> BatchResult:
    if "packed" not in timings:
        return BatchResult(timings, {}, None)
    own = timings["packed"].microseconds
    speedups = {
        name: timing.microseconds / own for name, timing in timings.items() if name != "packed"
    }
    saving = timings[baseline].microseconds - own if baseline in timings else 0
    calls = math.ceil(pack_time / saving) if pack_time and saving > 0 else None
    return BatchResult(timings, speedups, calls)
