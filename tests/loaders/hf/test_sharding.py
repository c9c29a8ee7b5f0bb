import re
from dataclasses import dataclass
from types import SimpleNamespace

import numpy as np
import pytest
import torch

import qpack
from qpack.hf import from_pretrained
from qpack.loaders.hf.sharding import Split
from qpack.loaders.models.header import Header
from qpack.loaders.models.read_hparams import read_hparams
from qpack.loaders.models.tensor_map import match_tensors
from testing import standin
from testing.gpus import cuda_device
from testing.models import random_blocks, write_gguf
from tests.support.files.nvfp4 import IN_NVFP4, in_nvfp4
from tests.support.language_models import (
    FIXTURE,
    IDS,
    logits_of,
    mean_divergence,
    paths_of,
    write_model,
)
from tests.support.llama_cpp import Tiny
from tests.support.tiny_architectures import DENSE_AND_MOE, HYBRIDS, tiny_file
from tests.support.two_ranks import X, continuation, input_gradient, own_projection, torchrun
from tests.support.variations import split_qkv

UNEVEN = {"hidden_size": 192, "num_attention_heads": 6, "num_key_value_heads": 3}
MODELS = {
    "uneven llama": ("llama", UNEVEN | {"attention_bias": True, "mlp_bias": True}),
    "tied qwen2": ("qwen2", {"tie_word_embeddings": True}),
    "qwen3": ("qwen3", {"head_dim": 64}),
    # Its attention output and its MLP are one block wide, so their columns cannot be shared.
    "narrow llama": (
        "llama",
        {"head_dim": 64, "intermediate_size": 256, "attention_bias": True}
        | {"types": {"attn_output": "Q4_K", "ffn_down": "Q6_K"}},
    ),
}
ONE_QKV = {"blk.0.attn_qkv.weight": np.random.default_rng(0).normal(0, 0.1, (256, 128))}
# These hold some matrices twice, or gather where the others need not.
OTHERS = {
    "one key head": ("qwen3", {"num_key_value_heads": 1}),
    "one matrix for Q, K and V": (
        "llama",
        {
            "num_hidden_layers": 1,
            "tensors": {name: values.astype(np.float32) for name, values in ONE_QKV.items()}
            | {f"blk.0.attn_{x}.weight": None for x in "qkv"},
        },
    ),
}
LAYERS = {
    "up": random_blocks("Q8_0", 11008, 256),
    "up_bias": random_blocks("F32", 11008),
    "down": random_blocks("Q4_K", 16, 11008),
    "down_bias": random_blocks("F32", 16),
}


@dataclass
class Run:
    files: dict
    ranks: list


@pytest.fixture(scope="module", params=["cpu", pytest.param("cuda", marks=pytest.mark.kernel)])
def run(request, tmp_path_factory):
    """Over gloo; and on two GPUs, over NCCL, or on the stand-in's two devices over gloo."""
    device = request.param
    if device == "cuda" and not (cuda_device() and torch.cuda.device_count() > 1):
        pytest.skip("needs two GPUs")
    folder, files = tmp_path_factory.mktemp("ranks"), {"fixture": FIXTURE}
    for label, (name, options) in (MODELS | OTHERS).items():
        (folder / label).mkdir()
        files[label] = write_model(folder / label, name, **options).path
    write_gguf(folder / "layers.gguf", LAYERS)
    qpack.convert(FIXTURE, folder / "fixture.qpack", arch="native" if device == "cuda" else "sm_90")
    launcher = ["testing.standin"] * standin.is_installed()
    torchrun("-m", *launcher, "tests.support.two_ranks", folder, device)
    ranks = [torch.load(folder / f"rank{rank}.pt") for rank in range(2)]
    return Run(files, ranks)


def whole(path):
    model, _ = from_pretrained(path, "cpu")
    assert paths_of(model) == {"replayed"}
    return model


def assert_near(found, expected):
    assert found.shape == expected.shape
    assert (found - expected).norm() <= 1e-4 * expected.norm()


@pytest.mark.parametrize("label", [*MODELS, *OTHERS, "fixture"])
def test_two_ranks_compute_what_one_does(run, label):
    model = whole(run.files[label])
    for found in (rank[label] for rank in run.ranks):
        # A part with no blocks has no layout.
        assert found["paths"] - {"raw"} == {"replayed"}
        assert_near(found["logits"], logits_of(model))
        assert_near(found["gradient"], input_gradient(model))
        assert found["tokens"] == continuation(model)
        assert found["outside"].isnan().all()


def test_a_projection_of_a_gathered_matrix_is_whole(run):
    label = "one matrix for Q, K and V"
    assert_near(run.ranks[1][label]["keys"], own_projection(whole(run.files[label])))


# Gemma 4's experts and Granite's shared one are only among the other settings.
SHARED_BY_RANKS = [*DENSE_AND_MOE, "other/gemma4_text", "other/granitemoeshared"]
SCALED = ["llama", "gpt_oss", "gemma4"]


@pytest.fixture(scope="module")
def architectures_on_two_ranks(tmp_path_factory):
    folder = tmp_path_factory.mktemp("architectures")
    for index, name in enumerate(SHARED_BY_RANKS):
        (folder / str(index)).mkdir()
        (folder / str(index) / "model.gguf").symlink_to(Tiny(name).path())
    Tiny("phi3").changed(folder / "phi3 in parts", change=split_qkv)
    for case in SCALED:
        name, pattern = IN_NVFP4[case]
        (folder / f"NVFP4 {case}").mkdir()
        path, _ = in_nvfp4(Tiny(name), tmp_path_factory.mktemp("scaled"), pattern)
        (folder / f"NVFP4 {case}" / "model.gguf").symlink_to(path)
    torchrun("-m", "tests.support.two_ranks", folder, "cpu")
    return [torch.load(folder / f"rank{rank}.pt") for rank in range(2)]


@pytest.mark.parametrize("name", SHARED_BY_RANKS)
def test_two_ranks_share_each_architecture(architectures_on_two_ranks, name):
    model = whole(Tiny(name).path())
    ranks = [rank[str(SHARED_BY_RANKS.index(name))] for rank in architectures_on_two_ranks]
    logits, gradient, tokens = logits_of(model), input_gradient(model), continuation(model)
    for found in ranks:
        assert_near(found["logits"], logits)
        assert_near(found["gradient"], gradient)
        assert found["tokens"] == tokens
    # Routers, biases, latent attention's matrices and a single key head are loaded whole.
    uncut = "gate_inp|bias|attn_[kv]_b" + "|blk.2.attn_k" * (name == "other/gemma4_text")
    for tensor, weight in model.qpack.items():
        if len(weight.shape) > 1 and not re.search(uncut, tensor):
            parts = [torch.Size(rank["shapes"][tensor]).numel() for rank in ranks]
            assert sum(parts) == torch.Size(weight.shape).numel(), tensor


@pytest.mark.parametrize("case", SCALED)
def test_two_ranks_apply_second_scales(architectures_on_two_ranks, tmp_path, case):
    name, pattern = IN_NVFP4[case]
    expanded, _ = from_pretrained(in_nvfp4(Tiny(name), tmp_path, pattern)[1], "cpu")
    for found in (rank[f"NVFP4 {case}"] for rank in architectures_on_two_ranks):
        assert_near(found["logits"], logits_of(expanded))
        assert_near(found["gradient"], input_gradient(expanded))


def test_two_ranks_take_phi_3_s_q_k_and_v_as_three_tensors(architectures_on_two_ranks):
    expected = logits_of(from_pretrained(Tiny("phi3").path("F32"), "cpu")[0])
    for rank in architectures_on_two_ranks:
        assert_near(rank["phi3 in parts"]["logits"], expected)


@pytest.mark.parametrize("label", [*MODELS, "fixture"])
def test_no_part_of_a_matrix_is_held_twice(run, label):
    for name, weight in whole(run.files[label]).qpack.items():
        if len(weight.shape) == 2:
            parts = [torch.Size(rank[label]["shapes"][name]).numel() for rank in run.ranks]
            assert sum(parts) == torch.Size(weight.shape).numel()


def test_parts_are_cut_between_heads_and_blocks(run):
    def shapes(label, tensor):
        return [rank[label]["shapes"][f"blk.0.{tensor}.weight"] for rank in run.ranks]

    assert shapes("uneven llama", "attn_k") == [(64, 192), (32, 192)]
    assert shapes("uneven llama", "attn_output") == [(192, 128), (192, 64)]
    assert shapes("uneven llama", "ffn_down") == [(192, 96), (192, 64)]
    assert shapes("narrow llama", "attn_output") == [(64, 256), (64, 256)]


def test_parallel_linears_share_43_blocks(run):
    up, up_bias, down, down_bias = (torch.from_numpy(b.values.copy()) for b in LAYERS.values())
    x = X.clone().requires_grad_()
    hidden = x @ up.T + up_bias
    y = hidden.tanh() @ down.T + down_bias
    (gradient,) = torch.autograd.grad(y.square().sum(), x)
    assert [rank["layers"]["cols"] // 256 for rank in run.ranks] == [22, 21]
    for found in (rank["layers"] for rank in run.ranks):
        assert found["paths"] == {"replayed"}
        for eager_or_compiled in range(2):
            assert_near(found["outputs"][eager_or_compiled], y)
            assert_near(found["gradients"][eager_or_compiled], gradient)
        assert_near(found["gathered"], hidden)
        for key, logits in {"best": hidden, "best sums": y}.items():
            torch.testing.assert_close(found[key], [logits.argmax(-1), logits.topk(2).indices])
        assert "hold 32 rows of 'down' in all, not 16" in found["unsplit"]


def test_two_ranks_run_the_kernels_on_an_artifact(run):
    if cuda_device() and "kernels" not in run.ranks[0]:
        pytest.skip("the interpreter needs NVRTC 12")
    expected = logits_of(whole(FIXTURE), IDS[:1, :4])
    for found in (rank["kernels"] for rank in run.ranks):
        assert found["paths"] == {"replayed"}
        assert mean_divergence(expected, found["logits"]) < 1e-4


def split(path, rank, ranks):
    hparams = read_hparams(Header.read(path, None))
    return Split(
        hparams, match_tensors(hparams), SimpleNamespace(rank=lambda: rank, size=lambda: ranks)
    )


@pytest.mark.parametrize(
    ("name", "ranks", "message"),
    [("gpt2", 2, "ranks cannot share"), ("qwen2", 3, "2 key and value heads, too few for 3")],
)
def test_what_cannot_be_split_is_refused(tmp_path, name, ranks, message):
    with pytest.raises(qpack.QpackError, match=message):
        split(write_model(tmp_path, name).path, 0, ranks)


@pytest.mark.parametrize("name", HYBRIDS)
def test_a_hybrid_is_refused_by_name(name):
    with pytest.raises(qpack.QpackError, match=r"is a '(lfm|qwen3)\w+', which ranks cannot share"):
        split(tiny_file(name), 0, 2)


def test_ranks_that_outnumber_the_key_heads_hold_the_one_that_their_queries_use(tmp_path):
    path = write_model(tmp_path).path
    for rank in range(4):
        shards = dict(one for own in split(path, rank, 4).sources.values() for one in own.slices)
        assert shards["blk.0.attn_q.weight"].span(128) == range(32 * rank, 32 * rank + 32)
        assert shards["blk.0.attn_v.weight"].span(64) == range(rank // 2 * 32, rank // 2 * 32 + 32)
