"""Every layout's kernels, against gguf.dequantize and float64."""

import warnings

import numpy as np
import pytest

import qpack
from qpack.format_spec.layouts.ggml_types import type_by_id
from qpack.format_spec.layouts.shipped import LAYOUTS
from qpack.loaders.gpu import engines
from qpack.loaders.gpu.matmul import gemm
from qpack.loaders.gpu.matmul.autotuning import Tuning
from testing.gpus import real_gpu
from testing.models import SCALE_BYTES, Blocks, random_blocks, write_gguf
from testing.products import (
    DTYPES,
    EXACT,
    ROUNDED,
    activations,
    load_in_layout,
    make_artifact,
    relative_error,
    same_bits,
    true_product,
)
from tests.support.matrix import CORE, USUAL, layouts

PACKED = [name for name, layout in LAYOUTS.items() if layout.variant != "raw"]


def load_one(gpu, folder, layout, *shape):
    """By default a padded last tile, and an odd number of blocks."""
    shape = shape or (37, 768 if layout.contract.cols == 256 else 11 * layout.contract.cols)
    blocks = random_blocks(layout.contract.type, *shape)
    return load_in_layout(gpu, folder, {"w": blocks}, layout.variant)["w"], blocks


def product_error(gpu, weight, values, batch, dtype="float16"):
    x = activations(batch, values.shape[1], dtype=dtype)
    y = gpu.get(weight.matmul(gpu.put(x), dtype="float32"))
    return relative_error(y, true_product(x, values))


def test_every_type_that_gguf_decodes_has_kernels():
    kinds = map(type_by_id, range(256))
    assert {kind.name for kind in kinds if kind.decodable and kind.block_weights > 1} == set(USUAL)


@layouts(USUAL.values(), core=LAYOUTS)
def test_every_type_stays_quantized(gpu, tmp_path, layout):
    blocks = random_blocks(layout.contract.type, 32, 512)
    weight = gpu.load(write_gguf(tmp_path / "model.gguf", {"w": blocks}))["w"]
    assert weight.nbytes == blocks.data.nbytes
    assert same_bits(gpu.get(weight.dequantize()), blocks.values)
    assert product_error(gpu, weight, blocks.values, 3) < EXACT


@layouts()
def test_dequantize_rows_and_raw_blocks_match_bit_for_bit(gpu, tmp_path, layout):
    weight, blocks = load_one(gpu, tmp_path, layout)
    assert same_bits(gpu.get(weight.dequantize()), blocks.values)
    assert same_bits(gpu.get(weight.dequantize(rows=slice(33, 36))), blocks.values[33:36])
    assert same_bits(gpu.get(weight.raw_blocks()), blocks.data)
    ids = np.array([[36, 0, 17], [8, 8, 32]])
    assert same_bits(gpu.get(weight.rows(ids)), blocks.values[ids])
    for dtype in DTYPES.values() if layout.name in (*CORE, *USUAL.values()) else ():
        assert same_bits(gpu.get(weight.dequantize(dtype)), blocks.values.astype(dtype))


@layouts([name for name, one in LAYOUTS.items() if one.contract.type in SCALE_BYTES])
def test_scales_at_the_edges_of_fp16_dequantize_bit_for_bit(gpu, tmp_path, layout):
    kind = layout.contract.type
    edges = np.array([0.0, -0.0, 6e-8, -6e-8, 6.1e-5, 65504, -65504], np.float16)
    blocks = random_blocks(kind, len(edges) ** 2, layout.contract.cols)
    pairs = np.stack(np.meshgrid(edges, edges), -1).reshape(-1, 2).view(np.uint8)
    scales = blocks.data[:, SCALE_BYTES[kind]]
    scales[...] = pairs[:, : scales.shape[1]]
    weight = load_in_layout(gpu, tmp_path, {"w": blocks}, layout.variant)["w"]
    assert same_bits(gpu.get(weight.dequantize()), blocks.values)


@layouts(["mxfp4/mma16", "mxfp4/raw", "nvfp4/raw", "iq1_m/raw"], core=LAYOUTS)
def test_scales_of_other_kinds_dequantize_bit_for_bit_whatever_their_bytes(
    gpu, tmp_path, monkeypatch, layout
):
    monkeypatch.setenv("QPACK_ALLOW_NONFINITE", "1")
    kind = layout.contract.type
    blocks = random_blocks(kind, 256, layout.contract.cols)
    # An exponent of 31 would make IQ1_M's weights NaN, whose bits are the GPU's to choose.
    place, mask = (55, 0xEF) if kind == "IQ1_M" else (0, 0xFF)
    blocks.data[:, place] = np.arange(256) & mask
    with warnings.catch_warnings(action="ignore"):
        weight = load_in_layout(gpu, tmp_path, {"w": blocks}, layout.variant)["w"]
        assert same_bits(gpu.get(weight.dequantize()), blocks.values)


@layouts()
def test_decode_batches_are_exact_and_take_one_launch(gpu, tmp_path, layout):
    weight, blocks = load_one(gpu, tmp_path, layout)
    for batch in (1, 3, 8, 9, 16) if layout.name in CORE else (1, 16):
        gpu.launched.clear()
        assert product_error(gpu, weight, blocks.values, batch) < EXACT
        (name,) = gpu.launched
        # Tensor cores take 8 or 16 tokens in a pass, and the V100's kernels 1 or 4.
        passes = {1: 1, 3: 4, 8: 4, 9: 4, 16: 4} if layout.family == "row32" else {9: 16, 16: 16}
        assert f"_m{passes.get(batch, 8)}_" in name
        if layout.family == "mma16" and gpu.device.arch >= 80:
            assert ("_staged" if batch > 8 else "_ring") in name


@layouts([name for name in LAYOUTS if name not in CORE and "row32" not in name])
def test_each_way_to_multiply_in_the_other_layouts(gpu, tmp_path, layout):
    weight, blocks = load_one(gpu, tmp_path, layout)
    assert product_error(gpu, weight, blocks.values, 40) < ROUNDED["float16"]
    if layout.name in USUAL.values():
        assert product_error(gpu, weight, blocks.values, 5, "bfloat16") < EXACT
        assert product_error(gpu, weight, blocks.values, 17, "bfloat16") < ROUNDED["bfloat16"]
    if layout.family == "raw":
        with warnings.catch_warnings(action="ignore", category=qpack.FallbackWarning):
            on_v100 = gpu.load(tmp_path / "model.qpack", arch="sm_70")["w"]
        assert product_error(gpu, on_v100, blocks.values, 1) < EXACT
        assert "portable" in gpu.launched[-1]
    assert all(name.startswith("matmul") for name in gpu.launched)


@layouts([*CORE, "q4_k/row32", "q6_k/row32"])
@pytest.mark.parametrize("dtype", DTYPES)
def test_larger_batches_and_other_types(gpu, tmp_path, layout, dtype):
    if dtype == "bfloat16" and layout.family == "row32":
        # Planned for sm_70, the load would refuse bfloat16.
        blocks = random_blocks(layout.contract.type, 37, 768)
        scales = "wide" if layout.variant != "row32" else None
        with pytest.warns(qpack.FallbackWarning, match="faster"):
            weight = gpu.load(make_artifact(tmp_path, {"w": blocks}, arch="sm_70", scales=scales))[
                "w"
            ]
    else:
        weight, blocks = load_one(gpu, tmp_path, layout)
    for batch in (1, 16, 17, 33, 64, 65, 256, 257):
        gpu.launched.clear()
        limit = EXACT if batch <= 16 else ROUNDED[dtype]
        assert product_error(gpu, weight, blocks.values, batch, dtype) < limit
        is_fused = dtype != "float32" and batch <= (16 if layout.family == "row32" else 256)
        assert [name.split("_")[0] for name in gpu.launched] == [
            "matmul" if is_fused else "dequantize"
        ]


@pytest.mark.parametrize("kind", ["Q5_0", "Q8_0", "MXFP4"])
@pytest.mark.parametrize("cols", [32, 576, 896])
def test_rows_that_are_no_multiple_of_256_get_no_padded_columns(gpu, tmp_path, kind, cols):
    weight, blocks = load_one(gpu, tmp_path, LAYOUTS[f"{kind.lower()}/mma16"], 32, cols)
    assert weight.nbytes == blocks.data.nbytes
    assert product_error(gpu, weight, blocks.values, 2) < EXACT


@pytest.mark.parametrize("name", ["q4_k/mma16", "q6_k/row32", "q6_k/raw"])
@pytest.mark.parametrize("rows", [1, 15, 16, 17, 32, 161])
def test_any_row_count(gpu, tmp_path, name, rows):
    weight, blocks = load_one(gpu, tmp_path, LAYOUTS[name], rows, 256)
    assert product_error(gpu, weight, blocks.values, 4) < EXACT


@pytest.mark.parametrize(
    "name, batch",
    [("q4_k/mma16", 1), ("q4_k/mma16", 40), ("q6_k/mma16", 2), ("q8_0/mma16", 16),
     ("q4_k/row32-wide", 1), ("q5_0/raw", 4), ("q2_k/mma16", 3)],
)  # fmt: skip
def test_every_shape_that_tuning_may_choose(gpu, tmp_path, monkeypatch, name, batch):
    layout = LAYOUTS[name]
    weight, blocks = load_one(gpu, tmp_path, layout, 70, 17 * layout.contract.cols)
    problem = weight._matrices.launcher.steps("float16", batch).launches[0].problem
    shapes = problem.candidates(
        engines.pipelines_for(layout, problem.tokens, gpu.device.arch), gpu.device
    )
    assert len(shapes) > 8
    for shape in shapes:
        del weight._matrices
        monkeypatch.setattr(Tuning, "shapes_for", lambda *_, shape=shape: [shape])
        limit = EXACT if batch <= 16 else ROUNDED["float16"]
        assert product_error(gpu, weight, blocks.values, batch) < limit, shape


@pytest.mark.parametrize("name", ["q4_k/mma16", "q6_k/mma16", "q4_k/row32", "q4_k/raw"])
def test_sums_are_fp32(gpu, tmp_path, name):
    weight, blocks = load_one(gpu, tmp_path, LAYOUTS[name])
    x = np.abs(activations(2, 768)) * np.float16(8000)
    y = gpu.get(weight.matmul(gpu.put(x), dtype="float32"))
    assert np.abs(y).max() > np.finfo(np.float16).max
    assert relative_error(y, true_product(x, blocks.values)) < EXACT


@pytest.mark.parametrize("name", ["q4_k/mma16", "q8_0/mma16", "q6_k/raw"])
@pytest.mark.parametrize("size", [1e-20, 1e20])
def test_bfloat16_keeps_its_range(gpu, tmp_path, name, size):
    weight, blocks = load_one(gpu, tmp_path, LAYOUTS[name])
    x = (activations(2, weight.shape[1], dtype="float32") * size).astype(DTYPES["bfloat16"])
    y = gpu.get(weight.matmul(gpu.put(x), dtype="float32"))
    assert relative_error(y, true_product(x, blocks.values)) < EXACT


@pytest.mark.parametrize("name", ["q4_k/mma16", "q4_k/row32-wide", "q5_1/raw"])
def test_prefill_takes_slices_through_one_scratch_buffer(gpu, tmp_path, monkeypatch, name):
    weight, blocks = load_one(gpu, tmp_path, LAYOUTS[name], 150, 256)
    monkeypatch.setattr(gemm, "SLICE_BYTES", 64 * 256 * 2)
    arrays, asked = weight._backend.arrays_for(None), []
    scratch = arrays.scratch
    monkeypatch.setattr(arrays, "scratch", lambda nbytes: asked.append(nbytes) or scratch(nbytes))
    x, bias = activations(260, 256), activations(150)
    y = gpu.get(weight.matmul(gpu.put(x), gpu.put(bias)))
    assert relative_error(y, true_product(x, blocks.values) + bias) < ROUNDED["float16"]
    assert sum(name.startswith("dequantize") for name in gpu.launched) == 3
    assert asked == [gemm.workspace_bytes(gpu.device.arch) + gemm.SLICE_BYTES]


@pytest.mark.parametrize("kind", ["F32", "F16", "BF16"])
@pytest.mark.parametrize("dtype", DTYPES)
def test_dense_weights(gpu, tmp_path, kind, dtype):
    blocks = random_blocks(kind, 21, 77)
    weight = gpu.load(make_artifact(tmp_path, {"w": blocks}))["w"]
    assert (weight.path, weight.nbytes) == ("dense", blocks.data.nbytes)
    assert same_bits(gpu.get(weight.dequantize()), blocks.values)
    assert same_bits(gpu.get(weight.rows([20, 3])), blocks.values[[20, 3]])
    assert same_bits(gpu.get(weight.raw_blocks()), blocks.data)
    assert product_error(gpu, weight, blocks.values, 16, dtype) < EXACT
    assert product_error(gpu, weight, blocks.values, 17, dtype) < ROUNDED[dtype]


@pytest.mark.parametrize("kind", ["F16", "BF16"])
@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_16_bit_weights_are_fused_and_never_rounded(gpu, tmp_path, kind, dtype):
    blocks = random_blocks(kind, 37, 352)
    model, values = gpu.load(make_artifact(tmp_path, {"w": blocks})), blocks.values
    for batch in (2, 40):
        assert product_error(gpu, model["w"], values, batch, dtype) < EXACT
    assert [name.split("_")[:2] for name in gpu.launched] == [["matmul", kind.lower()]] * 2
    x = activations(3, 352, dtype=dtype)
    assert (
        gpu.get(model["w"].argmax(gpu.put(x))).tolist()
        == true_product(x, values).argmax(1).tolist()
    )
    assert gpu.launched[-1] == "keys_to_ids"
    gpu.launched.clear()
    assert product_error(gpu, model["w"], values, 65, dtype) < ROUNDED[dtype]
    assert not any(name.startswith("matmul") for name in gpu.launched)


def test_16_bit_weights_share_a_launch_with_raw_blocks(gpu, tmp_path):
    tensors = {"a": random_blocks("F16", 20, 256), "b": random_blocks("IQ3_S", 9, 256)}
    layer = qpack.fuse(gpu.load(make_artifact(tmp_path, tensors)).values())
    values = np.vstack([blocks.values for blocks in tensors.values()])
    assert product_error(gpu, layer, values, 2) < EXACT and len(gpu.launched) == 1
    assert product_error(gpu, layer, values, 70) < ROUNDED["float16"]


@pytest.mark.skipif(not real_gpu(), reason="only a GPU varies its order: see `make gpu-check`")
@pytest.mark.parametrize("name", [name for name in CORE if name in PACKED])
@pytest.mark.parametrize("batch", [5, 40])
def test_results_repeat_bit_for_bit(gpu, tmp_path, name, batch):
    weight, _ = load_one(gpu, tmp_path, LAYOUTS[name], 1024, 4096)
    x = gpu.put(activations(batch, weight.shape[1]))
    first, *others = (gpu.get(weight.matmul(x, dtype="float32")) for _ in range(20))
    assert all(same_bits(first, other) for other in others)


def test_a_nan_scale_spoils_only_its_own_row(gpu, tmp_path, monkeypatch):
    monkeypatch.setenv("QPACK_ALLOW_NONFINITE", "1")
    data = random_blocks("Q4_K", 20, 512).data
    data[3, 144:146] = np.array([np.nan], np.float16).view(np.uint8)
    with warnings.catch_warnings(action="ignore"):
        weight = load_in_layout(gpu, tmp_path, {"w": Blocks("Q4_K", data)}, "mma16")["w"]
    y = gpu.get(weight.matmul(gpu.put(activations(2, 512))))
    assert np.isnan(y).any(axis=0).nonzero()[0].tolist() == [3]


@pytest.mark.parametrize("arch, name", [(70, "q4_k/row32"), (70, "q6_k/raw"), (75, "q4_k/mma16"),
                                        (75, "q6_k/mma16"), (75, "q8_0/mma16")])  # fmt: skip
def test_code_that_only_older_gpus_run(interpreter, tmp_path, arch, name):
    gpu, layout = interpreter(arch), LAYOUTS[name]
    blocks = random_blocks(layout.contract.type, 20, 512)
    if name == "q6_k/raw":
        with pytest.warns(qpack.FallbackWarning):
            weight = gpu.load(make_artifact(tmp_path, {"w": blocks}))["w"]
        assert weight.path == "raw"
    else:
        weight = load_in_layout(gpu, tmp_path, {"w": blocks}, layout.variant)["w"]
    assert product_error(gpu, weight, blocks.values, 9) < EXACT
    assert product_error(gpu, weight, blocks.values, 20) < ROUNDED["float16"]
    for dtype in DTYPES.values():
        assert same_bits(weight.dequantize(dtype), blocks.values.astype(dtype))
    with pytest.raises(qpack.QpackError, match="bfloat16 needs sm_80"):
        weight.matmul(activations(1, 512, dtype="bfloat16"))


@pytest.mark.parametrize("name", ["q4_k/mma16", "q5_k/mma16", "q2_k/mma16", "q4_1/mma16"])
def test_subnormal_codes_survive_tensor_cores_that_truncate(interpreter, tmp_path, name):
    gpu = interpreter()
    gpu.device.truncate_mma_bits = 23
    weight, blocks = load_one(gpu, tmp_path, LAYOUTS[name])
    assert product_error(gpu, weight, blocks.values, 4) < EXACT


@layouts(PACKED)
@pytest.mark.parametrize("is_one", [True, False])
def test_decode_reads_each_weight_byte_once_in_whole_sectors(interpreter, tmp_path, layout, is_one):
    gpu, batch = interpreter(), 1 if is_one else 16 if layout.family == "mma16" else 4
    # An MXFP4 tile is 8.5 sectors, so rows of an odd number of them share one.
    blocks = 11 + (layout.contract.type == "MXFP4")
    weight, _ = load_one(gpu, tmp_path, layout, 100, blocks * layout.contract.cols)
    gpu.device.count_traffic = True
    weight.matmul(activations(batch, weight.shape[1]))
    traffic, address = gpu.device.launches[-1].traffic, weight._backend._addresses["w"]
    assert (traffic.read_counts(address, weight.nbytes) == 1).all()
    assert traffic.partial_sectors(address, weight.nbytes) == 0
    assert traffic.bank_conflicts() == 0
    assert traffic.shared_accesses.size
