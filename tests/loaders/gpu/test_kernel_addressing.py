"""Kernels at the far end of a tensor of over 4 GiB and 2^32 weights. Only that end is written."""

from contextlib import ExitStack
from types import SimpleNamespace

import numpy as np
import pytest

from qpack.format_spec.artifact.transforms import Tiling
from qpack.format_spec.layouts.shipped import LAYOUTS
from qpack.loaders.gpu import engines
from qpack.loaders.gpu.launch.arguments import MATRIX
from qpack.loaders.gpu.launch.dequantize import dequantize
from qpack.loaders.gpu.launch.matrix import Matrix
from qpack.loaders.gpu.launch.quantized import MatmulLaunch
from qpack.loaders.gpu.launch.repack import Repacker
from qpack.loaders.gpu.launch.shapes import LaunchShape, Problem
from qpack.loaders.gpu.runtime.device import Array2D, Stream
from testing.models import random_blocks
from testing.products import EXACT, activations, relative_error, same_bits, true_product

ROWS, COLS, TAIL = 17_000_000, 512, 32


@pytest.fixture
def far(gpu):
    device, gpu.launches_unchecked = gpu.device, True
    with device.active(), ExitStack() as cleanup:
        stream = Stream(device, cleanup.enter_context(device.new_stream()))

        def allocate(nbytes):
            if (allocation := device.try_allocate(nbytes)) is None:
                pytest.skip("needs up to 13 GiB of free GPU memory")
            cleanup.callback(allocation.release)
            return allocation.address

        def send(array, address=None):
            address = address or allocate(array.nbytes)
            device.upload(stream.handle, address, array.view(np.uint8).reshape(-1))
            return address

        def fetch(address, dtype, *shape):
            nbytes = np.dtype(dtype).itemsize * int(np.prod(shape))
            return device.download(stream.handle, address, nbytes).view(dtype).reshape(shape)

        yield SimpleNamespace(stream=stream, allocate=allocate, send=send, fetch=fetch)


@pytest.mark.parametrize("name", ["q4_k/mma16", "q4_k/row32-wide", "q4_k/raw"])
def test_quantized_kernels(far, name):
    layout, raw, stream = LAYOUTS[name], LAYOUTS["q4_k/raw"], far.stream
    blocks, rows = random_blocks("Q4_K", TAIL, COLS), range(ROWS - TAIL, ROWS)
    tiling = Tiling(raw.contract, layout.contract, 1, ROWS, ROWS, COLS // 256)
    assert ROWS * COLS > 2**32 and tiling.nbytes > 2**32 + 2**28
    address = far.allocate(tiling.nbytes)
    matrix, repacker = Matrix.at(address, layout, ROWS, COLS), Repacker(stream.device)
    tail = matrix.some_rows(rows)
    if layout == raw:
        far.send(blocks.data, tail.tiles)
    else:
        main_bytes = TAIL // layout.contract.rows * 2 * layout.contract.planes[0].nbytes
        stream.device.zero(stream.handle, tail.tiles, main_bytes)
        for group in range(16 * bool(tail.side_plane)):
            stream.device.zero(stream.handle, tail.side_plane + 2 * ROWS * group, 2 * TAIL)
        repacker.apply(stream, tiling, far.send(blocks.data), rows, address)
        back = far.allocate(blocks.data.nbytes)
        repacker.undo(stream, tiling, address, range(tiling.tile_rows), back, rows)
        assert same_bits(far.fetch(back, np.uint8, *blocks.data.shape), blocks.data)

    ids = Array2D.dense(far.send(np.array([ROWS - 1], np.int32)), "int32", 1, 1)
    row = Array2D.dense(far.allocate(4 * COLS), "float32", 1, COLS)
    dequantize(stream, matrix, row, ids)
    assert same_bits(far.fetch(row.address, np.float32, COLS), blocks.values[-1])

    # Only the last thread blocks of the whole launch, into rows of y that lie 2^31 items apart.
    engine, x = engines.engines_for(layout)[0], activations(3, COLS)
    problem = Problem([matrix], [0], engine, "float16", engine.tokens_for(3))
    pipeline = engines.pipelines_for(layout, problem.tokens, stream.device.arch)[0]
    launch = MatmulLaunch(problem, LaunchShape(2, 1, pipeline))
    launch._thread_blocks = TAIL // matrix.tile_height
    first = np.array([matrix.fields(0, launch._thread_blocks - matrix.tile_rows)], MATRIX)
    launch._segments = first.tobytes() + launch._segments[first.nbytes :]
    y = Array2D(far.allocate(4 * (2**31 + ROWS)), "float32", 3, ROWS, 2**30)
    launch.multiply(stream, Array2D.dense(far.send(x), "float16", 3, COLS), None, y)
    last = y.some_rows(range(2, 3)).some_cols(ROWS - TAIL, TAIL)
    found = far.fetch(last.address, np.float32, TAIL)
    assert relative_error(found, true_product(x[2], blocks.values)) < EXACT


def test_dense_rows(far):
    weights = Array2D.dense(far.allocate(2 * ROWS * 256), "float16", ROWS, 256)
    values = activations(256)
    far.send(values, weights.some_rows(range(ROWS - 1, ROWS)).address)
    ids = Array2D.dense(far.send(np.array([ROWS - 1], np.int32)), "int32", 1, 1)
    row = Array2D.dense(far.allocate(2 * 256), "float16", 1, 256)
    dequantize(far.stream, weights, row, ids)
    assert same_bits(far.fetch(row.address, np.float16, 256), values)
