"""The documented accuracy holds at every batch, for weights and biases outside float16's range."""

import warnings

import gguf
import numpy as np
import pytest
import torch

import qpack
from qpack.format_spec.artifact import manifest
from qpack.loaders.gpu.matmul import gemm
from qpack.torch import Linear
from testing.models import SCALE_BYTES, Blocks, forget_kernels, random_blocks, write_gguf
from testing.products import (
    DTYPES,
    EXACT,
    ROUNDED,
    activations,
    load_in_layout,
    make_artifact,
    relative_error,
    true_product,
)
from tests.support.files import forge

BATCHES = (16, 17, 65, 257)


def with_large_block(kind, *shape):
    """Only the last block is too large for float16."""
    blocks = random_blocks(kind, *shape)
    size = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[kind]][1]
    blocks.data.reshape(-1, size)[-1, SCALE_BYTES[kind]].view(np.float16)[0] = 60_000
    assert np.abs(blocks.values).max() > 65_504
    return blocks


def numbers(kind, values):
    data = gguf.quantize(values.astype(np.float32), gguf.GGMLQuantizationType[kind])
    return Blocks(kind, data.view(np.uint8))


def assert_accurate(gpu, weight, values, exact=EXACT):
    for batch in BATCHES:
        x = activations(batch, values.shape[1])
        y = gpu.get(weight.matmul(gpu.put(x), dtype="float32"))
        limit = exact if batch <= 16 else ROUNDED["float16"]
        assert relative_error(y, true_product(x, values)) < limit, batch


@pytest.mark.parametrize(
    "kind, variant",
    [("Q8_0", "mma16"), ("Q4_K", "mma16"), ("Q6_K", "mma16"), ("Q5_0", "mma16"), ("Q6_K", "row32"),
     ("Q4_K", "row32-wide"), ("Q4_0", "raw"), ("Q5_1", "raw")],
)  # fmt: skip
def test_large_quantized_weights(gpu, tmp_path, monkeypatch, kind, variant):
    monkeypatch.setattr(manifest, "CHUNK_BYTES", 4096)
    blocks = with_large_block(kind, 37, 512)
    assert_accurate(gpu, load_in_layout(gpu, tmp_path, {"w": blocks}, variant)["w"], blocks.values)


@pytest.mark.parametrize("way", ["gguf", "weightless", "mismatch", "shard", "unseen layout"])
def test_every_kind_of_load_notices_them(gpu, tmp_path, way):
    blocks = with_large_block("Q4_K", 40, 256)
    path = make_artifact(tmp_path, {"w": blocks}, weightless=way == "weightless")
    if way == "unseen layout":
        path = forge.write_unseen(tmp_path / "model.gguf", tmp_path / "unseen.qpack", "future")
    options = {"mismatch": {"arch": "sm_70"}, "shard": {"shards": {"w": qpack.Shard("rows", 1, 2)}}}
    with warnings.catch_warnings(action="ignore", category=qpack.FallbackWarning):
        model = gpu.load(tmp_path / "model.gguf" if way == "gguf" else path, **options.get(way, {}))
    assert_accurate(gpu, model["w"], blocks.values[model["w"].span[0]])


@pytest.mark.parametrize("kind", ["F32", "BF16"])
@pytest.mark.parametrize("size", [1e-20, 1e-7, 1e-5, 1e6])
def test_dense_weights_of_any_size(gpu, tmp_path, kind, size):
    blocks = numbers(kind, size * activations(21, 77, dtype="float32"))
    assert_accurate(gpu, gpu.load(make_artifact(tmp_path, {"w": blocks}))["w"], blocks.values)


@pytest.mark.parametrize("odd_one", [1e-3, -1e6])
def test_one_weight_decides_nothing_for_the_rest(gpu, tmp_path, odd_one):
    values = activations(600, 256, dtype="float32") * (1e-7 if abs(odd_one) < 1 else 1)
    values[5, 3] = odd_one
    weight = gpu.load(make_artifact(tmp_path, {"w": numbers("F32", values)}))["w"]
    assert_accurate(gpu, weight, values)


def test_one_small_expert_in_a_stack(gpu, tmp_path):
    values = activations(3, 10, 64, dtype="float32") * np.float32([1, 1e-7, 1])[:, None, None]
    stack = gpu.load(make_artifact(tmp_path, {"w": numbers("F32", values)}))["w"]
    assert_accurate(gpu, stack[1], values[1])


@pytest.mark.parametrize("size", [1e-30, 1e-7, 1e-4, 1e6, 1e20])
def test_an_mxfp4_expert_of_any_size(gpu, tmp_path, monkeypatch, size):
    monkeypatch.setattr(manifest, "CHUNK_BYTES", 1000)
    values = activations(3, 20, 64, dtype="float32") * np.float32([1, size, 1])[:, None, None]
    blocks = numbers("MXFP4", values)
    assert_accurate(gpu, gpu.load(make_artifact(tmp_path, {"w": blocks}))["w"][1], blocks.values[1])


@pytest.mark.parametrize("d", [6e-8, 1e-6, 1.6e-5])
def test_small_weights_with_bits_below_float16_s_last_place(gpu, tmp_path, d):
    blocks = random_blocks("IQ1_S", 20, 256)
    blocks.data[:, :2] = np.float16([d]).view(np.uint8)
    assert_accurate(gpu, gpu.load(make_artifact(tmp_path, {"w": blocks}))["w"], blocks.values)


@pytest.mark.parametrize("kind, size", [("Q4_1", 1e5), ("MXFP4", 1e9), ("MXFP4", 1e-9)])
def test_a_type_without_kernels_is_expanded_to_a_type_that_holds_it(
    gpu, tmp_path, monkeypatch, kind, size
):
    forget_kernels(monkeypatch, kind)
    values = np.random.default_rng(0).uniform(0, 1, (20, 64))
    tensors = {"w": numbers(kind, size * values), "ordinary": numbers(kind, values)}
    with pytest.warns(qpack.FallbackWarning) as caught:
        model = gpu.load(make_artifact(tmp_path, tensors))
    assert "'w': outside float16's range" in str(caught[-1].message)
    assert [weight.nbytes for weight in model.values()] == [4 * values.size, 2 * values.size]
    assert model.report.nbytes == 6 * values.size
    assert_accurate(gpu, model["w"], tensors["w"].values)
    assert (gpu.get(model["w"].rows([3])) == tensors["w"].values[3]).all()


@pytest.mark.parametrize("batch", BATCHES)
def test_fused_and_ranked(gpu, tmp_path, batch):
    tensors = {"small": random_blocks("Q8_0", 9, 64), "large": with_large_block("Q8_0", 20, 64)}
    layer = qpack.fuse(gpu.load(make_artifact(tmp_path, tensors)).values())
    x = activations(batch, 64)
    logits = true_product(x, np.vstack([blocks.values for blocks in tensors.values()]))
    assert relative_error(gpu.get(layer.topk(gpu.put(x), 1)[0])[:, 0], logits.max(1)) < EXACT
    assert gpu.get(layer.argmax(gpu.put(x))).tolist() == logits.argmax(1).tolist()


@pytest.mark.parametrize("kind", ["Q8_0", "F16", "F32"])
@pytest.mark.parametrize(
    "dtype, bias_dtype, bias",
    [("float16", "float32", 70_000), ("float16", "bfloat16", 70_144),
     ("float16", "float32", 10_243.5), ("bfloat16", "float32", 10_271),
     ("bfloat16", "float16", 10_264)],
)  # fmt: skip
def test_a_bias_is_added_before_the_result_is_rounded(gpu, tmp_path, kind, dtype, bias_dtype, bias):
    if dtype == "bfloat16" and gpu.device.arch < 80:
        pytest.skip("bfloat16 needs sm_80")
    blocks = numbers(kind, np.full((5, 256), -40))
    if kind == "Q8_0":
        blocks.data.reshape(-1, 34)[:] = [*np.float16([1]).view(np.uint8), *[256 - 40] * 32]
    weight = gpu.load(make_artifact(tmp_path, {"w": blocks}))["w"]
    for batch in BATCHES:
        x, added = np.ones((batch, 256), DTYPES[dtype]), np.full(5, bias, DTYPES[bias_dtype])
        y = gpu.get(weight.matmul(gpu.put(x), gpu.put(added)))
        assert (y == DTYPES[dtype](bias - 40 * 256)).all(), batch


def test_float32_copies_go_a_few_tokens_and_rows_at_a_time(gpu, tmp_path, monkeypatch):
    monkeypatch.setattr(gemm, "_STAGING_BYTES", 40_000)
    monkeypatch.setattr(gemm, "SLICE_BYTES", 40_000 + 64 * 256 * 4)
    blocks, x, bias = with_large_block("Q8_0", 150, 256), activations(260, 256), activations(150)
    weight = gpu.load(make_artifact(tmp_path, {"w": blocks}))["w"]
    arrays, asked = weight._backend.arrays_for(None), []
    scratch = arrays.scratch
    monkeypatch.setattr(arrays, "scratch", lambda nbytes: asked.append(nbytes) or scratch(nbytes))
    y = gpu.get(weight.matmul(gpu.put(x), gpu.put(bias), dtype="float32"))
    expected = true_product(x, blocks.values) + bias
    assert relative_error(y, expected) < EXACT > relative_error(y[:, :-1], expected[:, :-1])
    assert gpu.launched.count("copy_rows") == 3 * 9 * 2
    assert asked[0] <= gemm.workspace_bytes(gpu.device.arch) + gemm.SLICE_BYTES


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_the_gradient_through_large_weights(gpu, tmp_path, device):
    blocks = with_large_block("Q8_0", 20, 64)
    weight = qpack.load(write_gguf(tmp_path / "m.gguf", {"w": blocks}), device)["w"]
    x = torch.zeros(2, 64, dtype=torch.float16, device=weight.device, requires_grad=True)
    Linear(weight)(x).backward(torch.full((2, 20), 2.0**-10, dtype=x.dtype, device=x.device))
    expected = np.tile(blocks.values.sum(0, np.float64) * 2.0**-10, (2, 1))
    assert relative_error(x.grad.cpu().numpy(), expected) < ROUNDED["float16"]


def test_ordinary_weights_take_no_detour(gpu, tmp_path):
    sparse = np.zeros((64, 256), np.float32)
    sparse[::9, 1::64], sparse[40:] = 0.02, 1e-21
    tensors = {
        "blocks": random_blocks("Q4_K", 40, 256),
        "numbers": numbers("BF16", 1e-3 * activations(40, 256, dtype="float32")),
        "zeros and dead rows": numbers("F32", sparse),
    }
    model, bias = gpu.load(make_artifact(tmp_path, tensors)), gpu.put(activations(144))
    if gpu.device.arch >= 75:
        model["blocks"].matmul(gpu.put(activations(64, 256)))
        assert "_m64_" in gpu.launched.pop() and not gpu.launched
    qpack.fuse(model.values()).matmul(gpu.put(activations(260, 256)), bias)
    assert len(gpu.launched) == 3 * 2 and sum(n.endswith("_float16") for n in gpu.launched) == 1
