"""The decode attention kernel against float64, and the steps that use it."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import qpack
from qpack.hf import from_pretrained
from qpack.loaders.decoding.torch_steps import fused_step, model_step
from qpack.loaders.decoding.torch_steps.decoder import Decoder
from qpack.loaders.gpu.checks import self_test
from qpack.loaders.hf import attention
from qpack.loaders.torch.decode_attention import LivePositions, attend_to_live
from tests.support.language_models import write_model
from tests.support.tiny_architectures import tiny_file
from .test_generate import SOME, greedy

LIMITS = {torch.float32: 1e-5, torch.float16: 1e-3, torch.bfloat16: 8e-3}


def error_of(gpu, length, heads=(4, 2), sizes=(64, 64), dtype=torch.float16, slots=None, **how):
    """Every slot that is not live holds NaN."""
    window, cap, slots = how.get("window"), how.get("cap"), slots or length + 3
    random = torch.Generator().manual_seed(length)
    live = torch.arange(length)[-(window or length) :] % slots
    queries = 3 * torch.randn(heads[0], sizes[0], generator=random).to(dtype)
    keys, values = (torch.full((heads[1], slots, n), torch.nan, dtype=dtype) for n in sizes)
    for states in (keys, values):
        states[:, live] = torch.randn(states[:, live].shape, generator=random).to(dtype)
    sinks = (3 + torch.randn(heads[0], generator=random)).to(dtype) if how.get("sinks") else None
    there = [t.to(gpu.torch_device) for t in (queries, keys, values, torch.tensor([length - 1]))]
    positions, scale = LivePositions(gpu.device, there.pop(), window), sizes[0] ** -0.5
    found = attend_to_live(
        *there, positions, scale, cap, sinks if sinks is None else sinks.to(gpu.torch_device)
    )

    keys, values = (
        s[:, live].double().repeat_interleave(heads[0] // heads[1], 0) for s in (keys, values)
    )
    scores = torch.einsum("hd,hpd->hp", queries.double(), keys) * scale
    scores = (scores / cap).tanh() * cap if cap else scores
    scores = scores if sinks is None else torch.cat([scores, sinks.double()[:, None]], 1)
    expected = torch.einsum("hp,hpd->hd", scores.softmax(-1)[:, : len(live)], values)
    return ((found.cpu() - expected).norm(dim=1) / expected.norm(dim=1)).max() / LIMITS[dtype]


@pytest.mark.parametrize("multiprocessors", [1, 5])
@pytest.mark.parametrize("length", [1, 2, 31, 32, 33, 63, 64, 65, 128, 129, 321])
def test_lengths_around_each_boundary(gpu, monkeypatch, multiprocessors, length):
    monkeypatch.setattr(gpu.device, "multiprocessors", multiprocessors)
    assert error_of(gpu, length) < 1
    assert error_of(gpu, length, slots=400) < 1


@pytest.mark.parametrize("length", [7, 40, 41, 48, 49, 87, 88, 96, 1000])
def test_a_sliding_window_wraps_around_its_ring(gpu, length):
    assert error_of(gpu, length, slots=48, window=40) < 1


@pytest.mark.parametrize(
    "heads, sizes, dtype",
    [
        ((3, 3), (96, 96), torch.float32),
        ((14, 2), (128, 128), torch.float16),
        ((9, 1), (80, 80), torch.bfloat16),
        ((4, 2), (256, 256), torch.float32),
        ((8, 1), (512, 512), torch.bfloat16),
        ((16, 1), (576, 512), torch.float16),
    ],
)
def test_head_sizes_and_groups_with_sinks_and_a_cap(gpu, heads, sizes, dtype):
    assert error_of(gpu, 70, heads, sizes, dtype) < 1
    assert error_of(gpu, 70, heads, sizes, dtype, cap=2.5, sinks=True) < 1


@pytest.mark.parametrize("spoiled", [0, 1], ids=["key", "value"])
def test_a_live_nan_reaches_only_its_own_heads(gpu, spoiled):
    queries, cache = torch.ones(4, 64).half(), torch.ones(2, 2, 80, 64).half()
    cache[spoiled, 1, 50, 3] = torch.nan
    live = LivePositions(gpu.device, torch.tensor([69], device=gpu.torch_device), None)
    found = attend_to_live(queries.to(gpu.torch_device), *cache.to(gpu.torch_device), live, 0.1)
    assert found.cpu().isnan().any(1).tolist() == [False, False, True, True]


def test_torch_takes_over_after_a_failed_self_test(interpreter, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    gpu, written = interpreter(), write_model(tmp_path, num_hidden_layers=1)
    check = self_test.find_fault
    monkeypatch.setattr(
        self_test,
        "find_fault",
        lambda d, k: "it is wrong" if k.kind == "attention" else check(d, k),
    )
    decoder = Decoder(from_pretrained(written.path, "cuda", dtype="float32")[0], 16)
    with pytest.warns(qpack.FallbackWarning, match="it is wrong"):
        assert list(decoder.generate(SOME, 3)) == greedy(written.reference, SOME, 3)
    assert not any("attention" in name for name in gpu.launched)


class LargestTensor(TorchDispatchMode):
    items = 0

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **kwargs or {})
        tensors = [one for one in tree_leaves(result) if torch.is_tensor(one)]
        self.items = max([self.items, *(one.numel() for one in tensors if one.is_floating_point())])
        return result


@pytest.mark.parametrize("name", ["qwen3", "gpt_oss", "gemma2"])
def test_a_second_prompts_memory_grows_with_the_context_not_its_square(monkeypatch, name):
    monkeypatch.setattr(fused_step, "FUSED_PREFILL_TOKENS", 128)
    monkeypatch.setattr(model_step, "PREFILL_TOKENS", 128)
    # What torch makes of this bias on a CPU, since the bias itself cannot be traced.
    monkeypatch.setattr(
        fused_step,
        "causal_lower_right",
        lambda n, m: torch.full((n, m), -torch.inf).triu(m - n + 1),
    )
    monkeypatch.setattr(attention, "SCORES_AT_ONCE", 1 << 18)
    model, _ = from_pretrained(tiny_file(name), "cpu")
    model.config.max_position_embeddings = length = 2048
    decoder = Decoder(model, length, remembers=True)
    first = SOME + list(decoder.generate(SOME, 1))
    with LargestTensor() as largest:
        next(decoder.generate((first * 300)[: length - 1], 1))
    # A key for each of 4 heads of 128. A whole mask, or a chunk's scores, would be more.
    assert 0 < largest.items <= 4 * 128 * length
