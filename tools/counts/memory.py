"""How a 14336 x 4096 matmul uses memory, in the shape that an H100 launches it."""

from dataclasses import replace

import numpy as np

from qpack.format_spec.layouts.shipped import LAYOUTS
from qpack.loaders.gpu.engines import TENSOR_CORE
from qpack.loaders.gpu.launch.matrix import Matrix
from qpack.loaders.gpu.launch.quantized import MatmulLaunch
from qpack.loaders.gpu.launch.shapes import LaunchShape, Problem, step_bytes
from qpack.loaders.gpu.matmul.choice import pipeline_groups
from qpack.loaders.gpu.runtime.device import Array2D, Stream
from testing.interpreted_device import InterpretedDevice
from . import kernels, sass

_ROWS = 14336
_COLS = 4096
_ARCH = 90
_MULTIPROCESSORS = 132


def _on_h100(layout_name: str, tokens: int) -> tuple[InterpretedDevice, Problem, LaunchShape]:
    device = InterpretedDevice(_ARCH, _MULTIPROCESSORS)
    matrix = Matrix.at(0, LAYOUTS[layout_name], _ROWS, _COLS)
    problem = Problem([matrix], [0], TENSOR_CORE, "float16", tokens)
    shapes = problem.candidates(pipeline_groups(problem, _ARCH)[0], device)
    return device, problem, min(shapes, key=lambda shape: problem.cost(shape, device))


def bytes_in_flight(layout_name: str) -> int:
    """On a multiprocessor at batch 8, at the low point: just after every warp's wait."""
    device, problem, shape = _on_h100(layout_name, 8)
    steps = sass.copies_left_in_flight(kernels.count(problem.kernel(shape.pipeline), _ARCH).loop)
    return steps * step_bytes(LAYOUTS[layout_name]) * problem.resident_warps(shape, device)


def traffic(layout_name: str, tokens: int) -> tuple[float, int]:
    """Activation bytes read for each byte of weights, and bank conflicts in loops.

    Thread blocks are alike, so one of them is interpreted.
    """
    device, problem, shape = _on_h100(layout_name, tokens)
    device.count_traffic = True
    rows = 16 * shape.row_warps

    def zeros(nbytes: int) -> int:
        address: int = device.memory.allocate(nbytes)
        device.memory.write(address, np.zeros(nbytes, np.uint8))
        return address

    tile = LAYOUTS[layout_name].contract
    weight_bytes = shape.row_warps * _COLS // tile.cols * tile.tile_bytes
    x_bytes = 2 * tokens * _COLS
    matrix = Matrix.at(zeros(weight_bytes), LAYOUTS[layout_name], rows, _COLS)
    x = Array2D.dense(zeros(x_bytes), "float16", tokens, _COLS)
    y = Array2D.dense(zeros(2 * tokens * rows), "float16", tokens, rows)
    MatmulLaunch(replace(problem, matrices=[matrix]), shape).multiply(Stream(device, 0), x, None, y)
    found = device.launches[0].traffic
    loaded = int(found.read_counts(x.address, x_bytes).sum())
    return loaded / weight_bytes, found.bank_conflicts(in_loops_only=True)
