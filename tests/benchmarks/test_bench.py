"""`qpack bench`, on a clock that reports made-up times."""

import json
from dataclasses import replace
from functools import partial
from types import SimpleNamespace

import gguf
import pytest

import qpack
from qpack.bench import engine_rates, random_model, tokens
from qpack.bench.llama_bench import placing_within, run_llama_bench
from qpack.bench.workload import model_workload, synthetic_workload
from qpack.cli import main
from qpack.format_spec.store import Store
from qpack.loaders.engine.engine import Engine
from qpack.loaders.gpu.catalog import MOVE_BYTES
from qpack.loaders.gpu.launch.arguments import PRODUCT
from qpack.loaders.gpu.launch.repack import Repacker
from qpack.loaders.gpu.self_tests.results import self_tests
from qpack.loaders.models.header import Header
from testing.engines import open_engine
from testing.models import random_blocks, write_gguf
from testing.outlines import QWEN3_30B, shrunk, write_outline
from testing.products import EXACT, activations, make_artifact, relative_error, true_product
from tests.support.language_models import write_model
from tests.support.tiny_architectures import tiny_file
from . import helpers
from .helpers import TENSORS, fake_peer, invoke

bench = partial(invoke, main, "bench")


def test_what_packing_gains_follows_from_the_times(clocked, tmp_path):
    path = make_artifact(tmp_path, TENSORS)
    found = bench(path, "--batch", "1", "--json")
    assert found["ok"] and [matrix["count"] for matrix in found["matrices"]] == [1, 2]
    for matrix in found["matrices"]:
        single = matrix["batches"]["1"]
        assert single["speedups"] == pytest.approx({"raw": 4, "raw_tensor_core": 1.5})
        assert matrix["packing_baseline"] == "raw_tensor_core"
        assert single["break_even_calls"] in (10, 11)

    starts = found["files"]["cold_start"]
    assert {mode: start["paths"] for mode, start in starts.items()} == {
        "packed": ["dense", "packed"],
        "weightless": ["dense", "replayed"],
        "raw": ["dense", "raw"],
    }
    assert all(start["peak_gpu_bytes"] >= start["weight_bytes"] for start in starts.values())


def test_weights_rotate_past_the_cache(clocked, tmp_path, monkeypatch):
    tiles, launch = set(), clocked.device.launch

    def noting(stream, kernel, grid, block, arguments, *rest):
        if "q4_k_raw_tensorcore" in kernel.name:
            tiles.add(int(arguments[0].view(PRODUCT)["segments"]["tiles"][0, 0]))
        launch(stream, kernel, grid, block, arguments, *rest)

    monkeypatch.setattr(clocked.device, "launch", noting)
    bench(write_gguf(tmp_path / "m.gguf", {"w": random_blocks("Q4_K", 64, 256)}), "--batch", "1")
    assert len(tiles) * 64 * 144 >= 3 * clocked.device.l2_bytes


def test_the_random_moe_model_has_qwen3_30b_a3b_s_tensors(tmp_path):
    real = Header.read(write_outline(tmp_path, QWEN3_30B), None).tensors
    listed = random_model.list_tensors(random_model.QWEN3_30B_A3B)
    assert {name: tuple(sizes) for name, (_, sizes) in listed.items()} == {
        name: tensor.shape for name, tensor in real.items()
    }


def test_a_wrong_result_fails_the_run(clocked, tmp_path, monkeypatch):
    self_tests(clocked.device).require(MOVE_BYTES)
    monkeypatch.setattr(Repacker, "apply", lambda *arguments: None)
    path = write_gguf(tmp_path / "m.gguf", {"w": random_blocks("Q8_0", 64, 256)})
    assert "packed gave a wrong result for Q8_0" in bench(path, "--batch", "1", status=1)


def test_the_default_workload_is_llama_3_8b():
    workload = synthetic_workload(90)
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
    monkeypatch.setattr(helpers, "MICROSECONDS", times)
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


def test_whole_tokens_are_set_beside_llama_bench(clocked, small_model, tmp_path):
    rows = '[{"n_prompt": 3, "n_depth": 2, "avg_ts": 4.0, "backends": "CUDA"}]'
    peer = fake_peer(tmp_path, f"test -s \"$2\" && echo '{rows}'")
    found = bench("--brief", "--batch", "1", "--llama-bench", peer, "--json")
    rates = found["whole_tokens"]
    bandwidth = found["gpu"]["copy_gb_per_second"] * 1e9
    nbytes = (2 * 128 + 5 * 256) * 144 + 32 * 210 + 3 * 2 * 128 * 2
    assert list(rates["decoding"]["2"].values()) == pytest.approx([1, nbytes / bandwidth, 4, 0.25])
    assert list(rates["decoding"]) == ["2"]
    assert list(rates["prompts"]["3"].values()) == [6, None, 4, 1.5]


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
    shape = random_model.ModelSizes(
        1, 256, 128, 256, 32, query_width=512, experts=12, experts_used=2
    )
    random_model.write_model(path := tmp_path / "moe.gguf", shape, with_tokenizer=False)
    peer = fake_peer(tmp_path, f'echo "$@" > {tmp_path}/words; echo []')
    found = bench(
        path, "--brief", "--batch", 1, "--gpu-memory", "1MB", "--llama-bench", peer, "--json"
    )
    assert (
        found["whole_tokens"]["host_bytes"] > 1e6
        and "--n-cpu-moe 1" in (tmp_path / "words").read_text()
    )
    assert "needs a model's file" in bench("--gpu-memory", "1MB", status=2)


def test_the_cpu_is_timed_beside_a_plain_read_and_llama_bench(tmp_path, monkeypatch):
    tests = [{"n_prompt": 61, "n_depth": 61, "avg_ts": rate, "backends": "CPU"} for rate in (4, 2)]
    peer = fake_peer(tmp_path, f"echo \"$@\" > {tmp_path}/words; echo '{json.dumps(tests)}'")
    monkeypatch.setattr(tokens, "DECODED_TOKENS", 1)
    options = ("--device", "cpu", "--threads", 2, "--activations", "int8", "--llama-bench", peer)
    found = bench(write_model(tmp_path).path, *options, "--brief", "--json")
    assert (found["gpu"], found["processor"]["threads"], found["ok"]) == (None, 2, True)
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


def test_a_looped_layer_is_read_in_each_pass():
    path = tiny_file("recorded/inkling2_loop_text")
    with open_engine(path) as engine:
        loop = engine.config.residuals
        found = engine_rates.bytes_for_a_token(engine, 9)
        engine.config = replace(engine.config, residuals=replace(loop, passes=1))
        once = engine_rates.bytes_for_a_token(engine, 9)
    repeated = 0
    for tensor in gguf.GGUFReader(path).tensors:
        layer = tensor.name.split(".")[1]
        if len(tensor.shape) > 1 and layer in map(str, loop.looped_layers):
            share = engine.config.routing.chosen / tensor.shape[2] if "_exps." in tensor.name else 1
            repeated += tensor.n_bytes * share
    assert repeated > 0
    assert found - once == pytest.approx((loop.passes - 1) * repeated, rel=0.01)


def test_only_qwen3_5_s_attention_layers_count_towards_its_kv_bytes():
    """One layer in four has attention: 2 KV heads of 256, here in float32."""
    with open_engine(tiny_file("qwen3_5_text")) as engine:
        growth = engine_rates.bytes_for_a_token(engine, 101) - engine_rates.bytes_for_a_token(
            engine, 100
        )
    assert growth == 2 * 2 * 256 * 4


def test_gemma_4_reads_neither_its_embeddings_of_each_layer_nor_keys_outside_a_window():
    path = tiny_file("gemma4_text")
    sizes = {
        tensor.name: tensor.n_bytes
        for tensor in gguf.GGUFReader(path).tensors
        if len(tensor.shape) > 1
    }
    matrices = sum(sizes.values()) - sizes["per_layer_token_embd.weight"]
    # Two layers own a cache, each with 2 KV heads: of 64 in a window of 8, and of 128 in full.
    cache = 2 * 2 * 4 * (64 * 8 + 128 * 101)
    with open_engine(path) as engine:
        assert engine_rates.bytes_for_a_token(engine, 100) == matrices + cache


def test_with_no_gpu_it_says_so_and_gives_only_cpu_figures(no_gpu, tmp_path):
    path = write_gguf(tmp_path / "m.gguf", TENSORS)
    found = bench(path, "--json", "--tune")
    assert (found["gpu"], found["tuning_file"], found["matrices"]) == (None, None, [])
    assert "--tune does nothing on the CPU." in found["notes"]
    assert found["files"]["cold_start"]["packed"]["peak_gpu_bytes"] is None
    assert "No GPU was measured" in bench(path)


@pytest.mark.parametrize(
    "arguments, message",
    [
        (["--batch", "1,x"], "not a valid integer"),
        (["--batch", "0"], "not in the range"),
        (["missing.gguf"], "cannot read"),
    ],
)
def test_bad_usage_is_refused_before_the_run(no_gpu, arguments, message):
    assert message in bench(*arguments, status=2)
