"""Draw a result: the roofline, and the packed kernels' speed-ups."""

from typing import TYPE_CHECKING

import numpy as np

from qpack.bench.results import MatrixResult, Result, TimedGpu

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

_PEERS = {
    "raw": "raw blocks",
    "raw_tensor_core": "raw on tensor cores",
    "cublas_fp16": "cuBLAS fp16",
    "torch_int4": "torch int4",
}


def draw(figure: "Figure", result: Result) -> None:
    assert result.gpu is not None
    figure.suptitle(result.gpu.name, parse_math=False)
    grid = figure.add_gridspec(1, 2)
    left = figure.add_subfigure(grid[0])
    right = figure.add_subfigure(grid[1])
    _draw_roofline(left.subplots(), result.gpu, result.matrices)
    peers = [peer for peer in _PEERS if any(_speedups(matrix, peer) for matrix in result.matrices)]
    for place, peer in enumerate(peers, start=1):
        _draw_speedups(right.add_subplot(2, 2, place), result.matrices, peer)
    if peers:
        handles, labels = right.axes[0].get_legend_handles_labels()
        right.legend(handles, labels, loc="outside lower center", ncols=3)


def _draw_roofline(axes: "Axes", card: TimedGpu, matrices: list[MatrixResult]) -> None:
    points: dict[str, list[tuple[float, float]]] = {}
    for matrix in matrices:
        for batch, found in matrix.batches.items():
            for name, timing in found.timings.items():
                teraflops = 2 * batch * matrix.rows * matrix.cols / timing.microseconds / 1e6
                intensity = 1000 * teraflops / timing.gb_per_second
                points.setdefault(name, []).append((intensity, teraflops))
    for name, pairs in points.items():
        x, y = np.transpose(pairs)
        axes.scatter(x, y, s=14, label=_PEERS.get(name, name))
    intensities, speeds = np.concatenate(list(points.values())).T
    span = np.geomspace(intensities.min() / 2, intensities.max() * 2, 200)
    roof = np.minimum(span * card.copy_gb_per_second / 1000, speeds.max())
    axes.plot(span, roof, color="black", label="copy bandwidth, then the fastest call")
    axes.set(xscale="log", yscale="log", title="Roofline")
    axes.set(xlabel="operations for each byte of weights", ylabel="TFLOP/s")
    axes.legend()


def _speedups(matrix: MatrixResult, peer: str) -> dict[int, float]:
    return {
        batch: found.speedups[peer]
        for batch, found in matrix.batches.items()
        if peer in found.speedups
    }


def _draw_speedups(axes: "Axes", matrices: list[MatrixResult], peer: str) -> None:
    for index, matrix in enumerate(matrices):
        if found := _speedups(matrix, peer):
            label = f"{matrix.type} {matrix.rows} x {matrix.cols}"
            axes.plot(list(found), list(found.values()), "o-", color=f"C{index}", label=label)
    axes.axhline(1, color="black", linewidth=0.8)
    axes.set(xscale="log", xlabel="batch", ylabel="speed-up", title=f"Packed over {_PEERS[peer]}")
    batches = sorted({batch for matrix in matrices for batch in _speedups(matrix, peer)})
    axes.set_xticks(batches, map(str, batches))
    axes.minorticks_off()
