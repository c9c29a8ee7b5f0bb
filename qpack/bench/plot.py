"""Draw a result: the roofline and the speed-ups, or with no GPU, the CPU's figures."""

from pathlib import Path
from typing import Any

import numpy as np

from qpack.format_spec.base.errors import UsageError, os_errors
from .results import MatrixResult, Result, TimedGpu

_PEERS = {
    "raw": "raw blocks",
    "raw_tensor_core": "raw on tensor cores",
    "cublas_fp16": "cuBLAS fp16",
    "torch_int4": "torch int4",
}


def new_figure(path: Path) -> Any:
    """Make an empty figure. Call it before the run, so that a bad path or install fails early."""
    try:
        from matplotlib.figure import Figure
    except ImportError:
        raise UsageError("--plot needs matplotlib; install qpack's plot extra") from None
    figure = Figure(figsize=(14, 7), layout="constrained")
    if path.suffix[1:].lower() not in figure.canvas.get_supported_filetypes():
        raise UsageError(f"cannot draw {path}: end its name in .svg, .png or .pdf")
    if not path.parent.is_dir():
        raise UsageError(f"cannot write {path}: the folder {path.parent} does not exist")
    return figure


def draw(figure: Any, result: Result, path: Path) -> None:
    if result.gpu:
        figure.suptitle(result.gpu.name, parse_math=False)
        peers = [p for p in _PEERS if any(_speedups(matrix, p) for matrix in result.matrices)]
        left, right = figure.subfigures(1, 2)
        _draw_roofline(left.subplots(), result.gpu, result.matrices)
        for axes, peer in zip(right.subplots(2, 2).flat, [*peers, *[None] * 4], strict=False):
            if peer:
                _draw_speedups(axes, result.matrices, peer)
            else:
                axes.remove()
        if peers:
            right.legend(
                *right.axes[0].get_legend_handles_labels(), loc="outside lower center", ncols=3
            )
    else:
        figure.suptitle("No GPU was measured: one CPU core")
        _draw_cpu(figure.subplots(), result)
    with os_errors(f"write {path}"):
        figure.savefig(path)


def _draw_roofline(axes: Any, card: TimedGpu, matrices: list[MatrixResult]) -> None:
    points: dict[str, list[tuple[float, float]]] = {}
    for matrix in matrices:
        for batch, found in matrix.batches.items():
            for name, timing in found.timings.items():
                teraflops = 2 * batch * matrix.rows * matrix.cols / timing.microseconds / 1e6
                intensity = 1000 * teraflops / timing.gb_per_second
                points.setdefault(name, []).append((intensity, teraflops))
    for name, pairs in points.items():
        axes.scatter(*zip(*pairs, strict=True), s=14, label=_PEERS.get(name, name))
    intensities, speeds = np.concatenate(list(points.values())).T
    span = np.geomspace(intensities.min() / 2, intensities.max() * 2, 200)
    roof = np.minimum(span * card.copy_gb_per_second / 1000, speeds.max())
    axes.plot(span, roof, color="black", label="copy bandwidth, then the fastest call")
    axes.set(xscale="log", yscale="log", title="Roofline")
    axes.set(xlabel="operations for each byte of weights", ylabel="TFLOP/s")
    axes.legend()


def _speedups(matrix: MatrixResult, peer: str) -> dict[int, float]:
    return {
        m: found.speedups[peer] for m, found in matrix.batches.items() if peer in found.speedups
    }


def _draw_speedups(axes: Any, matrices: list[MatrixResult], peer: str) -> None:
    for index, matrix in enumerate(matrices):
        if found := _speedups(matrix, peer):
            label = f"{matrix.type} {matrix.rows} x {matrix.cols}"
            axes.plot(list(found), list(found.values()), "o-", color=f"C{index}", label=label)
    axes.axhline(1, color="black", linewidth=0.8)
    axes.set(xscale="log", xlabel="batch", ylabel="speed-up", title=f"Packed over {_PEERS[peer]}")
    batches = sorted({batch for matrix in matrices for batch in _speedups(matrix, peer)})
    axes.set_xticks(batches, map(str, batches))
    axes.minorticks_off()


def _draw_cpu(axes: Any, result: Result) -> None:
    for found in result.cpu:
        rates = {
            "pack": found.pack_gb_per_second,
            "unpack": found.unpack_gb_per_second,
            "decode": found.decode_gb_per_second,
        }
        measured = {f"{found.layout} {work}": rate for work, rate in rates.items() if rate}
        axes.barh(list(measured), list(measured.values()))
    axes.set(xlabel="GB of raw blocks a second")
