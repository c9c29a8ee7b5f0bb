"""Rows of each shape and type of a real model, through the packed, replayed and raw kernels."""

import warnings

import gguf
import numpy as np
import pytest

import qpack
from qpack.format_spec.layouts.shipped import find_layout
from testing.models import Blocks
from testing.products import (
    EXACT,
    ROUNDED,
    activations,
    make_artifact,
    relative_error,
    same_bits,
    true_product,
)

pytestmark = pytest.mark.real_model
SAMPLED_ROWS = 41


@pytest.fixture(scope="module")
def real_tensors(real_gguf):
    """One for each shape of each type with kernels."""
    found = {
        (tensor.tensor_type.name, tensor.data.shape): tensor
        for tensor in gguf.GGUFReader(real_gguf).tensors
        if tensor.data.ndim == 2 and find_layout(tensor.tensor_type.name, "raw")
    }
    assert found
    return {t.name: Blocks(t.tensor_type.name, t.data) for t in found.values()}


def sampled(blocks):
    rows = np.linspace(0, len(blocks.data) - 1, SAMPLED_ROWS).astype(int)
    return rows, Blocks(blocks.type, np.array(blocks.data[rows]))


@pytest.mark.parametrize(
    "path, family, converted, loaded",
    [
        ("packed", "mma16", {}, {}),
        ("replayed", "mma16", {"weightless": True}, {}),
        ("raw", "mma16", {}, {"arch": "sm_70"}),
        ("packed", "row32", {"arch": "sm_70", "scales": "wide"}, {"arch": "sm_70"}),
        ("replayed", "row32", {}, {"arch": "sm_70", "on_mismatch": "repack"}),
    ],
)
def test_real_rows(gpu, tmp_path, real_tensors, path, family, converted, loaded):
    tensors = {name: sampled(blocks)[1] for name, blocks in real_tensors.items()}
    with warnings.catch_warnings(action="ignore", category=qpack.FallbackWarning):
        model = gpu.load(make_artifact(tmp_path, tensors, **converted), **loaded)
    for name, blocks in tensors.items():
        weight = model[name]
        assert weight.path == (path if find_layout(blocks.type, family) else "raw")
        assert same_bits(gpu.get(weight.dequantize()), blocks.values)
        for batch in (1, 16, 17):
            x = activations(batch, weight.shape[1])
            y = gpu.get(weight.matmul(gpu.put(x), dtype="float32"))
            limit = EXACT if batch <= 16 else ROUNDED["float16"]
            assert relative_error(y, true_product(x, blocks.values)) < limit, name


def test_the_whole_artifact_loads_packed_with_nothing_expanded(
    gpu, tmp_path, real_gguf, real_tensors
):
    qpack.convert(real_gguf, tmp_path / "model.qpack")
    with gpu.load(tmp_path / "model.qpack") as model:
        assert model.report.nbytes < 1.005 * real_gguf.stat().st_size
        for name, blocks in real_tensors.items():
            rows, sample = sampled(blocks)
            assert model[name].path == ("packed" if find_layout(blocks.type, "mma16") else "raw")
            assert same_bits(gpu.get(model[name].rows(rows)), sample.values)
