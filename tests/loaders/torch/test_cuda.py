"""What takes CUDA to show, or its stand-in: graphs, compiled code and the order of streams."""

import pytest
import torch

import qpack
from qpack.hf import from_pretrained
from qpack.torch import Embedding, Linear
from testing.gpus import real_gpu
from tests.support.language_models import (
    FIXTURE,
    logits_of,
    mean_divergence,
    paths_of,
)


@pytest.fixture(autouse=True)
def only_with_cuda(gpu):
    if not (gpu.is_cuda and torch.cuda.is_available()):
        pytest.skip("needs CUDA: see `make test-cuda`")


@pytest.fixture
def layers(gpu):
    with gpu.load(FIXTURE) as weights:
        table, down = weights["token_embd.weight"], weights["blk.0.attn_q.weight"]
        assert {table.path, down.path} == {"replayed"}
        yield torch.nn.Sequential(Embedding(table, torch.float16), Linear(down), Linear(table))


def served(path):
    model, tokenizer = from_pretrained(path, "cuda")
    assert paths_of(model) == {"replayed"}
    return model, tokenizer


def random_ids(count):
    return torch.randint(384, (count,), device="cuda")


@pytest.mark.parametrize("batch", [1, 16, 300])
def test_a_cuda_graph_replays_the_modules(gpu, layers, batch):
    ids, graph, side = random_ids(batch), torch.cuda.CUDAGraph(), torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        layers(ids)
    with torch.cuda.graph(graph, stream=side):
        logits = layers(ids)
    for _ in range(3):
        ids.copy_(random_ids(batch))
        gpu.launched.clear()
        graph.replay()
        assert not gpu.launched
        torch.testing.assert_close(logits, layers(ids))


def test_launches_wait_for_earlier_work_on_the_current_stream(layers):
    ids, late, side = random_ids(4), random_ids(4), torch.cuda.Stream()
    expected, busy = layers(late), torch.eye(8192 if real_gpu() else 1, device="cuda")
    torch.cuda.synchronize()
    with torch.cuda.stream(side):
        for _ in range(20):
            busy = busy @ busy
        ids.copy_(late)
        found = layers(ids)
    side.synchronize()
    assert torch.equal(found, expected)


def test_memory_comes_from_torchs_allocator_and_goes_back():
    before = torch.cuda.memory_allocated()
    with qpack.load(FIXTURE, "cuda") as weights:
        assert weights["token_embd.weight"].path == "replayed"
        assert torch.cuda.memory_allocated() - before >= weights.report.nbytes
    assert torch.cuda.memory_allocated() <= before


@pytest.mark.parametrize("mode", ["default", "reduce-overhead"])
def test_inductor_compiles_the_modules(layers, mode):
    torch.compiler.reset()
    compiled = torch.compile(layers, fullgraph=True, mode=mode)
    for _ in range(4):
        ids = random_ids(4)
        assert torch.equal(compiled(ids), layers(ids))


@pytest.mark.skipif(not real_gpu(), reason="Triton makes machine code, which needs a GPU")
def test_inductor_compiles_the_model():
    model, _ = served(FIXTURE)
    torch.compiler.reset()
    compiled = torch.compile(model, fullgraph=True)
    assert mean_divergence(logits_of(model), logits_of(compiled)) < 1e-4
