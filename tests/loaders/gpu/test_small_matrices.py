"""What keeps a large GPU busy: slices of columns, a GeForce's sums for the mins, and L2."""

import numpy as np
import pytest
import torch

import qpack
from qpack.format_spec.base.limits import MIB
from qpack.loaders.gpu.matmul import gemm
from qpack.torch import Linear
from testing.models import random_blocks
from testing.products import (
    EXACT,
    ROUNDED,
    activations,
    make_artifact,
    relative_error,
    same_bits,
    true_product,
)

COLS = 2304


@pytest.mark.parametrize(
    ("arch", "kinds", "batch"),
    [(90, ["Q4_K"], 16), (90, ["Q4_K", "Q6_K"], 16), (90, ["Q8_0"], 40), (75, ["Q4_K"], 9)],
)
def test_slices_are_added_in_a_fixed_order(interpreter, tmp_path, arch, kinds, batch):
    gpu = interpreter(arch, 4 * len(kinds))
    tensors = {kind: random_blocks(kind, 37, COLS) for kind in kinds}
    weight = qpack.fuse(gpu.load(make_artifact(tmp_path, tensors)).values())
    x, bias = activations(batch, COLS), activations(weight.shape[0])
    y = weight.matmul(x, bias, dtype="float32")
    expected = true_product(x, np.vstack([one.values for one in tensors.values()]))
    assert relative_error(y, expected + bias) < (EXACT if batch <= 16 else ROUNDED["float16"])
    assert gpu.launched[-1] == "add_parts" and gpu.device.launches[-2].grid[2] > 1
    gpu.device.runs_backward = True
    assert same_bits(weight.matmul(x, bias, dtype="float32"), y)
    assert (weight.argmax(x) == expected.argmax(1)).all()


def test_slices_take_a_gate_and_a_residual(interpreter, tmp_path):
    gpu = interpreter(90, 8)
    tensors = {name: random_blocks("Q4_K", 32, COLS, seed=ord(name)) for name in "gu"}
    linear = Linear(qpack.fuse(gpu.load(make_artifact(tmp_path, tensors)).values()))
    x, residual = activations(16, COLS), activations(16, 32)
    y = linear.fused(torch.from_numpy(x), gate="silu", residual=torch.from_numpy(residual))
    gate, up = (true_product(x, one.values) for one in tensors.values())
    assert relative_error(y.numpy(), gate / (1 + np.exp(-gate)) * up + residual) < 1e-3
    assert len(gpu.launched) == 2 and gpu.launched[-1] == "add_parts"


def test_a_sliced_matrix_among_others_keeps_to_its_own_outputs(interpreter, tmp_path):
    tensors = {"plain": random_blocks("F32", 7, COLS), "w": random_blocks("Q4_K", 20, COLS)}
    gpu, x, bias = interpreter(90, 4), activations(16, COLS), activations(27)
    y = qpack.fuse(gpu.load(make_artifact(tmp_path, tensors)).values()).matmul(
        x, bias, dtype="float32"
    )
    expected = true_product(x, np.vstack([one.values for one in tensors.values()])) + bias
    assert "add_parts" in gpu.launched and relative_error(y[:, 7:], expected[:, 7:]) < EXACT
    assert relative_error(y, expected) < EXACT


@pytest.mark.parametrize(("dtype", "rows"), [("float16", 130), ("bfloat16", 20)])
def test_a_geforce_s_mins_are_exact_for_large_and_tiny_activations(
    interpreter, tmp_path, dtype, rows
):
    gpu, blocks = interpreter(86), random_blocks("Q4_K", rows, 768)
    weight = gpu.load(make_artifact(tmp_path, {"w": blocks}))["w"]
    gpu.device.truncate_mma_bits = 24
    for scale, offset in [(1, 0), (1e3, 5e4), (1e-6, 1e-5)]:
        x = activations(13, 768, dtype=dtype)
        x = (x.astype("f4") * scale + offset).astype(x.dtype)
        assert (
            relative_error(weight.matmul(x, dtype="float32"), true_product(x, blocks.values))
            < EXACT
        )
    assert "_m16_staged" in gpu.launched[-1]


@pytest.mark.parametrize(("l2_bytes", "slices"), [(6 * MIB, 1), (72 * MIB, 4)])
def test_cublas_s_slices_stay_in_a_large_l2(interpreter, l2_bytes, slices):
    device = interpreter().device
    device.l2_bytes = l2_bytes
    weights = gemm.Array2D.dense(0, "bfloat16", 14336, 4096)
    x, y = (gemm.Array2D.dense(0, "float16", 512, cols) for cols in (4096, 14336))
    call = gemm.GemmLaunch(gemm.Stream(device, 0), weights, x, None, y, "float16")
    assert call.scratch_bytes == gemm.workspace_bytes(90) + 112 * MIB // slices
