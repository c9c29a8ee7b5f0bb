"""The GPU's part of a load. It is apart, since the CPU should not wait for its imports."""

from collections.abc import Sequence
from dataclasses import replace

from qpack.format_spec.base.errors import DeviceError, FallbackWarning, first_and_more, warn
from qpack.format_spec.base.workers import Progress
from qpack.format_spec.layouts.shipped import RAW
from qpack.format_spec.store import Store
from .core.advice import describe_concerns
from .core.backend import Backend, Binder
from .core.offload import bytes_at
from .core.parts import Part
from .core.placement import Concern, Gpu, Home, Placement, without_tables
from .core.plan import Planner
from .gpu import discovery
from .gpu.backend import GpuBackend, RangeExceededError
from .gpu.catalog import MOVE_BYTES
from .gpu.matmul.binder import GpuBinder
from .gpu.offload.host_self_test import require_host_memory
from .gpu.runtime.device import Device
from .gpu.self_tests.listing import first_kernels
from .gpu.self_tests.results import self_tests


def plan_for_gpu(
    planner: Planner, parts: Sequence[Part], device: Device, arch: str | None
) -> tuple[Planner, list[Placement]]:
    """Plan for a GPU, dropping layout families that fail their self-tests until the rest pass."""
    gpu = Gpu(discovery.arch_to_plan_for(device, arch))
    if device.shares_host_memory:
        # Offloading would free nothing.
        planner = replace(planner, gpu_memory=None)
    while True:
        planner = replace(planner, processor=gpu)
        placements = planner.place_all(parts)
        if planner.on_mismatch == "error":
            for concern, message in describe_concerns(planner, placements).items():
                if concern in (Concern.MISMATCH, Concern.FAILED_SELF_TEST):
                    raise DeviceError(f"{planner.path} does not match this GPU. {message}")
        if not (failed := _failed_families(device, gpu.arch, placements)):
            return planner, placements
        gpu = Gpu(gpu.arch, gpu.failed | failed)


def _failed_families(device: Device, arch: int, placements: Sequence[Placement]) -> frozenset[str]:
    tests = self_tests(device)
    failed = set()
    uses = dict.fromkeys((placement.layout, placement.is_moved) for placement in placements)
    for layout, is_moved in uses:
        if layout is None:
            continue
        last_fallback, decoding = first_kernels(layout, arch)
        if layout.variant == RAW:
            tests.require(last_fallback)
            continue
        required = [last_fallback, MOVE_BYTES] if is_moved else [last_fallback]
        if any(map(tests.fault, required)) or all(map(tests.fault, decoding)):
            failed.add(layout.family)
    return frozenset(failed)


def upload(
    store: Store,
    planner: Planner,
    placements: list[Placement],
    gpu: Device,
    progress: Progress | None,
) -> tuple[Backend, Planner, list[Placement]]:
    """Upload the weights, and return the backend with the final plan.

    A tensor that does not fit float16 is found only as it is read. In that rare case the load
    starts again, with the tensor expanded to float32.
    """
    assert planner.gpu is not None
    if bytes_at(Home.PINNED, placements):
        require_host_memory(gpu)
    try:
        held = without_tables(placements)
        backend = GpuBackend(store, held, gpu, planner.gpu.arch, planner.gpu_memory, progress)
        return backend, planner, placements
    except RangeExceededError as error:
        planner = replace(planner, beyond_float16=error.names)
        names = first_and_more(sorted(map(repr, error.names)))
    warn(f"{store.path}: {names}: outside float16's range, so expanded to float32", FallbackWarning)
    placements = planner.place_all(placement.part for placement in placements)
    return upload(store, planner, placements, gpu, progress)


def binder_for(gpu: Gpu, index: int | None) -> Binder:
    return GpuBinder(discovery.open_gpu(index), gpu.arch)
