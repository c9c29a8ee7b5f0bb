"""Whole models that are larger than the GPU, and the forecast of their memory."""

import gc
import re

import pytest

import qpack
from qpack.format_spec.base.errors import DeviceError, FallbackWarning
from qpack.format_spec.store import Store
from qpack.loaders.decoding.gpu_budget import fit_on_gpu
from qpack.loaders.decoding.model_file import ModelFile
from qpack.loaders.engine import forecast
from qpack.loaders.engine.engine import Feed
from qpack.loaders.gpu.self_tests.results import SelfTests
from qpack.loaders.models.header import Header
from qpack.loaders.models.read_hparams import read_hparams
from qpack.loaders.vllm.server_sizes import ServerSizes
from testing import outlines, standin
from testing.engines import open_engine
from tests.support.commands import run, run_json
from tests.support.language_models import FIXTURE, PROMPT, RECITED
from tests.support.tiny_architectures import tiny_file


@pytest.fixture
def free_memory(gpu, monkeypatch):
    """Sets what the GPU says is free to what a run of `tokens` needs, less `short` bytes."""

    def leave(path, tokens, short):
        with Store(path) as store:
            needed = forecast.Forecast.of(store, gpu.device.arch).total_bytes(tokens)
        monkeypatch.setattr(gpu.device, "free_bytes", lambda: needed - short)

    return leave


def test_generate_offloads_only_what_does_not_fit_and_says_so(free_memory):
    path = tiny_file("qwen3_moe", "Q4_K_M")
    words = ("generate", path, "-p", "Hello", "-n", 4, "--device", "cuda")
    tokens = len(run_json(*words)["prompt_tokens"]) + 4
    free_memory(path, tokens, 0)
    whole = run_json(*words)
    assert (whole["host_bytes"], whole["hit_rate"]) == (0, None)
    free_memory(path, tokens, path.stat().st_size // 3)
    found = run_json(*words)
    assert found["tokens"] == whole["tokens"] and found["host_bytes"] > 0 and found["hit_rate"] > 0
    said = run(*words).stderr
    assert re.search(
        r"memory  .* on the GPU, .* in host memory, and \d+% of the experts cached", said
    )
    assert re.search(r"experts \d+% hit rate", said)


def test_a_draft_model_takes_its_share_of_the_gpu(gpu, free_memory):
    path = tiny_file("qwen3_moe", "Q4_K_M")
    free_memory(path, 20, 0)

    def limit_with(draft):
        options = {"dtype": None, "gpu_memory": None, "draft": draft}
        return fit_on_gpu(ModelFile(path), gpu.device, options, 20, False, False)[0]

    assert limit_with("auto") is None and limit_with(tiny_file("llama", "Q4_K_M")) is not None


def test_gpu_memory_overrides_what_is_free(gpu):
    words = ("generate", FIXTURE, "-p", PROMPT, "-n", 3, "--device", "cuda", "--gpu-memory")
    result = run(*words, "1KiB")
    assert (PROMPT + RECITED).startswith(result.stdout.strip()) and len(result.stdout) > len(
        PROMPT
    ) + 1
    assert "cross the bus at every token" in result.stderr
    assert "'lots' is not a size" in run(*words, "lots", status=2).stderr


def test_chat_shortens_its_context_before_it_offloads(free_memory, tmp_path, monkeypatch):
    monkeypatch.setattr("qpack.loaders.decoding.gpu_budget.USUAL_CONTEXT", 16)
    # The load's buffers would hide so small a KV cache.
    monkeypatch.setattr(forecast.Forecast, "loading_bytes", 0)
    (template := tmp_path / "template").write_text("{{ messages[-1].content }}")
    words = ("chat", FIXTURE, "-p", "My", "-n", 2, "--device", "cuda", "--chat-template", template)
    free_memory(FIXTURE, 40, 0)
    said = run(*words).stderr
    assert "context 40 tokens" in said and "host memory" not in said
    assert "in host memory" in run(*words, "--context", 41).stderr


def test_a_gpu_that_shares_the_host_s_memory_keeps_all_weights(
    gpu, free_memory, monkeypatch, tmp_path
):
    monkeypatch.setattr("qpack.loaders.decoding.gpu_budget.USUAL_CONTEXT", 16)
    monkeypatch.setattr(forecast.Forecast, "loading_bytes", 0)
    monkeypatch.setattr(gpu.device, "shares_host_memory", True)
    (template := tmp_path / "template").write_text("{{ messages[-1].content }}")
    words = ("chat", FIXTURE, "-p", "My", "-n", 2, "--device", "cuda", "--chat-template", template)
    free_memory(FIXTURE, 40, 0)
    assert "host memory" not in run(*words, "--context", 41).stderr
    assert "context 40 tokens" in run(*words, "--gpu-memory", "1KiB").stderr


@pytest.fixture
def cannot_pin(gpu, monkeypatch):
    def refuse(memory):
        raise DeviceError("cudaErrorMemoryAllocation")

    monkeypatch.setattr(gpu.device, "map_host", refuse)


def test_a_command_that_cannot_pin_runs_on_the_cpu_unless_told_otherwise(cannot_pin, free_memory):
    words = ("generate", FIXTURE, "-p", PROMPT, "-n", 3)
    free_memory(FIXTURE, 8, FIXTURE.stat().st_size // 2)
    result = run(*words)
    assert re.search("using the CPU, since .*cannot be pinned", " ".join(result.stderr.split()))
    assert result.stdout == run(*words, "--device", "cpu").stdout
    assert "cannot be pinned" in run(*words, "--device", "cuda", status=2).stderr


@pytest.mark.filterwarnings("ignore:.*cross the bus at every token")
def test_an_llm_that_cannot_pin_runs_on_the_cpu(cannot_pin):
    with pytest.warns(FallbackWarning, match="using the CPU, since .*cannot be pinned"):
        llm = qpack.LLM(FIXTURE, gpu_memory=0)
    with llm:
        assert llm.report.device == "cpu"
        text = llm.generate(PROMPT, 3).text
    assert text and RECITED.startswith(text)


def test_a_server_s_cache_has_a_block_of_recurrent_states_for_each_sequence(tmp_path):
    path = outlines.write_outline(tmp_path, outlines.QWEN3_6_35B)
    sizes = ServerSizes(read_hparams(Header.read(str(path), None)))
    state = 4 * 32 * 128**2 + 2 * 8192 * 4
    assert sizes.cache_bytes(4096, 2048, 256) == 256 * 10 * state
    assert sizes.cache_bytes(4096, 2048, 1) == 30 * state + 10 * 4096 * 2 * 2 * 256 * 2


FEW_LAYERS = {
    "GPT_OSS_20B": {"block_count": 2},
    "GEMMA3_27B": {"block_count": 2},
    "QWEN3_6_35B": {"block_count": 4},
    "QWEN3_30B": {"block_count": 2},
    "QWEN4_35B": {"block_count": 4},
    "INKLING2_MINI": {"block_count": 2, "attn_res.block_size": 1, "loop.start": 1, "loop.end": 2},
}


@pytest.mark.standin
@pytest.mark.parametrize("name", FEW_LAYERS)
def test_the_forecast_is_just_over_the_measured_peak(gpu, tmp_path, monkeypatch, name):
    layers = FEW_LAYERS[name]
    context = 400
    path = outlines.write_outline(tmp_path, outlines.shrunk(getattr(outlines, name), **layers))
    said = run_json("check", path, "--arch", "sm_90", "--context", context)
    # Memory then comes straight from CUDA, as it does for the commands.
    monkeypatch.setattr("qpack.loaders.gpu.runtime.cupy_device._torch_with_cuda", lambda: None)
    # What the kernels compute has no bearing on memory, and would take minutes.
    monkeypatch.setattr(gpu.device, "launch", lambda *_: None)
    monkeypatch.setattr(gpu.device, "gemm", lambda *_: None)
    monkeypatch.setattr(SelfTests, "fault", lambda *_: None)
    gc.collect()
    heap = standin.machine.gpus[0].heap
    before = heap.peak = heap.used
    with open_engine(path, context, device="cuda") as engine:
        sequence = engine.new_sequence()
        engine.logits([Feed(sequence, [1] * (context - 3))])
        list(engine.greedy_choices(sequence, 1, 3))
    peak = heap.peak - before
    assert peak <= said["total_gpu_bytes"] - said["cuda_bytes"] <= 1.5 * peak
