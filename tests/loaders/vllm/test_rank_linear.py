"""A rank's modules on the kernels, with what vLLM's CUDA graphs and memory profile need of them."""

import numpy as np
import pytest
import torch

import qpack
from qpack.loaders.core.parts import Cut, Slice
from qpack.loaders.gpu.matmul.gemm import workspace_bytes
from qpack.loaders.hf.parameters import Parameters
from qpack.loaders.models.header import Header
from qpack.loaders.models.read_hparams import read_hparams
from qpack.loaders.models.tensor_map import Source, match_tensors
from qpack.loaders.vllm.rank_linear import RankLinear, as_ranges, in_file
from testing.gpus import cuda_device
from .models import HEAD_SIZE, INNER, MODELS, WIDTH, write

pytestmark = pytest.mark.torch

QKV, DOWN = "blk.0.attn_qkv.weight", "blk.0.ffn_down.weight"
# The second of two ranks: its queries, keys and values, and columns that start inside a block.
ROWS, COLS = [range(64, 128), range(160, 192), range(224, 256)], range(INNER // 2, INNER)
needs_cuda = pytest.mark.skipif(
    not (cuda_device() and torch.cuda.is_available()), reason="needs CUDA: see `make test-cuda`"
)


@pytest.fixture
def path(tmp_path):
    return write(tmp_path / "model.gguf", **MODELS["one matrix for attention, and a linear rope"])


def second_rank(path):
    """The end of one layer and the start of the next. Gives the loaded model too."""
    header, layer = Header.read(path, None), "model.layers.0"
    qkv, down = f"{layer}.self_attn.qkv_proj.weight", f"{layer}.mlp.down_proj.weight"
    halves = match_tensors(read_hparams(header))[f"{layer}.self_attn.q_proj.weight"].order
    places = np.concatenate([in_file(halves, 192), np.arange(192, 256)])
    ranges, order = as_ranges(places[np.concatenate(ROWS)])
    assert ranges == ROWS
    sources = {}
    sources[qkv] = Source(tuple(Slice(QKV, Cut("rows", wanted=some)) for some in ROWS), "matrix")
    sources[down] = Source((Slice(DOWN, Cut("cols", wanted=COLS)),), "matrix")
    parameters = Parameters(header, sources, "cuda")
    bias = torch.linspace(-1, 1, 256)[[row for some in ROWS for row in some]]
    first, second = (parameters.take_matrix([name], torch.float16) for name in (down, qkv))
    device = parameters.loaded.device
    order, bias = torch.tensor(order, device=device), bias.half().to(device)
    layers = (
        RankLinear(first, COLS, WIDTH),
        RankLinear(second._replace(bias=bias), range(WIDTH), 128, order),
    )
    return torch.nn.Sequential(*layers), parameters.loaded


def assert_is_right(y, x, path):
    with qpack.load(path, "cpu") as whole:
        down, qkv = (whole[name].dequantize(torch.float32) for name in (DOWN, QKV))
    full = x.cpu().float() @ down[:, COLS.start :].T @ qkv.T + torch.linspace(-1, 1, 256)
    q, k, v = (full[:, some.start : some.stop] for some in ROWS)
    heads = torch.cat([q, k], -1).split(HEAD_SIZE, -1)
    expected = torch.cat([*(head[:, half::2] for head in heads for half in (0, 1)), v], -1)
    torch.testing.assert_close(y.cpu().float(), expected, rtol=0, atol=0.02)


def test_a_ranks_part_on_the_kernels(gpu, path):
    layers, _ = second_rank(path)
    x = torch.randn(3, len(COLS)).half().to(gpu.torch_device)
    gpu.launched.clear()
    assert_is_right(layers(x), x, path)
    assert len(gpu.launched) == 2


@needs_cuda
def test_in_a_cuda_graph(gpu, path):
    (layers, _), graph, side = second_rank(path), torch.cuda.CUDAGraph(), torch.cuda.Stream()
    x = torch.zeros(4, len(COLS), dtype=torch.float16, device="cuda")
    side.wait_stream(torch.cuda.current_stream())
    with torch.inference_mode(), torch.cuda.stream(side):
        layers(x)
    with torch.inference_mode(), torch.cuda.graph(graph, stream=side):
        y = layers(x)
    x.copy_(torch.randn(x.shape))
    gpu.launched.clear()
    graph.replay()
    assert_is_right(y, x, path)
    assert not gpu.launched


@needs_cuda
def test_torchs_allocator_counts_the_weights_and_a_prefills_scratch(gpu, path):
    before = torch.cuda.memory_allocated()
    layers, model = second_rank(path)
    loaded = torch.cuda.memory_allocated()
    assert loaded - before >= model.report.nbytes > 0
    torch.cuda.reset_peak_memory_stats()
    layers(torch.zeros(1024, len(COLS), dtype=torch.float16, device="cuda"))
    assert torch.cuda.max_memory_allocated() - loaded >= workspace_bytes(gpu.device.arch)
