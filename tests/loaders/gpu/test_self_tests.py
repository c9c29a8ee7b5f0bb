"""Every kernel is checked before its first use, and one that is wrong is never used."""

import dataclasses
import warnings

import numpy as np
import pytest

import qpack
from qpack.format_spec.layouts.shipped import LAYOUTS
from qpack.loaders.gpu import catalog
from qpack.loaders.gpu.self_tests import listing
from qpack.loaders.gpu.self_tests.results import self_tests
from testing.models import random_blocks
from testing.products import (
    DTYPES,
    EXACT,
    ROUNDED,
    activations,
    make_artifact,
    relative_error,
    same_bits,
    true_product,
)
from tests.support.matrix import IS_EXHAUSTIVE, case

TENSORS = {"w": random_blocks("Q4_K", 40, 256), "plain": random_blocks("F32", 9, 256)}
W = TENSORS["w"].values
# Each spoils the kernels whose names hold its key.
FAULTS = {
    "tensorcore": ("to[8 * n + 2 * (lane % 4) + i % 2]", "to[8 * n + 2 * (lane % 4) + 1 - i % 2]"),
    "portable": ("sum, 1);", "sum, 4);"),
    "row32": ("four.y, sums", "four.x, sums"),
    "dequantize": ("8388608.0f + Block::ZERO", "8388609.0f + Block::ZERO"),
    "move_bytes": ("*to = bits", "*to = bits ^ 1"),
    "copy_rows": ("value += load_number", "value -= load_number"),
    "copy_bytes": ("held[i][2], held[i][3]", "held[i][3], held[i][2]"),
    "mixed_matmul": ("distance; distance /= 2", "distance > 1; distance /= 2"),
    "keys_to_ids": ("index_of_key(keys[index])", "u32(keys[index])"),
    "sort_pairs": ("1)] = pair + 1", "1)] = pair + 2"),
    "add_parts": ("int part = 0;", "int part = 1;"),
    "router_logits": ("/ cols + input.epsilon", "/ cols"),
    "choose_experts": ("rank_key(best + second", "rank_key(-best"),
    "plan_experts": ("return max(priority, now) +", "return now - priority / 2 +"),
    "fetch_experts": ("{held[i][0], held[i][1],", "{held[i][1], held[i][0],"),
    "release_experts": ("atomicExch(&state->visitor, 0)", "atomicExch(&state->visitor, 1)"),
    "normalize": ("value += own(task.residual)[i]", "value -= own(task.residual)[i]"),
    "pointwise": ("size == 1 ? start : start + index", "size == 1 ? 0 : start + index"),
    "dot": ("task.vector.at(blockIdx.x)", "task.vector.at(0)"),
    "clip_length": ("length + task.epsilon), 1)", "length + task.epsilon), 2)"),
    "mix_residuals": ("weight * own.y", "weight"),
    "index_store": ("task.block_rotation.apply", "task.rotation.apply"),
    "score_blocks": ("fmaxf(sum_in_warp(dot), 0)", "sum_in_warp(dot)"),
    "choose_blocks": ("block) < least)", "block) > least)"),
    "keep_rows": ("task.x.at(task.ids[row])", "task.x.at(row)"),
    "sum_experts": ("share = sigmoid(sum_in_block(share))", "share = sigmoid(share)"),
    "epilogue": ("matrix * task.expert_count + expert", "expert"),
    "rope_store": ("x * cosine - y", "x * cosine + y"),
    "merge_splits": ("__expf(parts[size] - largest)", "1"),
    "split_attention": ("total[own] *= shrink", "total[own] *= 1"),
    "tiled_attention": ("total[half] *= shrink", "total[half] *= 1"),
    "conv": ("input(count - history + tap)", "input(count - 1)"),
    "delta_rule": ("state[i] * staged.decay", "state[i]"),
    "route_tokens": ("blockIdx.y, gridDim.x - 1)", "blockIdx.y, gridDim.x)"),
    "routed_fp32": ("fmaf(w.y, x.y,", "fmaf(w.y, x.x,"),
    "top_k": ("u64(ordered) << 32 | ~index", "u64(~ordered) << 32 | ~index"),
}


class Miscompiled(catalog.Kernel):
    source = property(lambda self: self.entry)


@pytest.fixture(autouse=True)
def nothing_remembered(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))


@pytest.fixture
def faulty(interpreter, monkeypatch):
    """A GPU that miscompiles the kernels whose names start with one of `prefixes`."""

    def make(*prefixes, compiles=True):
        gpu = interpreter()
        launch = gpu.device.launch

        def launch_broken(stream, kernel, *rest):
            if kernel.name.startswith(prefixes):
                key = kernel.engine.name.lower() if kernel.kind == "matmul" else kernel.kind
                old, new = FAULTS[key.removeprefix("plain_")]
                assert old in kernel.source
                text = kernel.source.replace(old, new if compiles else "nonsense")
                kernel = Miscompiled(kernel.name, (), text, kernel.oldest_arch)
            launch(stream, kernel, *rest)

        monkeypatch.setattr(gpu.device, "launch", launch_broken)
        return gpu

    return make


def error_of(weight, values, batch, dtype="float16"):
    x = activations(batch, values.shape[1], dtype=dtype)
    return relative_error(weight.matmul(x, dtype="float32"), true_product(x, values))


def falls_back(name):
    return pytest.warns(qpack.FallbackWarning, match=f"slower kernel.*{name}")


def kernels_to_check():
    """Other tests check the kernels that they use, in every layout, as any load does."""
    q4_k = [k for k in listing.kernels_of(LAYOUTS["q4_k/mma16"]) if "bfloat16_m" not in k.name]
    core, more = {*catalog.UNTYPED_KERNELS, *q4_k}, {*list(listing.mixed_kernels())[::5]}
    for name in ("q5_0/mma16", "q4_k/raw", "q4_k/row32", "f16/raw"):
        more |= {*list(listing.kernels_of(catalog.KERNEL_LAYOUTS[name]))[::3]}
    for kernel in listing.all_kernels():
        if IS_EXHAUSTIVE or kernel in core or kernel in more:
            yield case(kernel, name=kernel.name, is_core=kernel in core)


@pytest.mark.parametrize("kernel", list(kernels_to_check()))
def test_every_kernel_passes_its_self_test(gpu, kernel):
    if kernel.oldest_arch > gpu.device.arch:
        pytest.skip(f"needs sm_{kernel.oldest_arch}")
    assert self_tests(gpu.device).run(kernel) is None


@pytest.mark.parametrize(
    "kernel",
    [
        *catalog.UNTYPED_KERNELS,
        catalog.split_attention_kernel("float16", 64, 64, 2),
        catalog.tiled_attention_kernel("float16", 64, 64),
        catalog.delta_rule_kernel(32),
    ],
    ids=lambda kernel: kernel.name,
)
def test_each_check_can_fail(faulty, kernel):
    assert "failed its self-test" in self_tests(faulty(kernel.name).device).fault(kernel)


@pytest.mark.parametrize("compiles", [True, False], ids=["wrong", "does not compile"])
def test_a_family_that_fails_is_ruled_out_by_the_load(faulty, tmp_path, compiles):
    gpu, path = faulty("matmul_q4_k_mma16", compiles=compiles), make_artifact(tmp_path, TENSORS)
    for file, layout in [(path, "q4_k/raw"), (tmp_path / "model.gguf", "q4_k/row32")]:
        with pytest.warns(qpack.FallbackWarning, match="self-test"):
            model = gpu.load(file)
        assert model.report.tensors[0].layout == layout
        assert error_of(model["w"], W, 2) < EXACT
    with pytest.raises(qpack.QpackError, match="self-test"):
        gpu.load(path, on_mismatch="error")


@pytest.mark.parametrize("compiles", [True, False], ids=["wrong", "does not compile"])
@pytest.mark.parametrize(
    "broken, dtype, batch, instead",
    [
        ("float16_m16", "float16", 12, "float16_m8"),
        ("float16_m64", "float16", 40, "float16_m32"),
        ("float16_m8_ring", "float16", 3, "float16_m8_registers"),
        ("float16_m32_staged", "float16", 20, "float16_m32_ring"),
        ("bfloat16", "bfloat16", 3, "dequantize_q4_k_mma16_float32"),
        ("bfloat16", "bfloat16", 20, "dequantize_q4_k_mma16_bfloat16"),
    ],
)
def test_a_later_matmul_gives_way_to_a_simpler_kernel(
    faulty, tmp_path, broken, dtype, batch, instead, compiles
):
    gpu = faulty(f"matmul_q4_k_mma16_tensorcore_{broken}", compiles=compiles)
    weight = gpu.load(make_artifact(tmp_path, TENSORS))["w"]
    with falls_back(broken):
        assert error_of(weight, W, batch, dtype) < (EXACT if batch <= 16 else ROUNDED[dtype])
    assert instead in gpu.launched[0]
    # A second warning would be an error here.
    assert error_of(weight, W, batch + 1, dtype) < ROUNDED[dtype]


def test_a_raw_matmul_gives_way_to_the_general_path(faulty, tmp_path):
    blocks = random_blocks("TQ2_0", 4, 256)
    weight = faulty("matmul_tq2_0").load(make_artifact(tmp_path, {"w": blocks}))["w"]
    with falls_back("matmul_tq2_0_raw"):
        assert error_of(weight, blocks.values, 1) < EXACT


def test_a_routed_matmul_gives_way_to_fp32_and_that_to_an_error(faulty, tmp_path):
    blocks, x = random_blocks("Q4_K", 2, 20, 256), activations(1, 256)
    path, broken = make_artifact(tmp_path, {"w": blocks}), "matmul_q4_k_mma16_tensorcore_bfloat16"
    gpu, x = faulty(broken), x.astype(DTYPES["bfloat16"])
    with falls_back("routed"):
        y = gpu.load(path)["w"].matmul(x, dtype="float32", experts=[[1]])
    assert gpu.launched == ["routed_fp32_q4_k_mma16"]
    assert relative_error(y[:, 0], true_product(x, blocks.values[1])) < EXACT
    gpu = faulty("routed_fp32")
    gpu.device.name = "another card"
    with pytest.raises(qpack.QpackError, match=r"nothing is left.*routed_fp32"):
        gpu.load(path)["w"].matmul(x.astype(np.float32), experts=[[1]])


def test_a_16_bit_dequantize_gives_way_to_float32(faulty, tmp_path):
    weight = faulty("dequantize_q4_k_mma16_float16").load(make_artifact(tmp_path, TENSORS))["w"]
    with falls_back("dequantize"):
        assert same_bits(weight.dequantize("float16"), W.astype(np.float16))
    assert same_bits(weight.rows([7, 3], "float16"), W[[7, 3]].astype(np.float16))
    assert error_of(weight, W, 260) < EXACT


def test_the_other_kernels_give_way_too(faulty, tmp_path):
    gpu = faulty("mixed_matmul", "keys_to_ids", "top_k", "move_bytes")
    model, x = gpu.load(make_artifact(tmp_path, TENSORS)), activations(3, 256)
    with falls_back("mixed_matmul"):
        assert error_of(model["plain"], TENSORS["plain"].values, 3) < EXACT
    with falls_back("top_k"):
        assert (model["w"].topk(x, 4)[1] == np.argsort(-true_product(x, W))[:, :4]).all()
    with falls_back("keys_to_ids"):
        assert (model["w"].argmax(x) == true_product(x, W).argmax(1)).all()
    with falls_back("move_bytes"):
        assert same_bits(model["w"].raw_blocks(), TENSORS["w"].data)


@pytest.mark.parametrize(
    "converted, loaded",
    [
        ({"weightless": True}, {}),
        ({}, {"arch": "sm_70"}),
        ({"arch": "sm_70", "scales": "wide"}, {}),
    ],
)
def test_without_move_bytes_a_load_holds_raw_blocks(faulty, tmp_path, converted, loaded):
    path = make_artifact(tmp_path, TENSORS, **converted)
    with pytest.warns(qpack.FallbackWarning):
        weight = faulty("move_bytes").load(path, **loaded)["w"]
    assert weight.path == "raw" and same_bits(weight.dequantize(), W)


@pytest.mark.parametrize("broken", ["copy_rows", "dequantize_q4_k_"])
def test_with_nothing_simpler_left_it_is_an_error(faulty, tmp_path, broken):
    with pytest.raises(qpack.QpackError, match=f"nothing is left.*{broken}"):
        faulty(broken).load(make_artifact(tmp_path, TENSORS))["plain"].dequantize()


def test_an_outcome_is_remembered_for_its_gpu_driver_and_source(interpreter):
    def is_checked(kernel=catalog.KEYS_TO_IDS, **facts):
        gpu = interpreter()
        vars(gpu.device).update(facts)
        self_tests(gpu.device).require(kernel)
        return bool(gpu.checked)

    assert is_checked() and not is_checked()
    assert is_checked(name="another card")
    assert is_checked(versions={"driver": "a newer one", "NVRTC": "12"})
    assert is_checked(dataclasses.replace(catalog.KEYS_TO_IDS, entry="// edited"))


def test_a_remembered_failure_still_warns(faulty, interpreter):
    assert self_tests(faulty("top_k").device).fault(catalog.TOP_K)
    later = interpreter()
    with falls_back("top_k"):
        assert not self_tests(later.device).trusts(catalog.TOP_K)
    assert not later.checked


def test_a_cache_that_cannot_be_written_is_no_error(interpreter, tmp_path):
    (tmp_path / "cache").touch()
    with warnings.catch_warnings(action="error"):
        assert self_tests(interpreter().device).trusts(catalog.KEYS_TO_IDS)
