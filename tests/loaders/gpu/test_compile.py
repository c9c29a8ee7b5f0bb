"""Every kernel compiles for every architecture that runs it, and the budgets can fail."""

import pytest

from qpack.loaders.gpu import catalog
from tests.ptx.nvrtc import compile_cuda
from tools import sass

ARCHS = (70, 75, 80, 86, 89, 90, 100, 120)


@pytest.mark.parametrize("kernel", list(catalog.all_kernels()), ids=lambda kernel: kernel.name)
def test_compiles_without_warnings_or_spills(kernel):
    for arch in (arch for arch in ARCHS if arch >= kernel.oldest_arch):
        log = compile_cuda(kernel.source, arch).log
        assert f"'{kernel.name}' for 'sm_{arch}'" in log
        assert "warning #" not in log
        assert sass.local_bytes(log) == 0, f"sm_{arch}"


@pytest.mark.parametrize(
    "old, new, failure",
    [
        ("__launch_bounds__(512, 1)", "__launch_bounds__(1024, 2)", "local memory"),
        ("load_weights<4>(this->span(offset) + 16 * this->lane, &to[0][0]);",
         "for (int r = 0; r < 2; r++) "
         "load_weights<2>(this->span(offset) + 8 * this->lane + 256 * r, to[r]);", "16 bytes wide"),
        ("sum[i] = fmaf(part[i],", "sum[i] = fmaf(__expf(part[i]),", "over the budget"),
    ],
)  # fmt: skip
def test_the_sass_check_catches(old, new, failure):
    case = sass.Case("q4_k/mma16", catalog.TENSOR_CORE, "float16", 8, 90)
    assert old in case.kernel.source
    assert sass.count(case).failures == []
    assert any(
        failure in f for f in sass.count(case, case.kernel.source.replace(old, new)).failures
    )
