"""qpack.torch.Experts, against the same MLP over dequantized weights."""

import pytest
import torch
from torch.nn import functional
from torch.utils._python_dispatch import TorchDispatchMode

import qpack
from qpack.torch import Experts
from testing.models import random_blocks, write_gguf

GATES = {
    "silu": lambda g, u: functional.silu(g) * u,
    "gelu_tanh": lambda g, u: functional.gelu(g, approximate="tanh") * u,
    "swiglu_oai": lambda g, u: (
        (g := g.clamp(max=7)) * torch.sigmoid(1.702 * g) * (u.clamp(-7, 7) + 1)
    ),
}
TENSORS = {
    "gate": random_blocks("Q4_K", 4, 64, 256),
    "up": random_blocks("Q4_K", 4, 64, 256, seed=1),
    "other_up": random_blocks("Q8_0", 4, 64, 256),
    "merged": random_blocks("Q4_K", 4, 128, 256),
    "down": random_blocks("Q8_0", 4, 256, 64),
    "gate_up_bias": random_blocks("F32", 4, 128),
    "down_bias": random_blocks("F32", 4, 256),
}
VALUES = {name: torch.from_numpy(blocks.values.copy()).double() for name, blocks in TENSORS.items()}


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return write_gguf(tmp_path_factory.mktemp("experts") / "model.gguf", TENSORS)


@pytest.fixture(params=["cpu", "cuda"])
def load(request, gpu, path):
    if request.param == "cuda" and gpu.is_cuda and not torch.cuda.is_available():
        pytest.skip("torch cannot reach the GPU")
    return lambda **options: qpack.load(path, request.param, **options)


def experts_of(model, names=("gate", "up"), **options):
    gate_up = qpack.fuse([model[name] for name in names]) if names[1:] else model[names[0]]
    return Experts(gate_up, model["down"], **options)


def inputs(tokens, device, dtype=torch.float16):
    random = torch.Generator().manual_seed(tokens)
    x, scores = (torch.randn(tokens, n, generator=random) for n in (256, 4))
    weights, ids = scores.softmax(-1).topk(2)
    return x.to(device, dtype), ids.to(device), weights.to(device)


def reference(x, ids, weights, names=("gate", "up"), gate="silu", biases=(0, 0)):
    x, ids, weights = x.cpu().double(), ids.cpu(), weights.cpu().double()
    both = torch.einsum("tkrc,tc->tkr", torch.cat([VALUES[name] for name in names], 1)[ids], x)
    hidden = GATES[gate](*(both + biases[0] * VALUES["gate_up_bias"][ids]).chunk(2, -1))
    y = torch.einsum("tkrc,tkc->tkr", VALUES["down"][ids], hidden)
    return ((y + biases[1] * VALUES["down_bias"][ids]) * weights[..., None]).sum(1)


def error(found, expected):
    return float((found.detach().cpu() - expected).norm() / expected.norm())


class Operators(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.names = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        self.names.append(operator.__name__)
        return operator(*args, **kwargs or {})


@pytest.mark.parametrize(
    "names, gate, dtype, launches",
    [
        (("gate", "up"), "silu", torch.float16, 2),
        (("merged",), "swiglu_oai", torch.float16, 2),
        (("gate", "other_up"), "gelu_tanh", torch.float16, 3),
        (("merged",), "swiglu_oai", torch.float32, 3),
    ],
)
@pytest.mark.parametrize("tokens", [2, 20])
def test_it_is_a_routed_gated_mlp(gpu, load, names, gate, dtype, launches, tokens):
    model = load()
    biases = {name: model[name] for name in ("gate_up_bias", "down_bias")}
    module, given = (
        experts_of(model, names, gate=gate, **biases),
        inputs(tokens, model.device, dtype),
    )
    gpu.launched.clear()
    with Operators() as operators:
        y = module(*given)
    assert (y.dtype, y.shape) == (dtype, (tokens, 256))
    limit = 1e-5 if dtype == torch.float32 else 1e-3 if tokens <= 16 else 2e-3
    assert error(y, reference(*given, names, gate, (1, 1))) < limit
    assert [name for name in operators.names if "routed" not in name] == ["sum.dim_IntList"]
    if tokens <= 16 and model.report.arch and model["down"].path != "raw":
        assert len(gpu.launched) == launches


def test_gradients_reach_x_the_weights_and_a_bias(load):
    model = load()
    bias = model["down_bias"].dequantize(torch.float32).requires_grad_()
    module, (x, ids, weights) = (
        experts_of(model, down_bias=bias),
        inputs(3, model.device, torch.float32),
    )
    wanted = (x.requires_grad_(), weights.requires_grad_())
    *found, for_bias = torch.autograd.grad(
        module(x, ids, weights).square().sum(), (*wanted, module.down.bias)
    )
    twins = [one.detach().cpu().double().requires_grad_() for one in wanted]
    y = reference(twins[0], ids, twins[1], biases=(0, 1))
    for own, expected in zip(found, torch.autograd.grad(y.square().sum(), twins), strict=True):
        assert error(own, expected) < 1e-5
    terms = (2 * y[:, None] * twins[1][..., None]).detach().flatten(0, 1)
    assert error(for_bias, terms.new_zeros(4, 256).index_add(0, ids.cpu().flatten(), terms)) < 1e-5


@pytest.mark.parametrize("cuts", [("experts", "experts"), ("rows", "cols")])
def test_the_ranks_terms_add_up(load, cuts):
    total = 0
    for rank in range(2):
        first, second = (qpack.Shard(by, rank, 2) for by in cuts)
        bias = qpack.Shard("rows", rank, 2) if cuts[0] == "experts" else None
        model = load(shards={"gate": first, "up": first, "down": second, "down_bias": bias})
        given = inputs(5, model.device)
        total += experts_of(model, down_bias=model["down_bias"])(*given).float()
    assert error(total, reference(*given, biases=(0, 1))) < 1e-3


def test_it_compiles_whole(path):
    module, given = experts_of(qpack.load(path, "cpu")), inputs(3, "cpu", torch.float32)
    compiled = torch.compile(module, fullgraph=True, backend="aot_eager")
    assert error(compiled(*given), reference(*given)) < 1e-5
    x = given[0].requires_grad_()
    found, expected = (torch.autograd.grad(f(*given).sum(), x)[0] for f in (compiled, reference))
    assert error(found, expected) < 1e-5


@pytest.mark.parametrize("tokens", [1, 40])
def test_one_graph_serves_any_ids(gpu, path, tokens):
    if not (gpu.is_cuda and torch.cuda.is_available()):
        pytest.skip("needs CUDA: see `make test-cuda`")
    module, given = experts_of(gpu.load(path)), inputs(tokens, "cuda")
    graph, side = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        module(*given)
    with torch.cuda.graph(graph, stream=side):
        y = module(*given)
    for _ in range(2):
        given[1].copy_((given[1] + 1) % 4)
        graph.replay()
        assert error(y, reference(*given)) < 2e-3


def test_stacks_that_do_not_fit_are_refused(path):
    model = qpack.load(path, "cpu")
    cut = qpack.load(
        path, "cpu", shards={"merged": qpack.Shard("rows", 0, 2), "down": qpack.Shard("cols", 0, 2)}
    )
    x, ids, weights = inputs(2, "cpu")
    for problem, attempt in {
        "needs 4 experts of 32 columns": lambda: experts_of(model, ["gate"]),
        "no tensor of experts": lambda: Experts(model["merged"], model["down"][0]),
        "gate is 'relu'": lambda: experts_of(model, gate="relu"),
        "bias has shape": lambda: experts_of(model, down_bias=model["gate_up_bias"]),
        "only gate and up as two tensors": lambda: experts_of(cut, ["merged"]),
        "x, ids and weights have shapes": lambda: experts_of(model)(x, ids, weights[:1]),
        "no expert 4": lambda: experts_of(model)(x, ids * 0 + 4, weights),
    }.items():
        with pytest.raises(qpack.QpackError, match=problem):
            attempt()
