from dataclasses import dataclass

import pytest
import torch

import qpack
from qpack.hf import from_pretrained
from qpack.loaders.hf.header import Header
from qpack.loaders.hf.pretrained import read_config
from qpack.loaders.hf.sharding import plan_shards
from tests import standin
from tests.support.gpus import cuda_device
from tests.support.language_models import (
    FIXTURE,
    IDS,
    logits_of,
    mean_divergence,
    paths_of,
    write_model,
)
from tests.support.models import random_blocks, write_gguf
from tests.support.two_ranks import X, continuation, input_gradient, torchrun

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
    path: str


@pytest.fixture(scope="module", params=["cpu", pytest.param("cuda", marks=pytest.mark.kernel)])
def run(request, tmp_path_factory):
    """Over gloo; and on two GPUs, over NCCL, or on the stand-in's two devices over gloo."""
    device = request.param
    if device == "cuda" and not (cuda_device() and torch.cuda.device_count() > 1):
        pytest.skip("needs two GPUs")
    folder, files = tmp_path_factory.mktemp("ranks"), {"fixture": FIXTURE}
    for label, (name, options) in MODELS.items():
        (folder / label).mkdir()
        files[label] = write_model(folder / label, name, **options).path
    write_gguf(folder / "layers.gguf", LAYERS)
    qpack.convert(FIXTURE, folder / "fixture.qpack", arch="native" if device == "cuda" else "sm_90")
    launcher = ["tests.standin"] * standin.is_installed()
    torchrun("-m", *launcher, "tests.support.two_ranks", folder, device)
    ranks = [torch.load(folder / f"rank{rank}.pt") for rank in range(2)]
    return Run(files, ranks, "raw" if device == "cpu" else "replayed")


def whole(path):
    model, _ = from_pretrained(path, "cpu")
    assert paths_of(model) == {"raw"}
    return model


def assert_near(found, expected):
    assert found.shape == expected.shape
    assert (found - expected).norm() <= 1e-4 * expected.norm()


@pytest.mark.parametrize("label", [*MODELS, "fixture"])
def test_two_ranks_compute_what_one_does(run, label):
    model = whole(run.files[label])
    for found in (rank[label] for rank in run.ranks):
        # A part with no blocks has no layout.
        assert found["paths"] - {"raw"} == {run.path} - {"raw"}
        assert_near(found["logits"], logits_of(model))
        assert_near(found["gradient"], input_gradient(model))
        assert found["tokens"] == continuation(model)
        assert found["outside"].isnan().all()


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
        assert found["paths"] == {run.path}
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


@pytest.mark.parametrize(
    ("name", "ranks", "message"),
    [("gpt2", 2, "ranks cannot share"), ("qwen2", 3, "2 key and value heads, too few for 3")],
)
def test_what_cannot_be_split_is_refused(tmp_path, name, ranks, message):
    header = Header.read(write_model(tmp_path, name).path, None)
    with pytest.raises(qpack.QpackError, match=message):
        plan_shards(header, read_config(header), {}, 0, ranks)
