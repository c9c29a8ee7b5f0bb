"""qpack beside a program's other CUDA work: its streams, its captures and its other GPUs."""

import gc
import subprocess
import sys
import threading
import warnings
import weakref
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from types import SimpleNamespace

import numpy as np
import pytest
import torch

import qpack
from qpack.hf import from_pretrained
from qpack.loaders.gpu.loading.weight_memory import WeightMemory
from qpack.loaders.gpu.self_tests.results import self_tests
from qpack.torch import Linear
from testing import standin
from testing.models import random_blocks
from testing.products import (
    EXACT,
    activations,
    make_artifact,
    relative_error,
    same_bits,
    true_product,
)
from tests.support.commands import ROOT
from tests.support.language_models import FIXTURE

pytestmark = pytest.mark.standin
BLOCKS, X = random_blocks("Q4_K", 64, 256), activations(2, 256)


@pytest.fixture
def path(tmp_path):
    return make_artifact(tmp_path, {"w": BLOCKS})


@pytest.fixture(params=["torch's memory", "the driver's memory"])
def allocator(request, monkeypatch):
    if "driver" in request.param:
        monkeypatch.setattr("qpack.loaders.gpu.runtime.cupy_device._torch_with_cuda", lambda: None)


@pytest.fixture
def nothing_checked(gpu, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    self_tests.cache_clear()
    gpu.device._functions.clear()
    yield
    self_tests.cache_clear()


def is_right(y):
    return relative_error(np.array(y.tolist()), true_product(X, BLOCKS.values)) < EXACT


@pytest.mark.usefixtures("allocator")
@pytest.mark.parametrize("ending", ["dropped", "closed"])
@pytest.mark.parametrize("library", ["torch", "cupy"])
def test_weights_outlast_the_work_on_a_side_stream(gpu, path, tmp_path, ending, library):
    model = gpu.load(path)
    if library == "torch":
        x, side = torch.from_numpy(X).cuda(), torch.cuda.Stream()
        with torch.cuda.stream(side):
            y, blocks = model["w"].matmul(x, dtype="float32"), None
    else:
        x = gpu.put(X)
        gpu.xp.cuda.get_current_stream().synchronize()
        # This stream is destroyed with its work still queued.
        with gpu.xp.cuda.Stream(non_blocking=True):
            y, blocks = model["w"].matmul(x, dtype="float32"), model["w"].raw_blocks()
    if ending == "closed":
        model.close()
    del model
    gc.collect()
    (tmp_path / "other").mkdir()
    other = gpu.load(
        make_artifact(tmp_path / "other", {"w": random_blocks("Q4_K", 64, 256, seed=1)})
    )
    zeros = [torch.zeros(BLOCKS.data.nbytes, dtype=torch.uint8, device="cuda") for _ in range(8)]
    assert not any(map(torch.any, zeros)) and other["w"].path == "packed"
    torch.cuda.synchronize()
    assert is_right(y) and (blocks is None or same_bits(blocks.get(), BLOCKS.data))


def captured(library, cupy, call, stream=None):
    """A graph of `call(x)`, a function that replays it, and its result."""
    if library == "torch":
        x, graph = torch.from_numpy(X).cuda(), torch.cuda.CUDAGraph()
        call(x)
        with torch.cuda.graph(graph):
            y = call(x)
        return SimpleNamespace(replay=graph.replay, x=x, y=y)
    with stream or cupy.cuda.Stream() as stream:
        x = cupy.asarray(X)
        call(x)
        stream.begin_capture(cupy.cuda.runtime.streamCaptureModeGlobal)
        y = call(x)
        return SimpleNamespace(replay=stream.end_capture().launch, x=x, y=y)


@pytest.fixture
def frees(monkeypatch):
    """An event for each load, which is set once its weights have been freed."""
    events, start = [], WeightMemory.__init__

    def watched(memory, *arguments):
        start(memory, *arguments)
        events.append(threading.Event())
        memory._held.callback(events[-1].set)

    monkeypatch.setattr(WeightMemory, "__init__", watched)
    return events


@pytest.mark.usefixtures("allocator")
@pytest.mark.parametrize("ending", ["dropped", "closed", "offloaded"])
@pytest.mark.parametrize("library", ["torch", "cupy"])
def test_weights_last_as_long_as_a_graph_that_reads_them(gpu, path, frees, ending, library):
    with warnings.catch_warnings(action="ignore", category=qpack.FallbackWarning):
        models = [gpu.load(path, gpu_memory=1 if ending == "offloaded" else None), gpu.load(path)]
    graph = captured(library, gpu.xp, lambda x: models[0]["w"].matmul(x, dtype="float32"))
    if ending != "dropped":
        models[0].close()
    models.clear()
    gc.collect()
    assert [freed.is_set() for freed in frees] == [False, True]
    zeros = [torch.zeros(BLOCKS.data.nbytes, dtype=torch.uint8, device="cuda") for _ in range(8)]
    assert not any(map(torch.any, zeros))
    graph.replay()
    del graph.replay
    assert not frees[0].is_set(), "the replay is still queued"
    torch.cuda.synchronize()
    assert is_right(graph.y) and frees[0].wait(60)


def test_a_graph_of_modules_or_experts_keeps_its_weights_too(gpu, tmp_path, frees):
    path = make_artifact(tmp_path, {"w": BLOCKS, "experts": random_blocks("Q4_K", 2, 32, 256)})
    models, ids = [gpu.load(path), gpu.load(path)], torch.tensor([[1], [0]], device="cuda")
    graphs = [
        captured("torch", None, Linear(models[0]["w"])),
        captured("torch", None, lambda x: models[1]["experts"].matmul(x, experts=ids)),
    ]
    for model, graph, freed in zip(models, graphs, frees, strict=True):
        graph.replay()
        expected = graph.y.tolist()
        model.close()
        graph.y.zero_()
        graph.replay()
        assert graph.y.tolist() == expected and not freed.is_set()


def test_closing_after_the_last_graph_frees_at_once(gpu, path, frees):
    with gpu.load(path) as model:
        captured("torch", None, model["w"].matmul)
    assert frees[0].is_set()


def test_each_cupy_graph_has_one_scratch_buffer_of_its_own_while_it_lives(gpu, path, monkeypatch):
    from qpack.loaders.gpu.runtime.cupy_arrays import CupyArrays

    weight, stream = gpu.load(path)["w"], gpu.xp.cuda.Stream()
    buffers, scratch = [], CupyArrays.scratch

    def watched(arrays, nbytes):
        buffer = scratch(arrays, nbytes)
        if stream.is_capturing():
            buffers.append((buffer.data.ptr, weakref.ref(buffer)))
        return buffer

    def two_products(x):
        return [weight.matmul(wide) for _ in range(2)]

    monkeypatch.setattr(CupyArrays, "scratch", watched)
    wide = gpu.put(np.tile(X, (40, 1)).astype(np.float32))
    graphs = [captured("cupy", gpu.xp, two_products, stream) for _ in range(2)]
    first, again, second, _ = (address for address, _ in buffers)
    assert first == again != second
    del graphs[0]
    graphs.append(captured("cupy", gpu.xp, two_products, stream))
    assert [buffer() is not None for _, buffer in buffers[::2]] == [False, True, True]
    for graph in graphs:
        graph.replay()
        assert is_right(graph.y[1][-2:])


@contextmanager
def capturing(library, cupy):
    """On this thread, in the mode that forbids most to the others. Then replays the graph."""
    if library == "torch":
        graph, count = torch.cuda.CUDAGraph(), torch.zeros(1, device="cuda")
        with torch.cuda.graph(graph):
            count += 1
            yield
            count += 1
        graph.replay()
    else:
        count = cupy.zeros(1) + 0
        with cupy.cuda.Stream() as stream:
            count += 0
            stream.begin_capture(cupy.cuda.runtime.streamCaptureModeGlobal)
            count += 1
            try:
                yield
                count += 1
            finally:
                graph = stream.end_capture()
        graph.launch()
    assert count.item() == 2


@pytest.mark.usefixtures("allocator", "nothing_checked")
@pytest.mark.parametrize("library", ["torch", "cupy"])
def test_loading_and_closing_while_another_thread_captures(gpu, path, library):
    used, dropped = gpu.load(path), [gpu.load(path)]
    assert is_right(used["w"].matmul(gpu.put(X), dtype="float32"))

    def meanwhile():
        used.close()
        dropped.clear()
        gc.collect()
        qpack.load(path).close()
        return qpack.load(path.with_suffix(".gguf"), arch="sm_70")

    with capturing(library, gpu.xp), ThreadPoolExecutor(1) as pool:
        model = pool.submit(meanwhile).result()
    assert is_right(model["w"].matmul(gpu.put(X), dtype="float32"))


def test_from_pretrained_while_another_thread_captures(gpu):
    with capturing("torch", None), ThreadPoolExecutor(1) as pool:
        model, _ = pool.submit(from_pretrained, FIXTURE).result()
    assert model.device.type == "cuda"


@pytest.mark.usefixtures("allocator", "nothing_checked")
def test_a_first_use_and_a_dropped_model_inside_a_capture(gpu, path):
    weight, dropped = gpu.load(path)["w"], [gpu.load(path)]
    x, graph = torch.from_numpy(np.tile(X, (6, 1))).cuda(), torch.cuda.CUDAGraph()
    gpu.checked.clear()
    with torch.cuda.graph(graph):
        y = weight.matmul(x, dtype="float32")
        dropped.clear()
        gc.collect()
    assert set() < set(gpu.launched) <= set(gpu.checked)
    gpu.checked.clear()
    graph.replay()
    assert is_right(y[-2:]) and not gpu.checked


@pytest.mark.usefixtures("nothing_checked")
def test_nothing_waits_for_the_program_s_other_streams(gpu, path):
    device, side = standin.machine.gpus[0], torch.cuda.Stream()
    gc.collect()
    with torch.cuda.stream(side):
        busy = torch.ones(1, device="cuda")
    waits = device.full_waits
    with gpu.load(path) as weights:
        weights["w"].raw_blocks().get()
    with qpack.LLM(FIXTURE, "cuda") as llm:
        assert len(llm.generate([1, 2], 3).tokens) == 3
    assert device.full_waits == waits
    assert standin.machine.stream(side.cuda_stream).pending and busy.numel()


ON_THE_SECOND_GPU = """
import gc, sys, threading
from testing import standin
with_torch = sys.argv[2] == "torch"
standin.install(with_torch)
import cupy, numpy, qpack

def use():
    model = qpack.load(sys.argv[1], "cuda:1")
    weight = model["blk.0.attn_q.weight"]
    dtype = sys.modules["torch"].float16 if with_torch else "float16"
    for ids in ([1, 2], [3] * 70):
        x = model["token_embd.weight"].rows(ids, dtype)
        y = weight.matmul(x), weight.argmax(x), weight.topk(x, 2), weight.raw_blocks()
    return model

use().close()
thread = threading.Thread(target=use)
thread.start()
thread.join()
gc.collect()
if with_torch:
    from tests.support.commands import run
    run("generate", sys.argv[1], "-p", "Once", "-n2", "--device", "cuda:1")
contexts = [gpu.has_context for gpu in standin.machine.gpus]
print(contexts, qpack.load(sys.argv[1]).device, standin.machine.complaints)
"""


@pytest.mark.parametrize("library", ["cupy", "torch"])
def test_the_second_gpu_leaves_the_first_alone_and_current(library):
    command = [sys.executable, "-c", ON_THE_SECOND_GPU, FIXTURE, library]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert done.stdout.splitlines()[-1:] == ["[False, True] cuda:0 []"], done.stderr


def test_two_gpus_at_once(path):
    models = [qpack.load(path, f"cuda:{index}") for index in (0, 1)]
    for model in models:
        assert is_right(model["w"].matmul(torch.from_numpy(X).to(model.device), dtype="float32"))
    with pytest.raises(qpack.QpackError, match="must be a torch tensor on cuda:1"):
        models[1]["w"].matmul(torch.from_numpy(X).cuda(0))
    with pytest.raises(qpack.QpackError, match="no cuda:3; this machine has 2"):
        qpack.load(path, "cuda:3")


@pytest.mark.parametrize("missing", ["nvrtc", "cudart", "cublas", "headers"])
def test_a_missing_part_of_the_toolkit_names_its_install(gpu, path, monkeypatch, missing):
    from cuda import pathfinder

    from qpack.loaders.gpu.runtime import cublas, cupy_device, libraries

    def load(name):
        if name == missing:
            raise pathfinder.DynamicLibNotFoundError(name)
        return found(name)

    found = pathfinder.load_nvidia_dynamic_lib
    monkeypatch.setattr(pathfinder, "load_nvidia_dynamic_lib", load)
    if missing == "headers":
        monkeypatch.setattr(pathfinder, "find_nvidia_header_directory", lambda name: None)
    for cached in (libraries.library, cublas._library):
        cached.cache_clear()
    monkeypatch.setattr(
        "qpack.loaders.gpu.discovery.open_gpu", lambda _: cupy_device._device_at.__wrapped__(0)
    )
    with pytest.raises(qpack.QpackError, match=r"cannot find.*pip install 'cupy-cuda13x\[ctk\]"):
        qpack.load(path)["w"].matmul(gpu.put(activations(260, 256)))


def test_a_kernel_that_nvrtc_refuses_is_a_fault_and_no_crash(gpu):
    from dataclasses import replace

    from qpack.loaders.gpu.catalog import TOP_K

    gpu.device._functions.pop("top_k", None)
    fault = self_tests.__wrapped__(gpu.device).run(replace(TOP_K, entry="nonsense"))
    assert fault.startswith("cannot compile top_k for sm_90")
