"""What takes CUDA to show, or its stand-in: graphs, compiled code and the order of streams."""

import pytest
import torch

import qpack
from qpack.hf import from_pretrained
from qpack.loaders.decoding.greedy import GreedyDecoder
from qpack.torch import Embedding, Linear
from tests.support.gpus import real_gpu
from tests.support.language_models import (
    FIXTURE,
    IDS,
    PROMPT,
    RECITED,
    logits_of,
    mean_divergence,
    paths_of,
    write_model,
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


@pytest.mark.parametrize("batch", [1, 16, 200])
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


def test_the_decoder_launches_nothing_from_python_after_the_prompt(gpu):
    model, tokenizer = served(FIXTURE)
    decoder = GreedyDecoder(model, 64)
    for _ in range(2):
        steps = decoder.generate(tokenizer.encode(PROMPT), 40, {tokenizer.eos_token_id})
        first = next(steps)
        gpu.launched.clear()
        assert tokenizer.decode([first, *steps], skip_special_tokens=True) == RECITED
        assert decoder.replays_graph and not gpu.launched


@pytest.mark.parametrize("name", ["llama", "qwen2", "qwen3", "gpt2"])
def test_each_architectures_graph_gives_what_its_steps_do(tmp_path, name):
    model, _ = served(write_model(tmp_path, name, types={"attn_output": "F16"}).path)
    decoder, prompt = GreedyDecoder(model, 40), IDS[0, :7].tolist()
    replayed = list(decoder.generate(prompt, 12))
    decoder._graph.replay = decoder.step
    assert replayed == list(decoder.generate(prompt, 12))
