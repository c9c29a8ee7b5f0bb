"""The plan for every family on every architecture, as `qpack check` and a load both follow it."""

import json
import re
import shlex
import warnings

import msgspec
import pytest
from click.testing import CliRunner

import qpack
from qpack.cli import main
from qpack.loaders.engine.engine import Feed
from testing.engines import open_engine
from testing.models import forget_kernels, random_blocks, write_gguf
from testing.outlines import GEMMA3_27B, QWEN3_6_35B, QWEN3_30B, write_outline
from testing.products import make_artifact
from tests.support.commands import ROOT
from tests.support.files import forge
from tests.support.matrix import ARCHS
from tests.support.tiny_architectures import tiny_file

TENSORS = {"w": random_blocks("Q4_K", 20, 256), "norm": random_blocks("F32", 8)}


def check(*arguments):
    result = CliRunner().invoke(main, ["check", *map(str, arguments)], catch_exceptions=False)
    return result.exit_code, json.loads(result.stdout) if "--json" in arguments else result.output


@pytest.mark.parametrize("arch", ARCHS)
@pytest.mark.parametrize("variant", ["mma16", "row32", "row32-wide"])
@pytest.mark.parametrize("weightless", [False, True])
def test_every_family_on_every_architecture(interpreter, tmp_path, variant, arch, weightless):
    made_for = "sm_90" if variant == "mma16" else "sm_70"
    scales = "wide" if variant == "row32-wide" else None
    path = make_artifact(tmp_path, TENSORS, arch=made_for, scales=scales, weightless=weightless)
    runs, is_slower = variant != "mma16" or arch >= 75, variant != "mma16" and arch >= 75

    status, plan = check(path, "--arch", f"sm_{arch}", "--strict", "--json")
    assert (status, plan["ok"], plan["fallbacks"]) == ((0, True, []) if runs else (1, False, ["w"]))
    assert plan["tensors"][0]["path"] == (
        ("replayed" if weightless else "packed") if runs else "raw"
    )
    assert plan["tensors"][0]["layout"] == f"q4_k/{variant if runs else 'raw'}"
    assert len(plan["warnings"]) == (is_slower or not runs)

    gpu = interpreter(120)
    with warnings.catch_warnings(record=True, action="always", category=qpack.QpackWarning) as said:
        model = gpu.load(path, arch=f"sm_{arch}")
    assert len(said) == len(plan["warnings"])
    assert msgspec.to_builtins(model.report.tensors) == plan["tensors"]


def test_it_gives_the_memory_that_a_load_takes(interpreter, tmp_path):
    gpu, path = interpreter(), make_artifact(tmp_path, {"w": random_blocks("Q4_K", 1000, 256)})
    _, plan = check(path, "--json")
    with gpu.load(path):
        assert gpu.device.used == plan["gpu_bytes"] == 1008 * 144
    assert plan["gpu_bytes"] < gpu.device.peak <= plan["peak_gpu_bytes"]


def test_only_strict_makes_a_fallback_a_failure(tmp_path):
    status, text = check(path := make_artifact(tmp_path, TENSORS), "--arch", "sm_70")
    assert status == 0
    assert "FALLBACK: 1 tensor" in text and f"qpack convert {path} --arch sm_70" in text


@pytest.mark.parametrize("weightless", [False, True])
def test_the_command_in_the_warning_fixes_it(tmp_path, weightless):
    (folder := tmp_path / "my models").mkdir()
    path = make_artifact(folder, TENSORS, weightless=weightless)
    if not weightless:
        (folder / "model.gguf").unlink()
    _, plan = check(path, "--arch", "sm_70", "--json")
    _, *command = shlex.split(plan["warnings"][0].split("`")[1])
    assert CliRunner().invoke(main, command).exit_code == 0
    assert check(command[-1], "--arch", "sm_70", "--strict")[0] == 0


def test_strict_fails_on_an_unseen_layout_and_on_an_expanded_type(tmp_path, monkeypatch):
    forget_kernels(monkeypatch, "TQ2_0")
    source = write_gguf(tmp_path / "source.gguf", TENSORS)
    assert check(source, "--strict")[0] == 0
    assert check(forge.write_unseen(source, tmp_path / "future.qpack"), "--strict")[0] == 1
    assert check(make_artifact(tmp_path, {"w": random_blocks("TQ2_0", 4, 256)}), "--strict")[0] == 1


def test_a_missing_source_is_a_warning_unless_it_was_named(tmp_path):
    path = make_artifact(tmp_path, TENSORS, weightless=True)
    (tmp_path / "model.gguf").unlink()
    assert "a load would fail here" in check(path)[1]
    assert check(path, "--json")[1]["source_found"] is False
    assert check(path, "--source", tmp_path / "gone.gguf")[0] == 2


def test_a_bad_architecture_is_bad_usage(tmp_path):
    assert check(make_artifact(tmp_path, TENSORS), "--arch", "sm_61")[0] == 2


@pytest.mark.parametrize("gate", [["--strict"], ["--min-packed", "0"], ["--memory", "1TB"]])
@pytest.mark.parametrize(
    "spoil",
    [
        lambda source: source.unlink(),
        lambda source: forge.flip_bit(source, 40),
        lambda source: write_gguf(source, TENSORS | {"w": random_blocks("Q4_K", 20, 256, seed=1)}),
    ],
    ids=["missing", "another header", "a fine-tune"],
)
def test_a_gate_fails_where_a_load_would(tmp_path, spoil, gate):
    path = make_artifact(tmp_path, TENSORS, weightless=True)
    assert check(path, *gate)[0] == 0
    spoil(tmp_path / "model.gguf")
    with pytest.raises(qpack.QpackError):
        qpack.load(path, "cpu")
    status, found = check(path, *gate, "--json")
    assert (status, found["ok"], check(path)[0]) == (1, False, 0)
    assert found["failures"][0].startswith("a load would fail here")


@pytest.mark.parametrize("name", ["model.gguf", "model.qpack"])
def test_the_verdict_gives_each_path_s_share_of_the_quantized_bytes(tmp_path, name, monkeypatch):
    forget_kernels(monkeypatch, "TQ2_0")
    tensors = {
        "packed": random_blocks("Q4_K", 17, 256),
        "raw": random_blocks("Q8_0", 150, 32),
        "expanded": random_blocks("TQ2_0", 6, 256),
        "plain": random_blocks("F32", 9999),
    }
    make_artifact(tmp_path, tensors, arch="sm_70", only="packed")
    path = (tmp_path / name, "--arch", "sm_70")
    with_own_path = {"packed": 2448, "raw": 5100, "expanded": 396, "unsupported": 0}
    assert check(*path, "--json")[1]["quantized_bytes"] == with_own_path
    assert "30.8% packed, 64.2% raw, 5.0% expanded" in check(*path)[1].splitlines()[0]
    assert [check(*path, "--min-packed", p)[0] for p in ("30.8%", "30.9")] == [0, 1]


def test_raw_tensors_are_not_called_ok_and_all_packed_is_100(tmp_path):
    path = make_artifact(tmp_path, TENSORS | {"v": random_blocks("Q4_K", 1, 256)}, only="w")
    status, text = check(path, "--strict")
    assert status == 0 and text.startswith("PARTLY RAW: ")
    status, text = check(tmp_path / "model.gguf", "--min-packed", "100")
    assert status == 0 and text.startswith("OK: the quantized bytes run 100% packed, 0% raw")


def test_the_context_that_is_named_is_the_largest_that_fits():
    model = ROOT / "fixtures" / "tiny-llama-Q4_K_M.gguf"
    args = (model, "--memory", "640MB")
    status, text = check(*args, "--context", 10**6)
    largest = int(re.search(r"up to ([\d,]+) tokens would fit", text)[1].replace(",", ""))
    assert status == 1 and "the model's context length is" in text
    assert [check(*args, "--context", largest + more)[0] for more in (0, 1)] == [0, 1]
    found = check(*args, "--context", largest, "--json")[1]
    parts = [found[f"{name}_bytes"] for name in ("gpu", "cache", "working", "cuda")]
    assert found["total_gpu_bytes"] == sum(parts) <= 640_000_000
    least = found["peak_gpu_bytes"] + found["cuda_bytes"]
    status, text = check(model, "--memory", least - 1)
    assert status == 1 and "no context would fit" in text
    assert check(model, "--memory", least)[0] == 0


def test_sliding_and_recurrent_layers_count_by_their_own_size(tmp_path):
    found = check(write_outline(tmp_path, GEMMA3_27B), "--context", 32768, "--json")[1]
    # A sliding layer has its window, a chunk of the prompt, and a page at either end.
    assert found["cache_bytes"] == (10 * 32768 + 52 * (1024 + 2048 + 256)) * 2 * 16 * 128 * 2
    assert 19.5 < found["total_gpu_bytes"] / 2**30 < 20.5
    found = check(write_outline(tmp_path, QWEN3_6_35B), "--context", 1000, "--json")[1]
    assert found["cache_bytes"] == 10 * 1024 * 2 * 2 * 256 * 2 + 30 * (
        4 * 32 * 128**2 + 4 * 8192 * 3
    )


def test_a_model_that_does_not_fit_is_told_how_it_would_run(tmp_path):
    path = write_outline(tmp_path, QWEN3_30B)
    status, text = check(path, "--arch", "3060")
    answer, how = text.splitlines()[:2]
    assert status == 1 and re.fullmatch(r"DOES NOT FIT: it needs 1\d\.\d GiB, .* 12.0 GiB", answer)
    assert re.search(r"1\d\.\d GiB in host memory, and 6\d% of the experts cached", how)
    status, found = check(path, "--memory", "12GiB", "--offload", "--context", 32768, "--json")
    assert (status, found["fits"], found["ok"]) == (0, True, True)
    assert 0.99 < found["total_gpu_bytes"] / (12 << 30) <= 1 and 0.3 < found["cached_share"] < 0.5
    assert found["host_bytes"] == sum(
        t["nbytes"] for t in found["tensors"] if t["home"] == "pinned"
    )
    assert check(path, "--arch", "3060", "--offload")[1].startswith("FITS WITH OFFLOADING: ")
    status, text = check(path, "--memory", "2GiB", "--offload", "--context", 32768)
    assert status == 1 and "offloading would not help" in text
    status, text = check(path, "--arch", "4090")
    assert status == 0 and text.startswith("FITS: ")
    assert check(path, "--offload")[0] == 2


@pytest.mark.parametrize(
    ("words", "arch", "gib"),
    [
        (["4090"], "sm_89", 24),
        (["NVIDIA GeForce RTX 4070 Ti SUPER"], "sm_89", 16),
        (["rtx3060"], "sm_86", 12),
        (["A100-80GB"], "sm_80", 80),
        (["5090", "--memory", "8GiB"], "sm_120", 8),
    ],
)
def test_a_card_s_name_gives_its_architecture_and_memory(tmp_path, words, arch, gib):
    found = check(make_artifact(tmp_path, TENSORS), "--arch", *words, "--json")[1]
    assert (found["arch"], found["memory_bytes"]) == (arch, gib << 30)


@pytest.mark.parametrize(
    ("flag", "value", "message"),
    [
        ("--min-packed", "nan", "not a percentage"),
        ("--min-packed", "101", "not a percentage"),
        ("--min-packed", "most", "not a percentage"),
        ("--memory", "lots", "not a size"),
        ("--arch", "4091", "or a card that qpack knows"),
        ("--context", "0", "not in the range"),
        (
            "--context",
            "8",
            "cannot size the cache: the model has no positive number at 'llama.block",
        ),
    ],
)
def test_a_limit_that_cannot_be_judged_is_an_error(tmp_path, flag, value, message):
    status, text = check(make_artifact(tmp_path, TENSORS), flag, value)
    assert status == 2 and message in text


@pytest.mark.parametrize("name, is_mapped", [("model.qpack", True), ("model.gguf", False)])
def test_the_cpus_forecast_is_what_a_load_does(tmp_path, name, is_mapped):
    make_artifact(tmp_path, TENSORS)
    status, found = check(tmp_path / name, "--arch", "cpu", "--json")
    report = qpack.load(tmp_path / name, "cpu").report
    assert (status, found["device"], found["fits"]) == (0, "cpu", None)
    assert found["tensors"] == msgspec.to_builtins(report.tensors)
    assert found["weight_bytes"] == report.nbytes
    assert found["mapped_bytes"] == (report.tensors[0].nbytes if is_mapped else 0)


def test_the_cpus_forecast_counts_ram(tmp_path):
    path = write_outline(tmp_path, QWEN3_30B)
    arguments = (path, "--arch", "cpu", "--context", 8192)
    _, found = check(*arguments, "--json")
    # A key and a value, each 128 float16 numbers and an exponent's byte, for 48 layers of 4 heads.
    assert found["cache_bytes"] == 8192 * 2 * (128 * 2 + 1) * 48 * 4
    parts = ("weight_bytes", "cache_bytes", "working_bytes", "process_bytes")
    assert found["total_bytes"] == sum(found[part] for part in parts)
    status, exactly = check(*arguments, "--memory", found["total_bytes"], "--json")
    assert (status, exactly["fits"], exactly["largest_context"]) == (0, True, 8192)
    status, text = check(*arguments, "--memory", "8GiB")
    assert status == 1 and text.startswith("DOES NOT FIT")
    assert "from the disk" in text and "qpack convert" in text and "CUDA" not in text
    assert check(*arguments, "--memory", "8GiB", "--offload")[0] == 2


@pytest.mark.parametrize(
    "name", ["gemma4_text", "other/deepseek_v3", "other/qwen3_5_text", "recorded/qwen4_exp_text"]
)
@pytest.mark.parametrize("context", [3, 1024])
def test_it_sizes_the_largest_cache_that_a_sequence_has(name, context):
    path = tiny_file(name)
    engine = open_engine(path, context, activations="int8")
    sequence, sizes = engine.new_sequence(), []
    engine.logits([Feed(sequence, [1] * context)], lambda *_: sizes.append(sequence.nbytes))
    said = check(path, "--arch", "cpu", "--context", context, "--json")[1]["cache_bytes"]
    assert 0 <= said - max(sizes) <= engine.cache_layout.sliding_page_bytes
