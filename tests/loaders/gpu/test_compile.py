"""Kernels compile, and every layout has kernels that compile for each GPU that runs it."""

import pytest

from qpack.format_spec.layouts.shipped import LAYOUTS
from qpack.format_spec.layouts.targets import FAMILIES
from qpack.loaders.gpu import catalog
from qpack.loaders.gpu.checks import listing
from tests.ptx.nvrtc import compile_cuda
from tests.support.matrix import IS_EXHAUSTIVE, case
from tools.counts import sass

ARCHS = (70, 75, 80, 86, 89, 90, 100, 120)


def sampled(kernels, start):
    """Tensor-core kernels are most of the work: their two 16-bit types take turns."""
    twins = {}
    for kernel in kernels:
        name = kernel.name.replace("tensorcore_bfloat16", "tensorcore_float16")
        twins.setdefault(name, []).append(kernel)
    return [group[turn % len(group)] for turn, group in enumerate(twins.values(), start)]


def cases():
    """A layout's kernels take the GPUs in turn, and each layout starts with another."""
    groups = [*map(listing.kernels_of, catalog.KERNEL_LAYOUTS.values()), listing.mixed_kernels()]
    for start, kernels in enumerate(groups):
        waiting = [*ARCHS[start % len(ARCHS) :], *ARCHS[: start % len(ARCHS)]]
        for kernel in kernels if IS_EXHAUSTIVE else sampled(kernels, start):
            archs = [arch for arch in waiting if arch >= kernel.oldest_arch]
            waiting.sort(key=lambda arch: arch == archs[0])
            yield kernel, archs if IS_EXHAUSTIVE else archs[:1]
    yield from ((kernel, ARCHS) for kernel in catalog.UNTYPED_KERNELS)


@pytest.mark.parametrize(
    "kernel, archs", [case(k, archs, name=k.name, is_core=False) for k, archs in cases()]
)
def test_compiles_without_warnings_or_spills(kernel, archs):
    for arch in archs:
        log = compile_cuda(kernel.source, arch).log
        assert f"'{kernel.name}' for 'sm_{arch}'" in log
        assert "warning #" not in log
        assert sass.local_bytes(log) == 0, f"sm_{arch}"


def test_every_quantized_layout_meets_every_gpu_that_runs_it_and_both_types():
    compiled = dict(cases())
    for layout in LAYOUTS.values():
        own = [kernel for kernel in listing.kernels_of(layout) if kernel in compiled]
        dtypes = {kernel.dtype for kernel in own if isinstance(kernel, catalog.MatmulKernel)}
        assert dtypes == set(catalog.ACTIVATION_DTYPES)
        met = set().union(*(compiled[kernel] for kernel in own))
        assert met >= {arch for arch in ARCHS if arch >= FAMILIES.get(layout.family, 0)}
