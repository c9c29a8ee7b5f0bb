"""What takes CUDA to show, or its stand-in: graphs, compiled code and the order of streams."""

import pytest
import torch

import qpack
from qpack.bench.whole_model import opened, write_seed_model
from qpack.hf import from_pretrained
from qpack.loaders.decoding.sampling import Sampling
from qpack.loaders.decoding.torch_steps import kv_cache
from qpack.loaders.decoding.torch_steps.decoder import Decoder
from qpack.torch import Embedding, Linear
from tests.standin.machine import machine
from tests.support.gpus import cuda_device, real_gpu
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
from tools.counts.launches import small_llama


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


def test_the_decoder_launches_nothing_from_python_after_the_prompt(gpu):
    model, tokenizer = served(FIXTURE)
    decoder = Decoder(model, 64)
    for _ in range(2):
        steps = decoder.generate(tokenizer.encode(PROMPT), 40, {tokenizer.eos_token_id})
        first = next(steps)
        gpu.launched.clear()
        assert tokenizer.decode([first, *steps], skip_special_tokens=True) == RECITED
        assert decoder.replays_graph and not gpu.launched


@pytest.mark.parametrize("name", ["llama", "qwen2", "qwen3", "gpt2"])
def test_each_architectures_graph_gives_what_its_steps_do(tmp_path, name):
    model, _ = served(write_model(tmp_path, name, types={"attn_output": "F16"}).path)
    decoder, prompt = Decoder(model, 40), IDS[0, :7].tolist()
    replayed = list(decoder.generate(prompt, 12))
    decoder._graph.replay = decoder.step
    assert replayed == list(decoder.generate(prompt, 12))


def test_sampling_is_in_the_graph_and_the_host_is_a_step_ahead(tmp_path, monkeypatch):
    monkeypatch.setattr(kv_cache, "_LEAST_GROWTH", 16)
    path, prompt = write_model(tmp_path, num_hidden_layers=1).path, IDS[0, :13].tolist()
    sampling = Sampling(1.5, top_k=50, top_p=0.9, min_p=0.01, seed=3)
    decoder = Decoder(served(path)[0], 40, sampling)
    steps = decoder.generate(prompt, 8)
    first = next(steps)
    assert decoder.replays_graph and int(decoder._step.position) == len(prompt) + 1
    # The cache grows on the way, so the step is captured again.
    tokens, decoder._capture = [first, *steps], lambda: None
    assert tokens == list(decoder.generate(prompt, 8)) and not decoder.replays_graph


@pytest.mark.skipif(real_gpu(), reason="counts the stand-in's nodes")
def test_a_layer_adds_seven_nodes_to_the_graph(tmp_path, monkeypatch):
    nodes, end = [], torch.cuda.CUDAGraph.capture_end

    def captured():
        capture = machine.stream(torch.cuda.current_stream().cuda_stream).capture
        return capture.nodes if capture else []

    monkeypatch.setattr(
        torch.cuda.CUDAGraph,
        "capture_end",
        lambda graph: (nodes.append(len(captured())), end(graph)),
    )
    for layers in (1, 2):
        path = write_seed_model(tmp_path, small_llama(layers), whole=True)
        with opened(path, cuda_device()) as model:
            Decoder(model, 16).generate([1], 1)
    assert nodes[1] - nodes[0] == 7
