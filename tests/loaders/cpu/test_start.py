"""What a load on the CPU does without, once its kernels are cached."""

import subprocess
import sys

import numpy as np
import pytest

from qpack.format_spec.artifact import scales
from qpack.format_spec.artifact.transforms import tiling_of
from qpack.format_spec.layouts.ggml_types import type_by_name
from qpack.format_spec.layouts.shipped import LAYOUTS, RAW
from qpack.loaders.cpu.catalog import every_format
from qpack.loaders.cpu.loading.scale_search import compiled_scale_search
from testing.models import random_blocks
from tests.support.commands import ROOT
from tests.support.cpu import load_on_cpu

_LOAD = """
import sys, qpack, qpack.cli
from qpack.cli.output.progress import showing_progress
from qpack.loaders.decoding.runner import resolve_device
sys.modules["cupy"] = None
with showing_progress("Loading") as progress:
    qpack.load(sys.argv[1], resolve_device("auto"), progress=progress)
print(*sys.modules)
"""
# Each has one byte that says whether a scale is finite.
SEARCHED = [
    name
    for name in every_format()
    if name in LAYOUTS and LAYOUTS[name].contract.type not in ("IQ1_M", "NVFP4")
]


def test_a_second_load_imports_only_what_it_uses(tmp_path):
    load_on_cpu(tmp_path, {"w": random_blocks("Q4_K", 16, 256)})
    command = [sys.executable, "-c", _LOAD, tmp_path / "model.qpack"]
    modules = set(subprocess.check_output(command, cwd=ROOT, text=True).split())
    assert "qpack.loaders.cpu.backend" in modules
    assert not modules & {
        "qpack.loaders.cpu.self_tests",
        "qpack.loaders.gpu.catalog",
        "rich",
        "torch",
    }


@pytest.mark.parametrize("name", SEARCHED)
def test_the_compiled_search_finds_the_scales_that_numpy_does(name):
    layout, search = LAYOUTS[name], compiled_scale_search()
    kind = type_by_name(layout.contract.type)
    tiling = None if layout.variant == RAW else tiling_of(layout, 16, 2 * kind.block_weights)
    contracts = (tiling.raw, tiling.tiled) if tiling else None
    scale_bytes, verdicts = scales._scale_bytes(kind, contracts), set()
    for block in (0, 13, 31):
        for place in range(kind.block_bytes):
            for value in (0x7B, 0x7C, 0xFB, 0xFC, 0xFD):
                blocks = np.zeros((32, kind.block_bytes), np.uint8)
                blocks[block, place] = value
                is_bad = scales.first_bad_scale(kind, blocks) is not None
                data = tiling.apply(blocks, range(1)) if tiling else blocks
                assert search(data, scale_bytes) == is_bad
                verdicts.add(is_bad)
    assert verdicts == {False, True}
