"""The plan for every family on every architecture, as `qpack check` and a load both follow it."""

import json
import shlex
import warnings

import msgspec
import pytest
from click.testing import CliRunner

import qpack
from qpack.cli import main
from tests.loaders.gpu.test_compile import ARCHS
from tests.support import forge
from tests.support.models import random_blocks, write_gguf
from tests.support.products import make_artifact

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
    status, text = check(make_artifact(tmp_path, TENSORS), "--arch", "sm_70")
    assert status == 0
    assert "FALLBACK: 1 tensor" in text and "qpack convert model.gguf --arch sm_70" in text


@pytest.mark.parametrize("weightless", [False, True])
def test_the_command_in_the_warning_fixes_it(tmp_path, monkeypatch, weightless):
    monkeypatch.chdir(tmp_path)
    _, plan = check(
        make_artifact(tmp_path, TENSORS, weightless=weightless), "--arch", "sm_70", "--json"
    )
    _, *command = shlex.split(plan["warnings"][0].split("`")[1])
    assert CliRunner().invoke(main, command).exit_code == 0
    assert check(command[-1], "--arch", "sm_70", "--strict")[0] == 0


def test_strict_fails_on_an_unseen_layout_and_on_an_expanded_type(tmp_path):
    source = write_gguf(tmp_path / "source.gguf", TENSORS)
    assert check(source, "--strict")[0] == 0
    assert check(forge.write_unseen(source, tmp_path / "future.qpack"), "--strict")[0] == 1
    assert check(make_artifact(tmp_path, {"w": random_blocks("Q2_K", 4, 256)}), "--strict")[0] == 1


def test_a_missing_source_is_a_warning_unless_it_was_named(tmp_path):
    path = make_artifact(tmp_path, TENSORS, weightless=True)
    (tmp_path / "model.gguf").unlink()
    assert "a load would fail here" in check(path)[1]
    assert check(path, "--json")[1]["source_found"] is False
    assert check(path, "--source", tmp_path / "gone.gguf")[0] == 2


def test_a_bad_architecture_is_bad_usage(tmp_path):
    assert check(make_artifact(tmp_path, TENSORS), "--arch", "sm_61")[0] == 2
