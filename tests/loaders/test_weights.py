"""The calls of a weight, which behave alike on the GPU and on the CPU."""

import copy
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest
import torch

import qpack
from qpack.loaders.gpu.matmul import matrices
from testing.models import Blocks, random_blocks
from testing.products import (
    EXACT,
    ROUNDED,
    activations,
    make_artifact,
    relative_error,
    same_bits,
    true_product,
)

TENSORS = {
    "q": random_blocks("Q4_K", 40, 256),
    "k": random_blocks("Q4_K", 9, 256),
    "v": random_blocks("Q6_K", 17, 256),
    "plain": random_blocks("F16", 5, 256),
    "narrow": random_blocks("Q8_0", 8, 64),
    "experts": random_blocks("Q4_K", 3, 20, 256),
    "deep": random_blocks("Q5_1", 2, 2, 3, 32),
    "norm": random_blocks("F32", 24),
}
Q = TENSORS["q"].values


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.kernel)])
def on(request):
    if request.param == "cuda":
        return request.getfixturevalue("gpu")
    return SimpleNamespace(
        load=lambda path: qpack.load(path, "cpu"), put=np.array, get=np.asarray, xp=np,
        torch_device="cpu", launched=None,
    )  # fmt: skip


@pytest.fixture(scope="module")
def artifact(tmp_path_factory):
    return make_artifact(tmp_path_factory.mktemp("weights"), TENSORS)


@pytest.fixture
def model(on, artifact):
    with on.load(artifact) as model:
        assert model["q"].path == "packed"
        yield model


def test_a_model_is_a_mapping(model):
    assert list(model) == list(TENSORS)
    assert "q" in model and "nothing" not in model and model.get("nothing") is None
    assert model.metadata["general.architecture"] == "llama"
    assert [model[name].shape for name in TENSORS] == [t.values.shape for t in TENSORS.values()]
    with pytest.raises(qpack.QpackError, match="no tensor 'nothing'"):
        model["nothing"]


@pytest.mark.parametrize("leading", [(), (1,), (2, 3), (2, 1, 2), (0,), (2, 0)])
def test_any_leading_dimensions(on, model, leading):
    x = activations(*leading, 256)
    y = on.get(model["q"].matmul(on.put(x)))
    assert (y.shape, y.dtype) == ((*leading, 40), np.float16)
    np.testing.assert_allclose(y, true_product(x, Q), rtol=1e-3, atol=1e-4)
    assert on.get(model["q"].argmax(on.put(x))).tolist() == true_product(x, Q).argmax(-1).tolist()
    assert [a.shape for a in model["q"].topk(on.put(x), 3)] == [(*leading, 3)] * 2


@pytest.mark.parametrize("batch", [2, 20, 70])
@pytest.mark.parametrize("bias_dtype", ["float16", "float32"])
def test_bias(on, model, batch, bias_dtype):
    x, bias = activations(batch, 256), activations(40, dtype=bias_dtype)
    y = on.get(model["q"].matmul(on.put(x), bias=on.put(bias), dtype=np.float32))
    limit = EXACT if batch <= 16 else ROUNDED["float16"]
    assert relative_error(y, true_product(x, Q) + bias) < limit
    if on.launched is not None and batch <= 64:
        assert len(on.launched) == 1


def test_out_is_filled_and_returned_whatever_its_strides(on, model):
    x = activations(2, 3, 256)
    wide = on.put(np.zeros((2, 3, 100), np.float32))
    for out in (on.put(np.zeros((2, 3, 40), np.float32)), wide[..., 1:81:2]):
        assert model["q"].matmul(on.put(x), out=out) is out
        assert relative_error(on.get(out), true_product(x, Q)) < EXACT
    assert not on.get(wide)[..., ::2].any()


def test_out_may_overlap_x(on, model):
    x = activations(70, 256, dtype="float32")
    given = on.put(x)
    out = qpack.fuse([model["q"], model["q"]]).matmul(
        given, out=given.reshape(-1)[: 70 * 80].reshape(70, 80)
    )
    assert relative_error(on.get(out), true_product(x, np.vstack([Q, Q]))) < EXACT


def test_strided_and_misaligned_inputs(on, model):
    x = activations(3, 256)
    shifted = on.put(np.concatenate([x[0, :1], x.ravel()]))[1:].reshape(3, 256)
    transposed = on.put(np.ascontiguousarray(x.T)).T
    bias = activations(80)
    for given in (shifted, transposed):
        y = on.get(model["q"].matmul(given, on.put(bias)[::2], dtype="float32"))
        assert relative_error(y, true_product(x, Q) + bias[::2]) < EXACT


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32])
def test_torch_tensors_give_torch_tensors(on, model, dtype):
    x = torch.from_numpy(activations(256, 3)).to(on.torch_device, dtype).T.requires_grad_()
    expected = true_product(x.detach().float().cpu().numpy(), Q)
    weight = model["q"]
    assert weight.matmul(x).dtype == dtype
    assert relative_error(weight.matmul(x, dtype=torch.float32).cpu().numpy(), expected) < EXACT
    assert weight.argmax(x).tolist() == expected.argmax(1).tolist()
    assert torch.equal(weight.dequantize(dtype).cpu(), torch.from_numpy(Q).to(dtype))
    ids = torch.tensor([[3], [39]], dtype=torch.int32, device=on.torch_device)
    assert same_bits(weight.rows(ids).cpu().numpy(), Q[[[3], [39]]])


BAD_CALLS = {
    "has shape \\(2, 255\\)": lambda m, x, xp: m["q"].matmul(x[:, 1:]),
    "x has shape \\(\\)": lambda m, x, xp: m["q"].matmul(x[0, 0, ...]),
    "x is int32": lambda m, x, xp: m["q"].matmul(x.astype("int32")),
    "x is float64": lambda m, x, xp: m["q"].argmax(x.astype("float64")),
    "x is a builtins.list": lambda m, x, xp: m["q"].matmul([0.0] * 256),
    "x is a torch.Tensor on meta": lambda m, x, xp: m["q"].matmul(torch.ones(256, device="meta")),
    "bias has shape": lambda m, x, xp: m["q"].matmul(x, x[0]),
    "bias is a torch.Tensor": lambda m, x, xp: m["q"].matmul(x, torch.ones(40)),
    "out has shape": lambda m, x, xp: m["q"].matmul(x, out=xp.zeros((40, 2), "float16")),
    "out is int8": lambda m, x, xp: m["q"].matmul(x, out=xp.zeros((2, 40), "int8")),
    "but out is": lambda m, x, xp: m["q"].matmul(x, out=x[:, :40], dtype="float32"),
    "not float64": lambda m, x, xp: m["q"].matmul(x, dtype=float),
    "is not a dtype": lambda m, x, xp: m["q"].dequantize("double trouble"),
    "dtype is int8": lambda m, x, xp: m["q"].dequantize("int8"),
    "no step": lambda m, x, xp: m["q"].dequantize(rows=slice(0, 4, 2)),
    "pick an expert": lambda m, x, xp: m["experts"].matmul(x),
    "no matrix": lambda m, x, xp: m["norm"].rows([0]),
    "not a tensor of experts": lambda m, x, xp: m["q"][0],
    "no number 3": lambda m, x, xp: m["experts"][3],
    "no row 40": lambda m, x, xp: m["q"].rows([1, 40]),
    "no row -1": lambda m, x, xp: m["q"].rows([-1]),
    "must be integers": lambda m, x, xp: m["q"].rows([1.0]),
    "best 41 rows": lambda m, x, xp: m["q"].topk(x, 41),
    "k must be an integer": lambda m, x, xp: m["q"].topk(x, 1.5),
    "share their input": lambda m, x, xp: qpack.fuse([m["q"], m["narrow"]]),
    "one or more": lambda m, x, xp: qpack.fuse([]),
}


@pytest.mark.parametrize("message", BAD_CALLS)
def test_bad_arguments_never_reach_a_kernel(on, model, message):
    with pytest.raises(qpack.QpackError, match=message):
        BAD_CALLS[message](model, on.put(activations(2, 256)), on.xp)
    assert not on.launched


def test_weights_of_two_loads_do_not_fuse(on, model, artifact):
    with pytest.raises(qpack.QpackError, match="different loads"):
        qpack.fuse([model["q"], on.load(artifact)["k"]])


def test_a_bad_id_on_the_device_gives_nan(gpu, artifact):
    model = gpu.load(artifact)
    for name in ("q", "plain"):
        backend, ids = model._backend, gpu.put(np.array([-1, 2, 40, 1 << 32]))
        found = model[name]._matrices.rows(backend.arrays_for(None), ids, "float32")
        assert np.isnan(gpu.get(found)).all(axis=1).tolist() == [True, False, True, True]


@pytest.mark.parametrize("batch", [3, 70])
def test_fused_weights(on, model, batch):
    names = ["q", "v", "k", "plain"]
    layer = qpack.fuse(model[name] for name in names)
    assert (layer.shape, layer.splits) == ((71, 256), (40, 17, 9, 5))
    x, bias = activations(batch, 256), activations(71)
    expected = true_product(x, np.vstack([TENSORS[name].values for name in names]))
    y = on.get(layer.matmul(on.put(x), on.put(bias), dtype="float32"))
    assert relative_error(y, expected + bias) < (EXACT if batch <= 16 else ROUNDED["float16"])
    assert on.get(layer.argmax(on.put(x[:3]))).tolist() == expected[:3].argmax(1).tolist()


def test_fusing_takes_one_launch_and_no_memory(interpreter, artifact):
    gpu = interpreter()
    model = gpu.load(artifact)
    used = gpu.device.used
    qpack.fuse([model["q"], model["v"], model["k"]]).matmul(activations(1, 256))
    assert len(gpu.launched) == 1 and "q4_k" in gpu.launched[0] and "q6_k" in gpu.launched[0]
    assert gpu.device.used == used


def test_more_segments_than_one_launch_takes(on, model):
    x = activations(2, 256)
    y = on.get(qpack.fuse([*model["experts"], model["q"], model["k"]]).matmul(on.put(x)))
    values = np.vstack([*TENSORS["experts"].values, Q, TENSORS["k"].values])
    assert relative_error(y, true_product(x, values)) < ROUNDED["float16"]


def test_experts(on, model):
    stack, blocks, x = model["experts"], TENSORS["experts"], activations(2, 256)
    assert same_bits(on.get(stack.dequantize()), blocks.values)
    assert same_bits(on.get(stack.raw_blocks()), blocks.data)
    for index in (0, 1, -1):
        expert = stack[index]
        assert (expert.shape, expert.nbytes) == ((20, 256), stack.nbytes // 3)
        y = on.get(expert.matmul(on.put(x), dtype="float32"))
        assert relative_error(y, true_product(x, blocks.values[index])) < EXACT
        assert same_bits(on.get(expert.rows([19])), blocks.values[index, [19]])
        assert same_bits(on.get(expert.raw_blocks()), blocks.data[index])
    assert same_bits(on.get(model["deep"][1].dequantize()), TENSORS["deep"].values[1])
    assert same_bits(on.get(model["deep"][1][0].dequantize()), TENSORS["deep"].values[1, 0])


@pytest.mark.parametrize("batch, dtype", [(1, "float16"), (16, "bfloat16"), (3, "float32")])
def test_ties_go_to_the_lowest_row_and_padding_never_wins(on, tmp_path, batch, dtype):
    # Every logit is negative, so a padded row's zero would beat them all.
    levels = np.full(75, -9, np.int8)
    levels[[70, 5, 33]], levels[[60, 2]] = -1, -2
    data = np.empty((75, 34), np.uint8)
    data[:, :2], data[:, 2:] = np.ones(1, np.float16).view(np.uint8), levels.view(np.uint8)[:, None]
    head = on.load(make_artifact(tmp_path, {"head": Blocks("Q8_0", data)}))["head"]
    x = on.put(np.ones_like(activations(batch, 32, dtype=dtype)))
    assert on.get(head.argmax(x)).tolist() == [5] * batch
    values, ids = map(on.get, head.topk(x, 7))
    assert ids.tolist() == [[5, 33, 70, 2, 60, 0, 1]] * batch
    assert values.tolist() == [[-32, -32, -32, -64, -64, -288, -288]] * batch
    assert sorted(on.get(head.topk(x, 75)[1])[0]) == list(range(75))


def test_nan_wins_as_it_does_in_numpy(on, model):
    x = activations(1, 256)
    x[0, 7] = np.nan
    assert on.get(model["q"].argmax(on.put(x))).tolist() == [0]
    assert on.get(model["q"].topk(on.put(x), 2)[1]).tolist() == [[0, 1]]


@pytest.mark.parametrize("batch", [1, 70])
def test_argmax_writes_no_logits(gpu, artifact, monkeypatch, batch):
    weight, x = gpu.load(artifact)["q"], activations(batch, 256)
    arrays, made = weight._backend.arrays_for(None), []
    empty = arrays.empty
    monkeypatch.setattr(arrays, "empty", lambda *args: made.append(args) or empty(*args))
    ids = gpu.get(weight.argmax(gpu.put(x)))
    logits = true_product(x, Q)
    best = logits[range(batch), ids]
    assert (logits.max(1) - best <= ROUNDED["float16"] * np.abs(best)).all()
    assert made == [((batch, 1), "int64")]


def test_topk_of_many_rows_in_several_passes(gpu, tmp_path, monkeypatch):
    blocks, x = random_blocks("Q8_0", 2500, 32), activations(3, 32)
    monkeypatch.setattr(matrices, "_LOGIT_BYTES", 2 * 2500 * 4)
    values, ids = gpu.load(make_artifact(tmp_path, {"w": blocks}))["w"].topk(gpu.put(x), 6)
    logits = true_product(x, blocks.values)
    assert gpu.get(ids).tolist() == np.argsort(-logits)[:, :6].tolist()
    assert relative_error(gpu.get(values), -np.sort(-logits)[:, :6]) < EXACT
    assert gpu.launched.count("top_k") == 2


def test_empty_tensors(on, tmp_path):
    no_rows, no_cols = np.zeros((0, 144), np.uint8), np.zeros((3, 0), np.uint8)
    tensors = {"no rows": Blocks("Q4_K", no_rows), "no cols": Blocks("Q8_0", no_cols)}
    model = on.load(make_artifact(tmp_path, tensors))
    assert model["no rows"].matmul(on.put(activations(2, 256))).shape == (2, 0)
    assert model["no rows"].dequantize().shape == (0, 256)
    assert model["no rows"].raw_blocks().shape == (0, 144)
    x, bias = on.put(activations(2, 0)), activations(3)
    assert on.get(model["no cols"].matmul(x)).tolist() == [[0, 0, 0]] * 2
    assert on.get(model["no cols"].matmul(x, on.put(bias))).tolist() == [bias.tolist()] * 2


def test_threads_share_a_weight(on, model):
    inputs = [activations(70, 256, seed=seed) for seed in range(6)]
    with ThreadPoolExecutor(3) as pool:
        results = list(pool.map(lambda x: on.get(model["q"].matmul(on.put(x))), inputs))
    for x, y in zip(inputs, results, strict=True):
        assert relative_error(y, true_product(x, Q)) < ROUNDED["float16"]


def test_a_closed_model_refuses_every_call(on, model):
    weight, layer = model["q"], qpack.fuse([model["q"]])
    x = on.put(activations(1, 256))
    model.close()
    calls = [
        weight.dequantize,
        weight.raw_blocks,
        lambda: weight.rows([0]),
        lambda: layer.matmul(x),
    ]
    for call in calls:
        with pytest.raises(qpack.QpackError, match="closed"):
            call()


def test_a_deep_copy_shares_the_weights(on, model):
    twin = copy.deepcopy(model)
    assert same_bits(on.get(twin["q"].dequantize()), Q)
    model.close()
    with pytest.raises(qpack.QpackError, match="closed"):
        twin["q"].dequantize()
