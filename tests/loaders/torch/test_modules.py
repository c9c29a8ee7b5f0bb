import copy
import gc
import pickle
import subprocess
import sys

import pytest
import torch
from torch import nn
from transformers.pytorch_utils import Conv1D

import qpack
from qpack.loaders.cpu.matrices import CpuMatrices
from qpack.loaders.torch import ops
from qpack.loaders.torch.stored import lend
from qpack.torch import ColumnParallelLinear, Embedding, Linear, swap_weights
from testing.models import random_blocks, write_gguf
from testing.products import make_artifact
from tests.support.commands import ROOT

TENSORS = {
    "up": random_blocks("Q4_K", 40, 256),
    "gate": random_blocks("Q6_K", 24, 256),
    "table": random_blocks("Q8_0", 50, 256),
    "half": random_blocks("F16", 40, 256),
    "bias": random_blocks("F32", 40),
    "norm": random_blocks("F32", 256),
    "experts": random_blocks("Q8_0", 2, 16, 256),
}
VALUES = {name: torch.from_numpy(blocks.values.copy()) for name, blocks in TENSORS.items()}


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return write_gguf(tmp_path_factory.mktemp("modules") / "model.gguf", TENSORS)


@pytest.fixture
def weights(path):
    with qpack.load(path, "cpu") as model:
        assert model["up"].path == "replayed"
        yield model


@pytest.fixture
def on_gpu(gpu, path):
    with gpu.load(path) as model:
        assert model["up"].path == "replayed"
        yield model


def activations(*shape):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(0))


def assert_near(found, expected, tolerance=1e-5):
    assert found.shape == expected.shape
    assert (found.cpu().float() - expected).norm() <= tolerance * expected.norm()


@pytest.mark.parametrize("shape", [(256,), (3, 256), (2, 3, 256), (0, 256)])
def test_linear_multiplies_and_adds_its_bias(weights, shape):
    x = activations(*shape)
    assert_near(Linear(weights["up"], weights["bias"])(x), x @ VALUES["up"].T + VALUES["bias"])


def test_linear_takes_fused_weights_and_experts(weights):
    x = activations(3, 256)
    fused = Linear(qpack.fuse([weights["up"], weights["gate"]]))
    assert (fused.in_features, fused.out_features) == (256, 64)
    assert_near(fused(x), x @ torch.cat([VALUES["up"], VALUES["gate"]]).T)
    assert_near(Linear(weights["experts"][1])(x), x @ VALUES["experts"][1].T)


@pytest.mark.parametrize("bias", [None, 100 * VALUES["bias"]])
def test_linear_ranks_its_outputs(weights, bias):
    x, layer = activations(2, 3, 256), Linear(weights["up"], bias)
    logits = nn.functional.linear(x, VALUES["up"], bias)
    values, ids = layer.topk(x, 4)
    assert torch.equal(layer.argmax(x), logits.argmax(-1))
    assert torch.equal(ids, logits.topk(4).indices)
    assert_near(values, logits.topk(4).values)


def test_embedding_follows_the_models_dtype(weights):
    ids, table = torch.tensor([[49, 0], [7, 7]]), Embedding(weights["table"])
    assert torch.equal(table(ids), VALUES["table"][ids])
    assert torch.equal(table.half()(ids), VALUES["table"][ids].half())
    assert table.state_dict() == {}


def test_linear_follows_autocast(weights):
    x = activations(3, 256).requires_grad_()
    with torch.autocast("cpu", torch.bfloat16):
        y = Linear(weights["up"])(x)
    y.sum().backward()
    assert (y.dtype, x.grad.dtype) == (torch.bfloat16, torch.float32)


def test_modules_run_the_kernels_forward_and_backward(gpu, on_gpu):
    layer = Linear(qpack.fuse([on_gpu["up"], on_gpu["gate"]]))
    matrix, ids = torch.cat([VALUES["up"], VALUES["gate"]]), torch.tensor([3, 49])
    x = Embedding(on_gpu["table"], torch.float16)(ids.to(on_gpu.device)).requires_grad_()
    assert torch.equal(x.cpu(), VALUES["table"][ids].half())
    gpu.launched.clear()
    y, grad = layer(x), activations(2, 64).half()
    assert gpu.launched and not any("raw" in name for name in gpu.launched)
    y.backward(grad.to(y.device))
    assert_near(y, x.cpu().float() @ matrix.T, 1e-3)
    assert_near(x.grad, grad.float() @ matrix, 1e-3)


def test_gradients_reach_the_input_and_the_bias(weights):
    x, bias = activations(2, 3, 256).requires_grad_(), nn.Parameter(VALUES["bias"].clone())
    found = Linear(weights["up"], bias)(x).square().sum()
    expected = nn.functional.linear(x, VALUES["up"], bias).square().sum()
    for mine, theirs in zip(
        torch.autograd.grad(found, [x, bias]), torch.autograd.grad(expected, [x, bias]), strict=True
    ):
        assert_near(mine, theirs)


def test_gradients_have_gradients(weights):
    def curvature(layer):
        x = activations(3, 256).requires_grad_()
        (grad,) = torch.autograd.grad(layer(x).square().sum(), x, create_graph=True)
        return torch.autograd.grad(grad.square().sum(), x)[0]

    assert_near(curvature(Linear(weights["up"])), curvature(lambda x: x @ VALUES["up"].T))


def test_backward_expands_a_slice_at_a_time_and_outlives_the_module(weights, monkeypatch):
    heights, dequantize = [], CpuMatrices.dequantize

    def noting(*args, **options):
        heights.append(len(values := dequantize(*args, **options)))
        return values

    monkeypatch.setattr(ops, "_WEIGHTS_AT_ONCE", 16 * 256)
    monkeypatch.setattr(CpuMatrices, "dequantize", noting)
    x = activations(256).requires_grad_()
    total = Linear(qpack.fuse([weights["up"], weights["gate"]]))(x).sum()
    gc.collect()
    total.backward()
    assert heights == [16, 16, 16, 16]
    assert_near(x.grad, VALUES["up"].sum(0) + VALUES["gate"].sum(0))


def test_operators_pass_torchs_own_checks(weights):
    weight, x = lend(qpack.fuse([weights["up"]])), activations(2, 3, 256)
    trained = [x.clone().requires_grad_(), VALUES["bias"].clone().requires_grad_()]
    for operator, args in [
        (torch.ops.qpack.matmul, (*weight, *trained)),
        (torch.ops.qpack.matmul_transposed, (*weight, activations(3, 40))),
        (torch.ops.qpack.rows, (*weight, torch.tensor([[1, 2]]), torch.float16)),
        (torch.ops.qpack.argmax, (*weight, x)),
        (torch.ops.qpack.topk, (*weight, x, 3)),
    ]:
        assert set(torch.library.opcheck(operator.default, args).values()) == {"SUCCESS"}


@pytest.mark.parametrize("dynamic", [False, True])
def test_modules_compile_into_one_graph(weights, dynamic):
    table, layer = Embedding(weights["table"]), Linear(weights["up"], weights["bias"])
    head, shift = Linear(weights["gate"]), torch.zeros(256, requires_grad=True)

    def run(ids):
        x = table(ids) + shift
        return layer(x).tanh(), head.argmax(x), *head.topk(x, 2)

    torch.compiler.reset()
    compiled = torch.compile(run, fullgraph=True, dynamic=dynamic, backend="aot_eager")
    for ids in (torch.tensor([1, 2, 3]), torch.tensor([4, 5, 6, 7, 8])):
        found, expected = compiled(ids), run(ids)
        torch.testing.assert_close(found, expected)
        torch.testing.assert_close(
            *(torch.autograd.grad(outputs[0].sum(), shift) for outputs in (found, expected))
        )


def test_one_compiled_function_tells_layers_of_one_shape_apart(weights):
    torch.compiler.reset()
    compiled = torch.compile(lambda layer, x: layer(x), fullgraph=True, backend="aot_eager")
    x = activations(3, 256)
    for name in ("up", "half", "up"):
        assert_near(compiled(Linear(weights[name]), x), x @ VALUES[name].T)


def test_copies_share_the_weight_and_pickles_are_refused(weights):
    layer = Linear(weights["up"])
    assert copy.deepcopy(layer).qpack is layer.qpack
    with pytest.raises(qpack.QpackError, match="'up' cannot be pickled"):
        pickle.dumps(layer)


def test_linear_looks_like_a_quantized_nn_linear_to_adapter_libraries(weights):
    layer = Linear(weights["up"]).half()
    assert isinstance(layer, nn.Linear) and layer.state_dict() == {}
    assert (layer.weight.device.type, layer.weight.dtype) == ("cpu", torch.int8)
    with pytest.raises(RuntimeError):
        nn.functional.linear(activations(3, 256), layer.weight)


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_an_operator_reads_the_bytes_that_it_is_given(gpu, path, device):
    with qpack.load(path, device) as model:
        (own,), storage = lend(model["up"])
        x, copied = activations(2, 256).half().to(model.device), own.clone()
        expected = ops.matmul([own], storage, x, None)
        if not gpu.is_cuda:
            gpu.device.memory.map(copied.data_ptr(), copied.nbytes)
    assert torch.equal(ops.matmul([copied], storage, x, None), expected)
    assert not ops.matmul([copied.zero_()], storage, x, None).any()
    with pytest.raises(qpack.QpackError, match="does not hold a weight"):
        ops.matmul([copied[1:]], storage, x, None)
    with pytest.raises(qpack.QpackError, match="is closed"):
        ops.matmul([own], storage, x, None)


@pytest.mark.parametrize("options", [{}, {"arch": "sm_70", "scales": "wide"}])
def test_an_expert_s_module_on_the_kernels(gpu, tmp_path, options):
    blocks, x = random_blocks("Q4_K", 3, 20, 256), activations(2, 256).half()
    model = gpu.load(make_artifact(tmp_path, {"w": blocks}, **options), arch=options.get("arch"))
    found = Linear(model["w"][2])(x.to(model.device))
    assert_near(found, x.float() @ torch.from_numpy(blocks.values[2]).T, 1e-3)


def test_a_swapped_model_refuses_to_move_before_any_part_has(weights):
    model = nn.Sequential(nn.RMSNorm(256), nn.Linear(256, 40))
    swap_weights(model, {"1.weight": weights["up"]})
    with pytest.raises(qpack.QpackError, match="'up' is laid out for cpu"):
        model.to("meta")
    assert model.bfloat16()(activations(256).bfloat16()).device.type == "cpu"


def test_a_closed_model_raises(weights):
    layer = Linear(weights["up"])
    weights.close()
    with pytest.raises(qpack.QpackError, match="is closed"):
        layer(activations(256))


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda w: Linear(VALUES["up"]), "a torch.Tensor on cpu; it must be one that qpack loaded"),
        (lambda w: Linear(w["experts"]), "no matrix"),
        (lambda w: Linear(w["up"], w["norm"]), r"bias has shape \(256,\), but 'up' has 40 rows"),
        (lambda w: Linear(w["up"], True), "bias is a builtins.bool"),
        (lambda w: Linear(w["up"], torch.empty(40, device="meta")), "the bias is on meta"),
        (lambda w: Linear(w["up"])(activations(3, 255)), "'up' has 256 columns"),
        (lambda w: Embedding(qpack.fuse([w["up"]])), "is fused"),
        (lambda w: Embedding(w["table"], torch.int8), "dtype is int8"),
        (lambda w: Embedding(w["table"])(torch.tensor([50])), "no row 50"),
        (lambda w: ColumnParallelLinear(w["up"]), "init_process_group"),
    ],
)
def test_misuse_is_named(weights, make, message):
    with pytest.raises(qpack.QpackError, match=message):
        make(weights)


@pytest.mark.parametrize("make_layer", [lambda: nn.Linear(256, 40), lambda: Conv1D(40, 256)])
def test_swap_fills_a_model_on_the_meta_device(weights, make_layer):
    with torch.device("meta"):
        model = nn.Sequential(nn.Embedding(50, 256), nn.RMSNorm(256), nn.Sequential(make_layer()))
    names = {"0.weight": "table", "1.weight": "norm", "2.0.weight": "up", "2.0.bias": "bias"}
    swap_weights(model, {key: weights[name] for key, name in names.items()})
    normed = nn.functional.rms_norm(VALUES["table"][:5], [256], VALUES["norm"])
    assert_near(model(torch.arange(5)), normed @ VALUES["up"].T + VALUES["bias"])
    assert (model[0].qpack, model[2][0].qpack) == (weights["table"], weights["up"])
    assert not any(parameter.requires_grad for parameter in model.parameters())


def test_swap_keeps_a_bias_that_is_not_named(weights):
    model = nn.Sequential(nn.Linear(256, 40))
    bias = model[0].bias
    swap_weights(model, {"0.weight": weights["up"]})
    assert isinstance(model[0], Linear) and model[0].bias is bias


@pytest.mark.parametrize(
    ("key", "name", "message"),
    [
        ("absent.weight", "up", "no parameter 'absent.weight'"),
        ("1.weight", "gate", r"needs shape \(40, 256\), but 'gate' has \(24, 256\)"),
        ("1.weight", "up", "the bias is on meta"),
        ("2.weight", "table", "would have to be expanded"),
    ],
)
def test_a_refused_swap_changes_nothing(weights, key, name, message):
    class Scaled(nn.Embedding):
        def forward(self, ids):
            return 2 * super().forward(ids)

    model = nn.Sequential(nn.Linear(256, 40), nn.Linear(256, 40, device="meta"), Scaled(50, 256))
    before = [*model, *model.parameters()]
    fitting = {"0.weight": weights["up"], "0.bias": weights["bias"]}
    with pytest.raises(qpack.QpackError, match=message):
        swap_weights(model, fitting | {key: weights[name]})
    assert list(map(id, before)) == list(map(id, [*model, *model.parameters()]))


@pytest.mark.parametrize(
    ("absent", "module", "extra"),
    [("torch", "torch", "torch"), ("torch", "hf", "hf"), ("transformers", "hf", "hf")],
)
def test_a_missing_library_names_its_extra(absent, module, extra):
    script = f"""
import sys
sys.modules[{absent!r}] = None
import qpack
try:
    qpack.{module}
except ImportError as error:
    assert isinstance(error, qpack.QpackError)
    print(error)
"""
    said = subprocess.check_output([sys.executable, "-c", script], cwd=ROOT, text=True)
    assert f"qpack.{module} needs {absent}" in said and f"'.[{extra}]'" in said
