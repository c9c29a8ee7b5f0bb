"""`Linear.fused`: a matmul with the norm before it, and the gate or the residual after it."""

import pytest
import torch
from torch import nn
from torch.nn import functional

import qpack
from qpack.torch import Linear
from testing.models import random_blocks, write_gguf

GATES = {
    None: None,
    "silu": functional.silu,
    "gelu": functional.gelu,
    "gelu_tanh": lambda x: functional.gelu(x, approximate="tanh"),
}
COLS = 768


class Case:
    def __init__(self, gpu, folder, kinds, batch, gate, dtype=torch.float16):
        if gpu.device.arch < 80:
            pytest.skip("the launches are those of sm_80 and later")
        tensors = {f"w{i}": random_blocks(kind, 40, COLS, seed=i) for i, kind in enumerate(kinds)}
        self.weights = gpu.load(write_gguf(folder / "m.gguf", tensors))
        self.values = torch.cat([torch.from_numpy(t.values).double() for t in tensors.values()])
        generator, self.gate = torch.Generator().manual_seed(0), gate

        def drawn(*shape):
            return torch.randn(shape, generator=generator).to(gpu.torch_device, dtype)

        self.linear = Linear(qpack.fuse(self.weights.values()), drawn(len(self.values)))
        self.norm = nn.RMSNorm(COLS, 0.5, device=gpu.torch_device, dtype=dtype)
        # Outputs near 1, where the gates differ most.
        self.norm.weight.data = drawn(COLS) / float(self.values.norm(dim=1).mean())
        self.x, self.residual = (
            drawn(batch, COLS),
            drawn(batch, len(self.values) // (1 + bool(gate))),
        )

    def run(self, x):
        return self.linear.fused(x, norm=self.norm, gate=self.gate, residual=self.residual)

    def expected(self, x):
        x, norm, bias, residual = (
            one.cpu().double() for one in (x, self.norm.weight, self.linear.bias, self.residual)
        )
        y = x * (x.square().mean(-1, keepdim=True) + 0.5).rsqrt() * norm @ self.values.T + bias
        if self.gate:
            y = GATES[self.gate](y.chunk(2, -1)[0]) * y.chunk(2, -1)[1]
        return y + residual


def error_of(found, expected):
    return float(((found.cpu() - expected).norm() / expected.norm()).detach())


@pytest.mark.parametrize(
    "kinds, batch, gate, is_normed",
    [
        *((["Q4_K", "Q4_K"], 1, gate, True) for gate in GATES),
        (["Q4_K", "Q4_K", "Q6_K"], 8, None, True),
        (["Q5_0", "Q5_0", "Q8_0"], 3, None, True),
        (["Q6_K", "Q6_K"], 13, "silu", False),
        (["Q8_0", "Q8_0"], 70, "gelu", False),
        (["TQ2_0", "TQ2_0"], 2, "silu", True),
        (["Q4_K", "Q6_K"], 2, "silu", True),
    ],
)
def test_it_takes_one_launch(gpu, tmp_path, kinds, batch, gate, is_normed):
    case = Case(gpu, tmp_path, kinds, batch, gate)
    with torch.no_grad():
        assert error_of(case.run(case.x), case.expected(case.x)) < 1e-3
    (launched,) = gpu.launched
    assert launched.endswith("_normed") == is_normed


def test_each_gate_is_its_own_function(gpu, tmp_path):
    """The two GELUs differ by less than rounding, but for small results."""
    blocks, device = random_blocks("Q8_0", 32, 32), gpu.torch_device
    weights = gpu.load(write_gguf(tmp_path / "m.gguf", {"a": blocks, "b": blocks}))
    inputs = torch.linspace(-3.5, 12, 32)
    linear = Linear(qpack.fuse(weights.values()), torch.cat([inputs, torch.ones(32)]).to(device))
    for gate in ("silu", "gelu", "gelu_tanh"):
        with torch.no_grad():
            found = linear.fused(torch.zeros(1, 32, dtype=torch.float16, device=device), gate=gate)
        torch.testing.assert_close(found[0].float().cpu(), GATES[gate](inputs), rtol=2e-3, atol=0)
    assert all(name.startswith("matmul_") for name in gpu.launched)


@pytest.mark.parametrize(
    "kinds, batch, dtype, limit",
    [
        (["Q4_K", "Q4_K"], 2, torch.bfloat16, 8e-3),
        (["Q4_K", "Q4_K"], 2, torch.float32, 1e-4),
        (["Q4_K", "Q4_K"], 257, torch.float16, 1e-3),
        (["Q4_K", "F16"], 2, torch.float16, 1e-3),
    ],
)
def test_other_types_and_batches_give_the_same(gpu, tmp_path, kinds, batch, dtype, limit):
    case = Case(gpu, tmp_path, kinds, batch, "silu", dtype)
    with torch.no_grad():
        assert error_of(case.run(case.x), case.expected(case.x)) < limit


def test_it_compiles_whole_and_steps_aside_for_a_gradient(gpu, tmp_path):
    case = Case(gpu, tmp_path, ["Q4_K", "Q4_K"], 2, "silu")
    torch.compiler.reset()
    compiled = torch.compile(case.run, fullgraph=True, backend="aot_eager")
    with torch.no_grad():
        assert error_of(compiled(case.x), case.expected(case.x)) < 1e-3
    assert len(gpu.launched) == 1
    wide = case.x.cpu().double().requires_grad_()
    (expected,) = torch.autograd.grad(case.expected(wide).sum(), wide)
    for run in (case.run, compiled):
        x = case.x.clone().requires_grad_()
        assert error_of(torch.autograd.grad(run(x).sum(), x)[0], expected) < 3e-3


@pytest.mark.parametrize(
    "options, message",
    [
        ({"gate": "relu"}, "gate is 'relu'"),
        ({"norm": nn.RMSNorm(5, 1e-5)}, "norm must have 32 weights"),
        ({"residual": torch.zeros(2, 3)}, r"residual must be torch.float32 of shape \(2, 4\)"),
    ],
)
@pytest.mark.parametrize("mode", [torch.no_grad, torch.enable_grad])
def test_what_does_not_fit_is_refused(tmp_path, options, message, mode):
    path = write_gguf(tmp_path / "m.gguf", {"w": random_blocks("Q8_0", 4, 32)})
    with mode(), pytest.raises(qpack.QpackError, match=message):
        Linear(qpack.load(path, "cpu")["w"]).fused(torch.zeros(2, 32), **options)
