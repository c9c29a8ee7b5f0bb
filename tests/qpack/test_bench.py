"""The benchmark's logic. A stand-in clock runs the work and reports made-up times for it."""

import contextlib
import json
import math
import sys
from functools import partial
from types import SimpleNamespace

import gguf
import pytest
import torch
from click.testing import CliRunner
from torch._subclasses import FakeTensorMode

import qpack
from qpack.bench import cpu_matmul, engine_rates, headline, random_model, run
from qpack.bench.gpu import torch_int4
from qpack.bench.llama_bench import placing_within, run_llama_bench
from qpack.bench.workload import model_workload, synthetic_workload
from qpack.cli import main
from qpack.format_spec.store import Store
from qpack.loaders.engine.engine import Engine
from qpack.loaders.gpu import discovery
from qpack.loaders.gpu.catalog import FETCH_EXPERTS, MOVE_BYTES
from qpack.loaders.gpu.launch.arguments import PRODUCT
from qpack.loaders.gpu.launch.repack import Repacker
from qpack.loaders.gpu.runtime.device import SWITCHES
from qpack.loaders.gpu.self_tests.results import self_tests
from qpack.loaders.models.header import Header
from testing.engines import open_engine
from testing.models import random_blocks, write_gguf
from testing.outlines import QWEN3_30B, shrunk, write_outline
from testing.products import EXACT, activations, make_artifact, relative_error, true_product
from tests.support.language_models import write_model
from tests.support.tiny_architectures import tiny_file

TENSORS = {
    "token_embd.weight": random_blocks("Q6_K", 50, 256),
    "blk.0.attn_q.weight": random_blocks("Q4_K", 64, 256),
    "blk.0.attn_k.weight": random_blocks("Q4_K", 64, 256, seed=1),
    "blk.0.attn_norm.weight": random_blocks("F32", 256),
    "blk.0.ffn_gate_inp.weight": random_blocks("F32", 4, 256),
}
MICROSECONDS = {
    "mma16_tensorcore": 2,
    "raw_tensorcore": 3,
    "portable": 8,
    "move_bytes": 10,
    "copy_bytes": 50,
}


def bench(*arguments, status=0):
    result = CliRunner().invoke(main, ["bench", *map(str, arguments)], catch_exceptions=False)
    assert result.exit_code == status, result.output
    return json.loads(result.stdout) if "--json" in arguments else result.output


@pytest.fixture
def clocked(interpreter, monkeypatch):
    gpu = interpreter()

    def clock(stream, enqueue):
        gpu.device.launches.clear()
        enqueue()
        gpu.device.wait(stream.handle)
        times = [
            next((t for part, t in MICROSECONDS.items() if part in launch.name), 1)
            + (launch.block[1] not in (1, 3))
            for launch in gpu.device.launches
        ]
        return (sum(times) or 100) * 1e-6

    monkeypatch.setattr(run, "time_graph", clock)
    for name, value in {"POSITIONS": (2, 90_000), "PROMPTS": (3,), "TOKENS": 1}.items():
        monkeypatch.setattr(headline, name, value)
    monkeypatch.setattr(engine_rates, "measure", partial(engine_rates.measure, most_runs=1))
    moe = random_model.Shape(1, 256, hidden=256, experts=4, experts_used=2)
    monkeypatch.setattr(random_model, "QWEN3_30B_A3B", moe)
    monkeypatch.setattr(discovery, "find_device", lambda name: gpu.device)
    return gpu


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

    head, q = found["matrices"]
    assert (q["type"], q["count"], q["packing_baseline"]) == ("Q4_K", 2, "raw_tensor_core")
    assert head["packing_baseline"] == "raw_tensor_core"
    one = q["batches"]["1"]
    assert list(one["timings"]) == ["packed", "raw", "raw_tensor_core", "cublas_fp16", "torch_int4"]
    assert one["timings"]["packed"]["microseconds"] == pytest.approx(2)
    assert one["timings"]["packed"]["bandwidth_share"] == pytest.approx(64 * 144 / 2e-6 / bandwidth)
    assert (one["speedups"]["raw"], one["speedups"]["raw_tensor_core"]) == pytest.approx((4, 1.5))
    assert one["break_even_calls"] in (10, 11)
    assert head["batches"]["1"]["break_even_calls"] in (10, 11)
    assert "raw_tensor_core" not in q["batches"]["260"]["timings"]

    # Q with K, the tied head with its padding, and the dense router.
    nbytes = 2 * 64 * 144 + 64 * 210 + 4 * 256 * 4
    assert (found["decode_step"]["layers"], found["decode_step"]["weight_bytes"]) == (3, nbytes)
    assert found["decode_bandwidth_share"]["1"] == pytest.approx(nbytes / 6e-6 / bandwidth)
    assert list(found["decode_bandwidth_share"]) == ["1", "260"]

    starts = found["files"]["cold_start"]
    assert {mode: start["paths"] for mode, start in starts.items()} == {
        "packed": ["dense", "packed"],
        "weightless": ["dense", "replayed"],
        "raw": ["dense", "raw"],
    }
    assert all(start["peak_gpu_bytes"] >= start["weight_bytes"] for start in starts.values())
    assert any("Generation was not timed" in note for note in found["notes"])


@pytest.mark.parametrize("kernel_time, best_time", [(50, 50), (400, 100)])
def test_a_brief_run_takes_the_better_copy(clocked, tmp_path, monkeypatch, kernel_time, best_time):
    monkeypatch.setitem(MICROSECONDS, "copy_bytes", kernel_time)
    path, moved = make_artifact(tmp_path, TENSORS), 2 * 16 * clocked.device.l2_bytes / 1000
    found = bench(path, "--brief", "--batch", "1", "--json")
    rates = [found["gpu"][f"{way}_gb_per_second"] for way in ("memcpy", "kernel_copy", "copy")]
    assert rates == pytest.approx([moved / 100, moved / kernel_time, moved / best_time])
    assert found["decode_bandwidth_share"] and (found["matrices"], found["files"]) == ([], None)
    assert "rated 10" in bench(path, "--brief", "--batch", "1")


def test_a_failing_peer_costs_only_its_own_figures(clocked, int4_on_the_cpu, tmp_path, monkeypatch):
    monkeypatch.setattr(torch_int4, "multiply", lambda x, w, factors: x @ x)
    found = bench(make_artifact(tmp_path, TENSORS), "--batch", "1", "--json")
    assert found["decode_bandwidth_share"] and len(found["matrices"]) == 2
    assert any("int4 matmul was not timed: mat1" in note for note in found["notes"])


def test_weights_rotate_past_the_cache(clocked, tmp_path, monkeypatch):
    tiles, launch = set(), clocked.device.launch

    def noting(stream, kernel, grid, block, arguments, *rest):
        if "q4_k_raw_tensorcore" in kernel.name:
            tiles.add(int(arguments[0].view(PRODUCT)["segments"]["tiles"][0, 0]))
        launch(stream, kernel, grid, block, arguments, *rest)

    monkeypatch.setattr(clocked.device, "launch", noting)
    bench(write_gguf(tmp_path / "m.gguf", {"w": random_blocks("Q4_K", 64, 256)}), "--batch", "1")
    assert len(tiles) * 64 * 144 >= 3 * clocked.device.l2_bytes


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


def test_the_random_moe_model_has_qwen3_30b_a3b_s_tensors(tmp_path):
    real = Header.read(write_outline(tmp_path, QWEN3_30B), None).tensors
    listed = random_model.list_tensors(random_model.QWEN3_30B_A3B)
    assert {name: tuple(sizes) for name, (_, sizes) in listed.items()} == {
        name: tensor.shape for name, tensor in real.items()
    }


def test_with_no_model_the_experts_are_qwen3_30b_a3b_s():
    stack = synthetic_workload(90, run.SYNTHETIC_SHAPE).stacks[0]
    assert (stack.experts, stack.chosen, stack.expert.rows, stack.expert.cols) == (
        128,
        8,
        768,
        2048,
    )


def test_a_wrong_result_fails_the_run(clocked, tmp_path, monkeypatch):
    self_tests(clocked.device).require(MOVE_BYTES)
    monkeypatch.setattr(Repacker, "apply", lambda *arguments: None)
    path = write_gguf(tmp_path / "m.gguf", {"w": random_blocks("Q8_0", 64, 256)})
    assert "packed gave a wrong result for Q8_0" in bench(path, "--batch", "1", status=1)


def test_with_no_model_it_makes_one_and_plots(clocked, tmp_path, monkeypatch):
    shape = random_model.Shape(2, 256, 128, 256, 200)
    monkeypatch.setattr(run, "SYNTHETIC_SHAPE", shape)
    monkeypatch.setattr(run, "_FILE_LAYERS", {"gpu": 1})
    monkeypatch.setattr("qpack.bench.workload._DISTINCT_RANDOM_ROWS", 37)
    text = bench("--batch", "1,4", "--plot", tmp_path / "out.svg")
    assert "One decode step: 9 fused matmuls" in text and "WRONG" not in text
    drawing = (tmp_path / "out.svg").read_text()
    assert "Roofline" in drawing and "Packed over cuBLAS fp16" in drawing


def test_the_default_workload_is_llama_3_8b():
    workload = synthetic_workload(90, run.SYNTHETIC_SHAPE)
    assert [len(layer) for layer in workload.layers] == [3, 1, 2, 1] * 32 + [1]
    weights = sum(shape.rows * shape.cols for layer in workload.layers for shape in layer)
    assert weights == 7_504_658_432


def test_a_step_reads_only_the_experts_that_a_token_uses(tmp_path):
    tensors = {
        f"blk.0.ffn_{n}_exps.weight": random_blocks("Q8_0", 4, 16, 32) for n in ("up", "gate")
    }
    with Store(write_gguf(tmp_path / "m.gguf", tensors)) as store:
        assert [len(layer) for layer in model_workload(store, 90).layers] == [2]


def test_later_loads_use_what_tuning_found(clocked, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    blocks, x = random_blocks("Q6_K", 32, 1536), activations(1, 1536)
    path = make_artifact(tmp_path, {"w": blocks})

    def split():
        y = qpack.load(path)["w"].matmul(x, dtype="float32")
        assert relative_error(y, true_product(x, blocks.values)) < EXACT
        return clocked.device.launches[-1].block[1]

    assert split() == 4
    stored = tmp_path / bench(path, "--batch", "1", "--tune", "--json")["tuning_file"]
    assert split() == 1
    stored.write_text(stored.read_text().replace('"split": 1', '"split": 999'))
    assert split() == 4
    stored.write_text("{")
    with pytest.warns(qpack.QpackWarning, match="ignoring the tuning"):
        assert split() == 4


def test_tuning_picks_the_ring_and_where_cublas_takes_over(clocked, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    times = {"_ring": 60, "staged": 60, "registers": 4, "dequantize": 10}
    monkeypatch.setattr(sys.modules[__name__], "MICROSECONDS", times)
    path = make_artifact(tmp_path, {"w": random_blocks("Q8_0", 16, 32)})

    def first_kernels():
        weight, found = clocked.load(path)["w"], []
        for batch in (64, 128):
            clocked.launched.clear()
            weight.matmul(activations(batch, 32))
            found.append(clocked.launched[0].rsplit("_", 1)[1][:6])
        return found

    assert first_kernels() == ["ring", "ring"]
    for general_path, at_128 in [(10, "regist"), (1, "float1")]:
        times["dequantize"] = general_path
        bench(path, "--batch", "64", "--tune", "--brief")
        assert first_kernels() == ["regist", at_128]


@pytest.fixture
def small_model(clocked, monkeypatch):
    """A step takes a second, or two without the ring; a prompt takes half a second."""
    now, step = [0.0], Engine._begin_step

    def ticking(engine, feeds, result):
        seconds = 1 if result == "token" else 0.5
        now[0] += seconds * (1 + ("ring" in clocked.device.switched_off))
        return step(engine, feeds, result)

    monkeypatch.setattr(Engine, "_begin_step", ticking)
    monkeypatch.setattr(engine_rates, "time", SimpleNamespace(perf_counter=lambda: now[0]))
    monkeypatch.setattr(run, "SYNTHETIC_SHAPE", random_model.Shape(1, 256, 128, 256, 32))


def fake_peer(folder, body):
    (path := folder / "llama-bench").write_text(f"#!/bin/sh\n{body}\n")
    path.chmod(0o755)
    return path


def test_whole_tokens_are_set_beside_llama_bench(clocked, small_model, tmp_path):
    rows = '[{"n_prompt": 3, "n_depth": 2, "avg_ts": 4.0, "backends": "CUDA"}]'
    peer = fake_peer(tmp_path, f"test -s \"$2\" && echo '{rows}'")
    found = bench("--brief", "--batch", "1", "--llama-bench", peer, "--json")
    tokens, bandwidth = found["whole_tokens"], found["gpu"]["copy_gb_per_second"] * 1e9
    nbytes = (2 * 128 + 5 * 256) * 144 + 32 * 210 + 3 * 2 * 128 * 2
    assert list(tokens["decoding"]["2"].values()) == pytest.approx([1, nbytes / bandwidth, 4, 0.25])
    assert list(tokens["decoding"]) == ["2"]
    assert list(tokens["prompts"]["3"].values()) == [6, None, 4, 1.5]


@pytest.mark.parametrize("body, cause", [("echo no >&2; exit 1", "no"), ("echo 1", "its output")])
def test_a_llama_bench_that_fails_is_named(tmp_path, body, cause):
    with pytest.raises(qpack.QpackError, match=f"llama-bench failed: {cause}"):
        run_llama_bench(fake_peer(tmp_path, body), tmp_path, [1], [1], 1, [])


@pytest.mark.parametrize(
    ("experts", "options"),
    [
        (4, "-ngl 999"),
        (3, "-ngl 999 --n-cpu-moe 1"),
        (0, "-ngl 999 --n-cpu-moe 4"),
        (-0.01, "-ngl 4 --n-cpu-moe 4"),
    ],
)
def test_llama_cpp_is_held_to_the_same_gpu_memory(tmp_path, experts, options):
    """The cap is the dense weights and so many layers' experts."""
    path = write_outline(tmp_path, shrunk(QWEN3_30B, block_count=4))
    sizes = {
        t.name: int(t.n_bytes)
        for t in gguf.GGUFReader(path).tensors
        if t.name != "token_embd.weight"
    }
    each = sum(size for name, size in sizes.items() if "_exps" in name) // 4
    limit = sum(sizes.values()) + int((experts - 4) * each)
    assert " ".join(map(str, placing_within(path, limit))) == options


def test_whole_tokens_are_timed_with_experts_in_host_memory(clocked, small_model, tmp_path):
    shape = random_model.Shape(1, 256, 128, 256, 32, query_width=512, experts=12, experts_used=2)
    random_model.write_model(path := tmp_path / "moe.gguf", shape, served=True)
    peer = fake_peer(tmp_path, f'echo "$@" > {tmp_path}/words; echo []')
    found = bench(
        path, "--brief", "--batch", 1, "--gpu-memory", "1MB", "--llama-bench", peer, "--json"
    )
    assert (
        found["whole_tokens"]["host_bytes"] > 1e6
        and "--n-cpu-moe 1" in (tmp_path / "words").read_text()
    )
    assert found["bus"]["correct"]
    assert "needs a model's file" in bench("--gpu-memory", "1MB", status=2)


def test_each_change_can_be_switched_off(clocked, small_model):
    found = bench("--brief", "--batch", "1", "--each-off", "--json")
    assert found["whole_tokens"]["without"] == dict.fromkeys(SWITCHES, 1) | {"ring": 0.5}
    assert not clocked.device.switched_off
    clocked.launched.clear()
    bench("--brief", "--batch", "1", "--without", "ring")
    assert not any(name.endswith("_ring") for name in clocked.launched)


@pytest.fixture(autouse=True)
def small_cpu_matmuls(monkeypatch):
    monkeypatch.setattr(cpu_matmul, "WEIGHT_BYTES", 1 << 20)
    monkeypatch.setattr(cpu_matmul, "PROMPT_TOKENS", 8)


def test_the_cpu_is_timed_beside_a_plain_read_and_llama_bench(tmp_path, monkeypatch):
    tests = [{"n_prompt": 61, "n_depth": 61, "avg_ts": rate, "backends": "CPU"} for rate in (4, 2)]
    peer = fake_peer(tmp_path, f"echo \"$@\" > {tmp_path}/words; echo '{json.dumps(tests)}'")
    monkeypatch.setattr(headline, "TOKENS", 1)
    options = ("--device", "cpu", "--threads", 2, "--activations", "int8", "--llama-bench", peer)
    found = bench(write_model(tmp_path).path, *options, "--brief", "--json")
    assert (found["gpu"], found["processor"]["threads"], found["ok"]) == (None, 2, True)
    assert [(one["layout"], one["correct"]) for one in found["cpu_matmuls"]] == [
        ("q8_0/mma16", True)
    ]
    for rates in (found["whole_tokens"]["decoding"], found["whole_tokens"]["prompts"]):
        assert rates["61"]["speedup"] == pytest.approx(rates["61"]["tokens_per_second"] / 4)
    assert "-ngl 0 -t 2" in (tmp_path / "words").read_text()
    assert "-fa 0,1 -n 0 -p 61" in (tmp_path / "words").read_text()


@pytest.mark.parametrize("name", ["gemma4_text", "qwen3_5_moe_text", "deepseek_v3"])
def test_any_architecture_is_timed_after_a_prompt_of_any_length(name, monkeypatch):
    now, step = [0.0], Engine._begin_step

    def ticking(engine, feeds, result):
        now[0] += 0.5 if len(feeds[0].tokens) > 1 else 0.25
        return step(engine, feeds, result)

    monkeypatch.setattr(Engine, "_begin_step", ticking)
    monkeypatch.setattr(engine_rates, "time", SimpleNamespace(perf_counter=lambda: now[0]))
    path = tiny_file(name, "Q4_K_M")
    found = bench(path, "--device", "cpu", "--prompt", 40, "--json")["whole_tokens"]
    assert found["prompts"]["40"]["tokens_per_second"] == 80
    assert found["decoding"]["40"]["tokens_per_second"] == 4


def test_a_token_reads_its_experts_and_its_live_cache_but_not_the_embedding():
    path = tiny_file("qwen3_moe")
    engine = open_engine(path)
    tensors = [tensor for tensor in gguf.GGUFReader(path).tensors if len(tensor.shape) > 1]
    experts = sum(tensor.n_bytes for tensor in tensors if len(tensor.shape) == 3)
    looked_up = tensors[[tensor.name for tensor in tensors].index("token_embd.weight")]
    dense = sum(tensor.n_bytes for tensor in tensors) - experts - looked_up.n_bytes
    share = engine.config.routing.chosen / engine.weights["blk.0.ffn_up_exps.weight"].shape[0]
    cache = sum(2 * 4 * mixer.kv_heads * mixer.head_size for mixer in engine.config.mixers)
    expected = dense + share * experts + 10 * cache
    assert engine_rates.bytes_for_a_token(engine, 9) == pytest.approx(expected, rel=0.01)


def test_a_wrong_matmul_on_the_cpu_fails_the_run(tmp_path, monkeypatch):
    monkeypatch.setattr(cpu_matmul, "_laid_out", lambda layout, blocks: blocks)
    path = write_gguf(tmp_path / "m.gguf", TENSORS)
    assert "q4_k/mma16 (WRONG)" in bench(path, "--device", "cpu", "--brief", status=1)


def test_with_no_gpu_it_says_so_and_gives_only_cpu_figures(no_gpu, tmp_path):
    path = write_gguf(tmp_path / "m.gguf", TENSORS)
    found = bench(path, "--json", "--tune", "--plot", tmp_path / "out.svg")
    assert (found["gpu"], found["decode_bandwidth_share"], found["matrices"]) == (None, None, [])
    assert {cpu["layout"] for cpu in found["cpu"]} == {"q4_k/mma16", "q6_k/mma16"}
    assert found["files"]["cold_start"]["packed"]["peak_gpu_bytes"] is None
    assert "No GPU was measured" in bench(path)
    assert "No GPU was measured" in (tmp_path / "out.svg").read_text()


@pytest.mark.parametrize(
    "arguments, message",
    [
        (["--batch", "1,x"], "not a valid integer"),
        (["--batch", "0"], "not in the range"),
        (["--plot", "out.docx"], "end its name in .svg"),
        (["--plot", "nowhere/out.svg"], "does not exist"),
        (["missing.gguf"], "cannot read"),
    ],
)
def test_bad_usage_is_refused_before_the_run(no_gpu, arguments, message):
    assert message in bench(*arguments, status=2)


def test_a_plot_without_matplotlib_says_what_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib.figure", None)
    assert "plot extra" in bench("--plot", "out.svg", status=2)


def test_torch_s_gpu_operators_take_our_arguments():
    with FakeTensorMode():
        codes = torch.empty(48, 576, dtype=torch.uint8)
        x, factors = torch.empty(3, 576).bfloat16(), torch.empty(18, 48, 2).bfloat16()
        assert torch_int4.multiply(x, torch_int4.pack(codes), factors).shape == (3, 48)
