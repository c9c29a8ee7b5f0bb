"""Time how fast offloaded experts cross the PCIe bus, against a copy from pinned memory."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import numpy as np

from qpack.bench.gpu.rig import Rig
from qpack.bench.workload import ExpertsShape
from qpack.format_spec.artifact.transforms import padded_rows_for
from qpack.format_spec.base.digests import Bytes
from qpack.loaders.core.offload import slot_for
from qpack.loaders.gpu.catalog import CACHE_KERNELS
from qpack.loaders.gpu.launch.expert_cache import CachedTensor, Visit
from qpack.loaders.gpu.launch.matrix import Matrix
from qpack.loaders.gpu.launch.routes import Routes
from qpack.loaders.gpu.matmul.routed_launcher import RoutedLauncher
from .results import BusResult


def measure_bus(rig: Rig, stack: ExpertsShape) -> BusResult:
    """Decode tokens that miss all of their experts. Together they take too much for the L2."""
    shape = stack.expert
    stream = rig.stream
    device = rig.device
    assert shape.layout is not None
    tokens = rig.copies_to_rotate(stack.chosen * shape.rows * shape.row_bytes)
    experts = tokens * stack.chosen
    whole = replace(shape, rows=experts * padded_rows_for(shape.rows, shape.layout.contract))
    address, nbytes = rig.packed(whole, rig.raw_blocks(whole, shape.sample()))
    pinned, mapped = rig.pinned(device.download(stream.handle, address, nbytes))
    on_gpu = Matrix.at(address, shape.layout, shape.rows, shape.cols, 0, experts)
    on_host = Matrix.at(mapped, shape.layout, shape.rows, shape.cols, 0, experts)
    ids = rig.table(tokens, stack.chosen, "int32")
    device.upload(stream.handle, ids.address, np.arange(experts, dtype=np.int32).view(np.uint8))
    routes = [
        Routes(ids.some_rows(range(i, i + 1)), range(experts), experts) for i in range(tokens)
    ]
    _, x = rig.activations(1, shape.cols)
    y = rig.table(stack.chosen, shape.rows)

    def multiplier(matrix: Matrix) -> Callable[[Routes], None]:
        launcher = RoutedLauncher([matrix], device.arch, rig.tuning)
        return lambda route: launcher.multiply(stream, route, x, None, y, rig.scratch)

    def output_of(call: Callable[[], None]) -> Bytes:
        device.zero(stream.handle, y.address, y.end - y.address)
        call()
        return device.download(stream.handle, y.address, y.end - y.address)

    fetch = _fetcher(rig, on_host, routes[0])
    in_place = multiplier(on_host)
    expected = output_of(partial(multiplier(on_gpu), routes[-1]))
    ways = (partial(in_place, routes[-1]), partial(fetch, routes[-1], in_place))
    correct = all(np.array_equal(output_of(way), expected) for way in ways)

    copy = nbytes / rig.seconds_for_each([partial(device.upload, stream.handle, address, pinned)])
    token_bytes = stack.chosen * on_host.expert_bytes
    fetches = [partial(fetch, route, lambda _: None) for route in routes]
    fetched = token_bytes / rig.seconds_for_each(fetches)
    read = token_bytes / rig.seconds_for_each([partial(in_place, route) for route in routes])
    return BusResult(copy / 1e9, fetched / 1e9, fetched / copy, read / 1e9, read / copy, correct)


def _fetcher(
    rig: Rig, on_host: Matrix, like: Routes
) -> Callable[[Routes, Callable[[Routes], None]], None]:
    """A call that copies a token's experts as the expert cache does, and then multiplies.

    They go to scratch memory, since a real cache would soon keep them or turn them away.
    """
    for kernel in CACHE_KERNELS:
        rig.tests.require(kernel)
    room = slot_for(on_host.expert_bytes)
    staging = rig.allocate(like.pairs * room)
    tensor = CachedTensor(
        on_host.tiles, staging=staging, expert_bytes=on_host.expert_bytes, slot_bytes=room
    )
    visit = Visit(like, [tensor], state=0, half_life=1, is_prefill=False)
    scratch = rig.allocate(visit.scratch_bytes)
    return lambda routes, then: replace(visit, routes=routes).around(rig.stream, scratch, then)
