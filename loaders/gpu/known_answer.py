"""Before a layout is trusted on a device: replay and multiply a small matrix, and compare."""

from collections.abc import Sequence
from contextlib import ExitStack
from functools import cache

import numpy as np

from ...format_spec.digests import Bytes
from ...format_spec.errors import DeviceError
from ...format_spec.ggml_types import decode, type_by_name
from ...format_spec.layouts import RAW, Layout
from ...format_spec.transforms import tiling_of
from ..plan import Placement
from .catalog import ENGINES
from .device import Device, Queue, Table
from .fused import FusedLaunch
from .matrix import Matrix
from .replay import Replayer
from .samples import random_blocks
from .shapes import LaunchShape, Problem

# A padded tile, and columns for two warps to share.
_ROWS, _BLOCKS = 33, 2
_TOLERANCE = 1e-4


def failed_families(device: Device, placements: Sequence[Placement]) -> frozenset[str]:
    layouts = {placement.layout for placement in placements if placement.layout}
    wrong = [layout for layout in layouts if not gives_known_answer(device, layout)]
    for layout in wrong:
        if layout.variant == RAW:
            raise DeviceError(
                f"the {layout.name} kernel failed its known-answer check on {device.name}, and "
                "nothing is left to fall back on; check the GPU and its driver"
            )
    return frozenset(layout.family for layout in wrong)


@cache
def gives_known_answer(device: Device, layout: Layout) -> bool:
    kind = type_by_name(layout.contract.type)
    cols = _BLOCKS * kind.block_weights
    random = np.random.default_rng(0)
    blocks = random_blocks(kind, _ROWS, cols, random)
    x = random.standard_normal(cols).astype(np.float16)
    expected = decode(kind, blocks).reshape(_ROWS, cols).astype(np.float64) @ x
    with device.active():
        found = _multiply(device, layout, blocks, x.view(np.uint8)).view(np.float32)
    return bool(np.linalg.norm(found - expected) <= _TOLERANCE * np.linalg.norm(expected))


def _multiply(device: Device, layout: Layout, blocks: Bytes, x: Bytes) -> Bytes:
    with ExitStack() as cleanup:
        replayer = Replayer(device)
        cleanup.callback(replayer.release)
        queue = Queue(device, cleanup.enter_context(device.new_stream()))

        def send(data: Bytes) -> int:
            allocation = device.allocate(data.size, "the known-answer check")
            cleanup.callback(allocation.release)
            device.upload(queue.stream, allocation.address, data.reshape(-1))
            return allocation.address

        address, cols = send(blocks), _BLOCKS * layout.contract.cols
        if layout.variant != RAW:
            tiling = tiling_of(layout, _ROWS, cols)
            source, address = address, send(np.zeros(tiling.nbytes, np.uint8))
            replayer.apply(queue, tiling, source, range(_ROWS), address)
        matrix = Matrix.at(address, layout, _ROWS, cols)
        engine = ENGINES[layout.family]
        problem = Problem([matrix], engine, "float16", engine.tokens_for(1))
        y = Table.dense(send(np.zeros(4 * _ROWS, np.uint8)), "float32", 1, _ROWS)
        launch = FusedLaunch(problem, [0], LaunchShape(split=_BLOCKS, row_warps=1))
        launch.multiply(queue, Table.dense(send(x), "float16", 1, matrix.cols), None, y)
        return device.download(queue.stream, y.address, 4 * _ROWS)
