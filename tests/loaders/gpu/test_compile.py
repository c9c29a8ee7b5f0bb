"""Kernels compile for each GPU, with no warning, no spill and no floating-point atomic."""

import re
from collections import Counter

import pytest

from qpack.format_spec.layouts.shipped import LAYOUTS
from qpack.format_spec.layouts.targets import FAMILIES
from qpack.loaders.gpu import catalog
from qpack.loaders.gpu.self_tests import listing
from testing.ptx.nvrtc import compile_cuda
from tests.support.matrix import ARCHS, IS_EXHAUSTIVE, case
from tools.counts import sass

SAMPLES_OF_A_LAYOUT = 3
# The order of such additions varies from run to run, and so would their rounding.
FLOAT_ATOMIC = re.compile(r"\b(atom|red)\.\S*\.b?f(16|32|64)")


def kind_of(kernel):
    """Its name, without its layouts."""
    names = (layout.name.replace("/", "_").replace("-", "_") for layout in kernel.layouts)
    return kernel.name.replace("_".join(names), "")


def cases():
    """Each layout gets the kinds of kernel, and the GPUs, that have been compiled least so far."""
    groups = [*map(listing.kernels_of, catalog.KERNEL_LAYOUTS.values()), listing.mixed_kernels()]
    alone = [*catalog.UNTYPED_KERNELS, *listing.mixer_kernels()]
    kinds, archs = Counter(), Counter()
    for kernels in [*map(list, groups), *([one] for one in alone)]:
        if IS_EXHAUSTIVE or kernels[0] in catalog.UNTYPED_KERNELS:
            yield from ((k, [arch for arch in ARCHS if arch >= k.oldest_arch]) for k in kernels)
            continue
        family = kernels[0].layouts[0].family if kernels[0].layouts else None
        # Among equals, the later kernels are the larger and the likelier to spill.
        kernels.reverse()
        for _ in range(min(SAMPLES_OF_A_LAYOUT, len(kernels))):
            oldest = max(FAMILIES.get(family, 0), min(kernel.oldest_arch for kernel in kernels))
            arch = min((one for one in ARCHS if one >= oldest), key=lambda one: archs[family, one])
            possible = (kernel for kernel in kernels if kernel.oldest_arch <= arch)
            kernels.remove(kernel := min(possible, key=lambda kernel: kinds[kind_of(kernel)]))
            kinds[kind_of(kernel)] += 1
            archs[family, arch] += 1
            yield kernel, [arch]


@pytest.mark.parametrize(
    "kernel, archs", [case(k, archs, name=k.name, is_core=False) for k, archs in cases()]
)
def test_compiles_without_warnings_spills_or_float_atomics(kernel, archs):
    for arch in archs:
        compiled = compile_cuda(kernel.source, arch)
        assert f"'{kernel.name}' for 'sm_{arch}'" in compiled.log
        assert "warning #" not in compiled.log
        assert sass.local_bytes(compiled.log) == 0, f"sm_{arch}"
        assert not FLOAT_ATOMIC.search(compiled.ptx)


def test_a_float_atomic_would_be_found():
    source = 'extern "C" __global__ void add(float* sum) { atomicAdd(sum, 1.f); }'
    assert FLOAT_ATOMIC.search(compile_cuda(source, 90).ptx)


def test_the_sample_has_every_layout_and_kind_of_kernel_and_each_family_on_each_gpu():
    compiled = dict(cases())
    assert {layout for kernel in compiled for layout in kernel.layouts} >= set(LAYOUTS.values())
    assert set(map(kind_of, compiled)) == set(map(kind_of, listing.all_kernels()))
    for family in {layout.family for layout in LAYOUTS.values()}:
        own = (
            archs for k, archs in compiled.items() if k.layouts and k.layouts[0].family == family
        )
        assert set().union(*own) >= {arch for arch in ARCHS if arch >= FAMILIES.get(family, 0)}
