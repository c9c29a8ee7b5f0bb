"""Every kernel compiles for every architecture that runs it."""

import pytest

from qpack.loaders.gpu import catalog
from tests.ptx.nvrtc import compile_cuda
from tools.counts import sass

ARCHS = (70, 75, 80, 86, 89, 90, 100, 120)


@pytest.mark.parametrize("kernel", list(catalog.all_kernels()), ids=lambda kernel: kernel.name)
def test_compiles_without_warnings_or_spills(kernel):
    for arch in (arch for arch in ARCHS if arch >= kernel.oldest_arch):
        log = compile_cuda(kernel.source, arch).log
        assert f"'{kernel.name}' for 'sm_{arch}'" in log
        assert "warning #" not in log
        assert sass.local_bytes(log) == 0, f"sm_{arch}"
