"""The router's kernels and its torch form, against NumPy."""

import numpy as np
import pytest
import torch

from qpack.loaders.core.backend import RoutingRule
from qpack.loaders.operators.moe import Route
from qpack.loaders.torch import router_ops
from qpack.torch import Linear
from testing.models import random_blocks, write_gguf

CHOICES = {
    "qwen3": (128, RoutingRule(8), False),
    "qwen2": (60, RoutingRule(4, normalizes=False), False),
    "mixtral": (8, RoutingRule(2), False),
    "all of few": (3, RoutingRule(3), False),
    "glm": (160, RoutingRule(8, True, True, 2.5), True),
    "deepseek": (256, RoutingRule(8, True, True, 2.5, 8, 4), True),
}


def stored(gpu, tmp_path, kind="F32"):
    blocks = random_blocks(kind, 20, 512)
    weight = gpu.load(write_gguf(tmp_path / "model.gguf", {"w": blocks}))["w"]
    return Linear(weight)._stored(), torch.from_numpy(blocks.values).double()


@pytest.mark.parametrize("has_gradient", [False, True], ids=["kernel", "torch"])
@pytest.mark.parametrize("name", CHOICES)
def test_experts_are_chosen_and_weighed_as_the_engine_does(gpu, tmp_path, name, has_gradient):
    experts, rule, is_corrected = CHOICES[name]
    weight, _ = stored(gpu, tmp_path)
    random = torch.Generator().manual_seed(0)
    logits = torch.randn(5, experts, generator=random)
    correction = torch.randn(experts, generator=random) / 10
    shape = (5, rule.chosen)
    expected = Route(
        logits.numpy().copy(),
        rule,
        np.empty(shape, np.int64),
        np.empty(shape, np.float32),
        correction.numpy() if is_corrected else None,
    )
    expected.run_in_numpy()

    _, weights, ids = router_ops.choose_experts(
        weight,
        rule,
        logits.to(gpu.torch_device).requires_grad_(has_gradient),
        correction.to(gpu.torch_device) if is_corrected else None,
    )
    assert ids.tolist() == expected.ids.tolist()
    torch.testing.assert_close(weights.detach().cpu(), torch.from_numpy(expected.weights))
    assert gpu.launched == ([] if has_gradient else ["choose_experts"])


def test_ties_go_to_the_lowest_id_and_nan_stays_in_range(gpu, tmp_path):
    logits = torch.tensor([[1.0] * 40, [0.0, -300] + [-400.0] * 37 + [-200], [torch.nan] * 40])
    given = logits.to(gpu.torch_device)
    _, weights, ids = router_ops.choose_experts(stored(gpu, tmp_path)[0], RoutingRule(3), given)
    assert ids.tolist() == [[0, 1, 2], [0, 39, 1], [0, 1, 2]]
    assert weights.isnan().any(1).tolist() == [False, False, True]


@pytest.mark.parametrize(("kind", "tokens"), [("Q8_0", 2), ("F32", 17), ("BF16", 16), ("F32", 1)])
def test_the_logits(gpu, tmp_path, kind, tokens):
    weight, values = stored(gpu, tmp_path, kind)
    random = torch.Generator().manual_seed(0)
    x, bias = (torch.randn(shape, generator=random).half() for shape in [(tokens, 512), 20])
    logits = router_ops.router_logits(*weight, x.to(gpu.torch_device), bias.to(gpu.torch_device))
    expected = (x.double() @ values.T + bias).float()
    torch.testing.assert_close(logits.cpu(), expected, atol=1e-4, rtol=1e-4)
    assert (gpu.launched == ["router_logits"]) == (kind != "Q8_0" and tokens <= 16)
