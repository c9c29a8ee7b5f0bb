"""Routed products, on the CPU and through the kernels, against gguf.dequantize and float64."""

import numpy as np
import pytest

import qpack
from qpack.format_spec.layouts.shipped import LAYOUTS
from qpack.loaders.gpu.launch import routes
from testing.models import random_blocks, write_gguf
from testing.products import (
    DTYPES,
    EXACT,
    ROUNDED,
    activations,
    load_in_layout,
    make_artifact,
    random_ids,
    relative_error,
    same_bits,
)
from tests.support.matrix import CORE, USUAL, case, layouts


def routed_product(x, values, ids, bias=None):
    x = x[..., None, :] if x.ndim == ids.ndim else x
    y = (values[ids].astype(np.float64) @ x[..., None].astype(np.float64))[..., 0]
    return y if bias is None else y + bias[ids]


class Host:
    """The CPU, as the `gpu` fixture looks."""

    put = get = staticmethod(np.asarray)

    def load(self, path, **options):
        return qpack.load(path, "cpu", **options)


@pytest.fixture(params=["cpu", "cuda"])
def device(request, gpu):
    return gpu if request.param == "cuda" else Host()


def error_of(device, stack, values, x, ids):
    bias = activations(*values.shape[:2], dtype="float32") * values.std()
    y = stack.matmul(device.put(x), device.put(bias), dtype="float32", experts=device.put(ids))
    return relative_error(device.get(y), routed_product(x, values, ids, bias))


@pytest.mark.parametrize(
    "kind", [case(k, name=k, is_core=k in ("Q4_K", "F32")) for k in [*USUAL, "F32", "F16", "BF16"]]
)
def test_every_type_on_the_cpu(tmp_path, kind):
    blocks, cpu = random_blocks(kind, 3, 5, 256), Host()
    stack = cpu.load(write_gguf(tmp_path / "model.gguf", {"w": blocks}))["w"]
    assert error_of(cpu, stack, blocks.values, activations(4, 256), random_ids(4, 2, 3)) < EXACT


@layouts(dict.fromkeys([*USUAL.values(), *CORE, "q4_k/row32", "q6_k/row32", "mxfp4/raw"]))
def test_every_type_decodes_in_one_launch(gpu, tmp_path, layout):
    blocks, ids = random_blocks(layout.contract.type, 4, 37, 512), random_ids(3, 2, 4)
    stack = load_in_layout(gpu, tmp_path, {"w": blocks}, layout.variant)["w"]
    assert error_of(gpu, stack, blocks.values, activations(3, 512), ids) < EXACT
    assert error_of(gpu, stack, blocks.values, activations(3, 2, 512, dtype="float32"), ids) < EXACT
    assert [name.split("_")[0] for name in gpu.launched] == ["matmul", "routed"]


@pytest.mark.parametrize("kind, cols", [("F16", 96), ("BF16", 96), ("F32", 96), ("F16", 301)])
def test_stacks_that_are_not_quantized(gpu, tmp_path, kind, cols):
    blocks = random_blocks(kind, 3, 21, cols)
    stack = gpu.load(write_gguf(tmp_path / "model.gguf", {"w": blocks}))["w"]
    for tokens in (2, 20):
        x, ids = activations(tokens, cols), random_ids(tokens, 2, 3)
        assert error_of(gpu, stack, blocks.values, x, ids) < EXACT
    assert gpu.launched[0].startswith("matmul" if kind != "F32" and cols == 96 else "routed")


@pytest.mark.parametrize(
    "name, dtype, tokens",
    [
        case(*values, name="-".join(map(str, values)), is_core=values[0] == "q4_k/mma16")
        for values in [
            *(("q4_k/mma16", "float16", tokens) for tokens in (16, 17, 150)),
            ("q4_k/mma16", "float32", 70),
            ("mxfp4/mma16", "bfloat16", 70),
            ("iq2_s/raw", "float16", 70),
            ("q4_k/row32-wide", "float16", 9),
            ("q6_k/row32", "float16", 70),
        ]
    ],
)
def test_prompts(gpu, tmp_path, name, dtype, tokens):
    blocks = random_blocks(LAYOUTS[name].contract.type, 3, 20, 256)
    stack = load_in_layout(gpu, tmp_path, {"w": blocks}, LAYOUTS[name].variant)["w"]
    ids, limit = random_ids(tokens, 2, 3), EXACT if tokens <= 16 else ROUNDED[dtype]
    for shape in [(tokens, 256), (tokens, 2, 256)]:
        assert error_of(gpu, stack, blocks.values, activations(*shape, dtype=dtype), ids) < limit


@pytest.mark.parametrize("tokens", [1, 150])
def test_only_chosen_experts_are_read_and_once_for_64_tokens(interpreter, tmp_path, tokens):
    gpu, blocks = interpreter(), random_blocks("Q4_K", 6, 32, 512)
    stack = gpu.load(make_artifact(tmp_path, {"w": blocks}))["w"]
    ids = np.stack([np.full(tokens, 4), np.where(np.arange(tokens) < 64, 1, 2)], 1)
    gpu.device.count_traffic = True
    stack.matmul(activations(tokens, 512), experts=ids)
    assert len(gpu.launched) == (1 if tokens == 1 else 2)
    traffic, address = gpu.device.launches[-1].traffic, stack._backend._addresses["w"]
    counts = traffic.read_counts(address, stack.nbytes).reshape(6, -1)
    assert (np.ceil(np.bincount(ids.ravel(), minlength=6) / 64) == counts.T).all()


def test_one_expert_named_many_times_by_one_token(device, tmp_path):
    blocks, ids = random_blocks("Q4_K", 3, 20, 256), np.array([2] * 19 + [0], np.int32)
    stack = device.load(make_artifact(tmp_path, {"w": blocks}))["w"]
    for shape in [(256,), (20, 256)]:
        assert error_of(device, stack, blocks.values, activations(*shape), ids) < EXACT


def test_more_runs_than_a_grid_is_high(gpu, tmp_path, monkeypatch):
    monkeypatch.setattr(routes, "MAX_GRID_Y", 2)
    blocks, ids = random_blocks("Q4_K", 3, 20, 256), random_ids(70, 2, 3)
    stack = gpu.load(make_artifact(tmp_path, {"w": blocks}))["w"]
    assert error_of(gpu, stack, blocks.values, activations(70, 256), ids) < ROUNDED["float16"]


def test_large_weights_are_not_rounded_in_a_prompt(gpu, tmp_path):
    blocks = random_blocks("Q8_0", 2, 20, 64)
    blocks.data[1, 3, :2] = np.float16([60_000]).view(np.uint8)
    stack = gpu.load(make_artifact(tmp_path, {"w": blocks}))["w"]
    assert error_of(gpu, stack, blocks.values, activations(40, 64), random_ids(40, 1, 2)) < EXACT


@pytest.mark.parametrize("kinds", [("Q4_K", "Q4_K"), ("Q4_K", "Q6_K"), ("Q4_K", "F32")])
def test_fused_stacks(device, tmp_path, kinds):
    tensors = {f"w{i}": random_blocks(kind, 3, 20 + i, 256) for i, kind in enumerate(kinds)}
    both = qpack.fuse(device.load(make_artifact(tmp_path, tensors)).values())
    values = np.hstack([blocks.values for blocks in tensors.values()])
    assert (both.shape, both.splits) == ((3, 41, 256), (20, 21))
    assert error_of(device, both, values, activations(2, 256), random_ids(2, 2, 3)) < EXACT
    if not isinstance(device, Host):
        assert len(device.launched) == 1 + ("F32" in kinds)


@pytest.mark.parametrize("tokens", [2, 70])
@pytest.mark.parametrize("dtype", ["float16", "float32"])
def test_an_id_out_of_range_on_a_gpu_gives_nan(gpu, tmp_path, monkeypatch, tokens, dtype):
    blocks, x = random_blocks("Q4_K", 3, 20, 256), activations(tokens, 256, dtype=dtype)
    stack, ids = gpu.load(make_artifact(tmp_path, {"w": blocks}))["w"], random_ids(tokens, 2, 3)
    if not gpu.is_cuda:  # The interpreter's arrays are the host's, whose ids are checked.
        monkeypatch.setattr(stack, "_check_ids", lambda ids, *_: ids)
    good = gpu.get(stack.matmul(gpu.put(x), experts=gpu.put(ids)))
    ids[0], ids[-1, 1] = (3, -1), 2**32 + 1
    y, is_bad = gpu.get(stack.matmul(gpu.put(x), experts=gpu.put(ids))), (ids < 0) | (ids > 2)
    assert np.isnan(y[is_bad]).all() and same_bits(y[~is_bad], good[~is_bad])


@pytest.mark.parametrize("by", ["experts", "rows", "cols"])
def test_shards(device, tmp_path, by):
    blocks = random_blocks("Q4_K", 5, 40, 512)
    path = make_artifact(tmp_path, {"w": blocks})
    stack = device.load(path, shards={"w": qpack.Shard(by, 1, 2)})["w"]
    values = {"experts": blocks.values[3:], "rows": blocks.values[:, 20:]}.get(
        by, blocks.values[..., 256:]
    )
    assert (stack.shape, stack.experts) == (values.shape, range(5 - len(values), 5))
    x, ids = activations(3, values.shape[2]), random_ids(3, 2, len(values))
    assert error_of(device, stack, values, x, ids) < EXACT


def test_out_is_filled_even_if_it_is_the_input(device, tmp_path):
    blocks, x = random_blocks("Q8_0", 3, 64, 64), activations(2, 2, 64)
    stack, ids = device.load(make_artifact(tmp_path, {"w": blocks}))["w"], random_ids(2, 2, 3)
    given = device.put(x.copy())
    assert stack.matmul(given, out=given, experts=ids) is given
    assert (
        relative_error(device.get(given), routed_product(x, blocks.values, ids))
        < ROUNDED["float16"]
    )
    empty = stack.matmul(device.put(x[:0]), experts=ids[:0])
    assert (empty.shape, empty.dtype) == ((0, 2, 64), DTYPES["float16"])


@pytest.mark.parametrize(
    "name, shape, ids, bias, problem",
    [
        ("w", (2, 64), [[0], [3]], None, "3 experts, so no expert 3"),
        ("w", (2, 64), [[0.5], [1]], None, "must be integers"),
        ("w", (2, 32), [[0], [1]], None, "has 64 columns"),
        ("w", (3, 64), [[0], [1]], None, r"x must be \(..., cols\) or"),
        ("w", (64,), 1, None, r"for ids of shape \(..., k\)"),
        ("w", (2, 64), [[0], [1]], (8,), r"bias has shape \(8,\); it must have \(3, 8\)"),
        ("w", (2, 64), None, None, "pass `experts`"),
        ("matrix", (2, 64), [[0], [1]], None, "no tensor of experts"),
    ],
)
def test_bad_arguments(device, tmp_path, name, shape, ids, bias, problem):
    tensors = {"w": random_blocks("Q8_0", 3, 8, 64), "matrix": random_blocks("Q8_0", 8, 64)}
    weight = device.load(make_artifact(tmp_path, tensors))[name]
    with pytest.raises(qpack.QpackError, match=problem):
        weight.matmul(
            device.put(activations(*shape)), bias and device.put(activations(*bias)), experts=ids
        )
