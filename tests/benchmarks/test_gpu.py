"""`python -m benchmarks.gpu`, on a clock that reports made-up times."""

import contextlib
import json
import math
import sys
from functools import partial

import msgspec
import pytest
import torch
from torch._subclasses import FakeTensorMode

from benchmarks.gpu import __main__ as gpu_benchmark
from benchmarks.gpu import torch_int4
from benchmarks.gpu.results import GpuResult
from qpack.bench import random_model, run
from qpack.bench.workload import synthetic_workload
from qpack.loaders.gpu.catalog import FETCH_EXPERTS
from qpack.loaders.gpu.launch.repack import Repacker
from qpack.loaders.gpu.runtime.device import SWITCHES
from testing.models import random_blocks, write_gguf
from testing.products import make_artifact
from tools import gpu_aims
from .helpers import MICROSECONDS, TENSORS, invoke

bench = partial(invoke, gpu_benchmark.main)


@pytest.fixture
def int4_on_the_cpu(monkeypatch):
    aten = torch.ops.aten
    monkeypatch.setattr(torch_int4, "why_unavailable", lambda arch: None)
    monkeypatch.setattr(torch_int4, "on_stream", lambda rig: contextlib.nullcontext())
    monkeypatch.setattr(
        torch_int4, "pack", lambda codes: aten._convert_weight_to_int4pack_for_cpu(codes.int(), 1)
    )
    monkeypatch.setattr(
        torch_int4, "multiply", lambda x, w, f: aten._weight_int4pack_mm_for_cpu(x, w, 32, f)
    )
    monkeypatch.setattr(torch_int4, "_ROW_MULTIPLE", 16)


def test_figures_follow_from_the_times(clocked, int4_on_the_cpu, tmp_path):
    found = bench(make_artifact(tmp_path, TENSORS), "--batch", "1,260", "--json")
    bandwidth = 2 * 16 * clocked.device.l2_bytes / 50e-6
    assert found["ok"] and found["gpu"]["copy_gb_per_second"] == pytest.approx(bandwidth / 1e9)

    _, q = found["matrices"]
    assert (q["type"], q["count"], q["packing_baseline"]) == ("Q4_K", 2, "raw_tensor_core")
    one = q["batches"]["1"]
    assert list(one["timings"]) == ["packed", "raw", "raw_tensor_core", "cublas_fp16", "torch_int4"]
    assert one["timings"]["packed"]["microseconds"] == pytest.approx(2)
    assert one["timings"]["packed"]["bandwidth_share"] == pytest.approx(64 * 144 / 2e-6 / bandwidth)
    assert (one["speedups"]["raw"], one["speedups"]["raw_tensor_core"]) == pytest.approx((4, 1.5))
    assert "raw_tensor_core" not in q["batches"]["260"]["timings"]

    # Q with K, the tied head with its padding, and the dense router.
    nbytes = 2 * 64 * 144 + 64 * 210 + 4 * 256 * 4
    assert (found["decode_step"]["layers"], found["decode_step"]["weight_bytes"]) == (3, nbytes)
    steps = found["decode_step"]["batches"]
    assert steps["1"]["bandwidth_share"] == pytest.approx(nbytes / 6e-6 / bandwidth)
    assert list(steps) == ["1", "260"]

    assert list(found["files"]["cold_start"]) == ["packed", "weightless", "raw"]


@pytest.mark.parametrize("kernel_time, best_time", [(50, 50), (400, 100)])
def test_a_brief_run_takes_the_better_copy(clocked, tmp_path, monkeypatch, kernel_time, best_time):
    monkeypatch.setitem(MICROSECONDS, "copy_bytes", kernel_time)
    path, moved = make_artifact(tmp_path, TENSORS), 2 * 16 * clocked.device.l2_bytes / 1000
    found = bench(path, "--brief", "--batch", "1", "--json")
    rates = [found["gpu"][f"{way}_gb_per_second"] for way in ("memcpy", "kernel_copy", "copy")]
    assert rates == pytest.approx([moved / 100, moved / kernel_time, moved / best_time])
    assert found["decode_step"] and (found["matrices"], found["files"]) == ([], None)
    assert "rated 10" in bench(path, "--brief", "--batch", "1")


def test_a_failing_peer_costs_only_its_own_figures(clocked, int4_on_the_cpu, tmp_path, monkeypatch):
    monkeypatch.setattr(torch_int4, "multiply", lambda x, w, factors: x @ x)
    found = bench(make_artifact(tmp_path, TENSORS), "--batch", "1", "--json")
    assert found["decode_step"] and len(found["matrices"]) == 2
    assert any("int4 matmul was not timed: mat1" in note for note in found["notes"])


def test_a_model_s_experts_are_timed_beside_cublas(clocked, tmp_path, monkeypatch):
    path = write_gguf(tmp_path / "m.gguf", {"w": random_blocks("Q4_K", 3, 70, 256)})
    (stack,) = bench(path, "--batch", "1,20", "--json")["stacks"]
    assert (stack["experts"], stack["chosen"], stack["rows"]) == (3, 1, 70)
    one, many = stack["batches"].values()
    assert one["correct"] and many["correct"] and 0 < one["error"] < 1e-3
    assert one["gb_per_second"] == pytest.approx(70 * 144 / one["microseconds"] / 1e3)
    assert many["gb_per_second"] == pytest.approx(3 * 70 * 144 / many["microseconds"] / 1e3)
    # The clock gives 100 to a round of cuBLAS calls, here over two copies.
    assert one["speedup"] == pytest.approx(50 / one["microseconds"])
    monkeypatch.setattr(Repacker, "apply", lambda *arguments: None)
    assert "experts of Q4_K 70 x 256 gave a wrong" in bench(path, "--batch", "1", status=1)


def test_missed_experts_are_timed_beside_a_pinned_copy(clocked, tmp_path, monkeypatch):
    monkeypatch.setitem(MICROSECONDS, "fetch_experts", 6)
    path = write_gguf(tmp_path / "m.gguf", {"w": random_blocks("Q4_K", 3, 160, 512)})
    bus, each = bench(path, "--batch", "1", "--json")["bus"], 160 * 2 * 144
    tokens = math.ceil(3 * clocked.device.l2_bytes / each)
    copy, fetched = tokens * each / 100e3, each / 7e3
    assert bus["correct"] and bus["pinned_copy_gb_per_second"] == pytest.approx(copy)
    assert (bus["fetched_gb_per_second"], bus["fetched_share"]) == pytest.approx(
        (fetched, fetched / copy)
    )
    assert bus["in_place_share"] == pytest.approx(bus["in_place_gb_per_second"] / copy)

    launch = clocked.device.launch
    monkeypatch.setattr(
        clocked.device, "launch", lambda *a: None if a[1] is FETCH_EXPERTS else launch(*a)
    )
    assert "Experts in host memory (WRONG)" in bench(path, "--batch", "1", status=1)


def test_with_no_model_the_experts_are_qwen3_30b_a3b_s():
    stack = synthetic_workload(90).stacks[0]
    assert (stack.experts, stack.chosen, stack.expert.rows, stack.expert.cols) == (
        128,
        8,
        768,
        2048,
    )


def test_with_no_model_it_makes_one_and_plots(clocked, int4_on_the_cpu, tmp_path, monkeypatch):
    shape = random_model.ModelSizes(2, 256, 128, 256, 200)
    monkeypatch.setattr(random_model, "LLAMA_3_8B", shape)
    monkeypatch.setattr(run, "_FILE_LAYERS", {"gpu": 1})
    monkeypatch.setattr("qpack.bench.workload._DISTINCT_RANDOM_ROWS", 37)
    printed = []
    show = gpu_benchmark.show
    monkeypatch.setattr(
        gpu_benchmark, "show", lambda result: printed.append(result) or show(result)
    )
    text = bench("--batch", "1,3", "--plot", tmp_path / "out.svg")
    assert "One decode step: 9 fused matmuls" in text and "WRONG" not in text
    drawing = (tmp_path / "out.svg").read_text()
    assert "Roofline" in drawing and "Packed over cuBLAS fp16" in drawing

    # As `make gpu-check` reads it.
    plain = json.loads(msgspec.json.encode(printed[0]))
    result = msgspec.convert(plain, GpuResult, str_keys=True)
    baseline = result.prompt_baseline
    assert baseline.attention_seconds == pytest.approx(2 * 100e-6)
    layers = [matrix for matrix in result.matrices if matrix.rows != 200]
    assert sum(matrix.count for matrix in layers) == 2 * 7
    cublas = [m.count * m.batches[3].timings["cublas_fp16"].microseconds for m in layers]
    assert baseline.matmul_seconds == pytest.approx(sum(cublas) / 1e6)
    aims = {aim.name: aim for aim in gpu_aims.compare(result)}
    prompt_seconds = 3 / result.whole_tokens.prompts[3].tokens_per_second
    ratio = prompt_seconds / (baseline.matmul_seconds + baseline.attention_seconds)
    assert aims["a prompt's time over cuBLAS's and torch's"].found == pytest.approx(ratio)
    assert aims["missed experts' share of a pinned copy's speed"].found == result.bus.fetched_share


def test_each_change_can_be_switched_off(clocked, small_model):
    found = bench("--brief", "--batch", "1", "--each-off", "--json")
    assert found["tokens_without"] == dict.fromkeys(SWITCHES, 1) | {"ring": 0.5}
    assert not clocked.device.switched_off
    clocked.launched.clear()
    bench("--brief", "--batch", "1", "--without", "ring")
    assert not any(name.endswith("_ring") for name in clocked.launched)


def test_a_plot_without_matplotlib_says_what_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib.figure", None)
    assert "plot extra" in bench("--plot", "out.svg", status=2)


def test_torch_s_gpu_operators_take_our_arguments():
    with FakeTensorMode():
        codes = torch.empty(48, 576, dtype=torch.uint8)
        x, factors = torch.empty(3, 576).bfloat16(), torch.empty(18, 48, 2).bfloat16()
        assert torch_int4.multiply(x, torch_int4.pack(codes), factors).shape == (3, 48)


@pytest.mark.parametrize(
    "arguments, message",
    [
        (["--plot", "out.docx"], "end its name in .svg"),
        (["--plot", "nowhere/out.svg"], "does not exist"),
        (["--plot", "out.svg", "--brief"], "nothing to --plot"),
        (["--device", "cpu"], "needs a GPU"),
    ],
)
def test_bad_usage_is_refused_before_the_run(arguments, message):
    assert message in bench(*arguments, status=2)
