"""Models named on the Hub, through the real huggingface_hub and a server on this machine."""

import os
import pty
import sys
import termios
import time
from pathlib import Path

import gguf
import pytest
from huggingface_hub import constants

import qpack
from qpack.loaders.sources import locate
from tests.support.commands import ROOT, finish, refusal, run, run_json, start
from tests.support.hub import local_hub

MODEL = ROOT / "fixtures" / "tiny-llama-Q4_K_M.gguf"
SHARDS = sorted((ROOT / "fixtures" / "golden").glob("split-*.gguf"))
NAME = "org/tiny:Q4_K_M"
OTHERS = [
    "m-Q4_K_M.gguf",
    "m-Q4_K_M.qpack",
    "m-Q2_K.gguf",
    "m-Q2_K_L.gguf",
    "m-UD-Q2_K_L.gguf",
    "m-UD-Q4_K_XL.gguf",
    "m_q4_0-it.gguf",
    "m-Q4_0_4_4.gguf",
    "m.IQ4_XS.gguf",
    "m-BF16.gguf",
    "m-MXFP4_MOE.gguf",
    "m-F32-to-Q3_K_S.gguf",
    "Q6_K/m.gguf",
    "m-Q5_0.qpack",
    "small-Q5_K_M.gguf",
    "large-Q5_K_M.gguf",
    "plain.gguf",
    "mmproj-m-F16.gguf",
    "m-Q4_K_M-mmproj.gguf",
    "m-F16.imatrix.gguf",
    "mtp-m-Q4_K_M.gguf",
    "F16.md",
]


@pytest.fixture
def hub(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    with local_hub(monkeypatch, tmp_path / "home") as hub:
        shards = {f"Q8_0/{shard.name}": shard.read_bytes() for shard in SHARDS}
        hub.publish("org/tiny", {MODEL.name: MODEL.read_bytes(), **shards})
        hub.publish("org/many", {name: name.encode() for name in OTHERS})
        yield hub


@pytest.mark.parametrize(
    ("quantization", "file"),
    {
        "Q4_K_M": "m-Q4_K_M.gguf",
        "q4_k_m": "m-Q4_K_M.gguf",
        "Q2_K": "m-Q2_K.gguf",
        "Q2_K_L": "m-Q2_K_L.gguf",
        "UD-Q2_K_L": "m-UD-Q2_K_L.gguf",
        "Q4_K_XL": "m-UD-Q4_K_XL.gguf",
        "Q4_0": "m_q4_0-it.gguf",
        "IQ4_XS": "m.IQ4_XS.gguf",
        "BF16": "m-BF16.gguf",
        "MXFP4_MOE": "m-MXFP4_MOE.gguf",
        "Q3_K_S": "m-F32-to-Q3_K_S.gguf",
        "Q6_K": "Q6_K/m.gguf",
        "Q5_0": "m-Q5_0.qpack",
    }.items(),
)
def test_a_quantization_picks_one_file(hub, quantization, file):
    path, source = locate(f"org/many:{quantization}")
    assert (Path(path).read_text(), source, hub.downloads) == (file, None, [file])


@pytest.mark.parametrize(
    ("name", "cause"),
    {
        "org/many:F16": "has no F16 model",
        "org/many:Q4_K": "has no Q4_K model",
        "org/many:Q5_K_M": "hf://org/many/FILE: large-Q5_K_M.gguf, small-Q5_K_M.gguf",
        "hf://org/many": "name one of the models",
        "hf://org/many/m.gguf": "has no file m.gguf",
    }.items(),
)
def test_an_unknown_or_ambiguous_name_lists_what_there_is(hub, name, cause):
    message = refusal("inspect", name)
    assert cause in message and hub.downloads == []
    assert message.endswith(
        "it has BF16, IQ4_XS, MXFP4_MOE, Q2_K, Q2_K_L, Q3_K_S, Q4_0, Q4_0_4_4, Q4_K_M, Q5_0, "
        "Q5_K_M, Q6_K, UD-Q2_K_L, UD-Q4_K_XL, plain.gguf\n"
    )


@pytest.mark.parametrize(
    ("architecture", "kind", "cause"),
    [("clip", "model", "a projector"), ("llama", "imatrix", "an importance matrix")],
)
def test_a_companion_with_a_models_name_is_not_picked(hub, architecture, kind, cause):
    writer = gguf.GGUFWriter("m-F16.gguf", architecture)
    writer.add_type(kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.close()
    hub.publish("org/odd", {"m-F16.gguf": Path("m-F16.gguf").read_bytes()})
    assert f"is {cause}, not a model" in refusal("inspect", "org/odd:F16")
    assert run_json("inspect", "hf://org/odd/m-F16.gguf")["architecture"] == architecture


@pytest.mark.parametrize("name", ["org/tiny:Q8_0", f"hf://org/tiny/Q8_0/{SHARDS[1].name}"])
def test_every_shard_comes(hub, name):
    assert run_json("diff", name, SHARDS[0])["same"]
    assert sorted(hub.downloads) == [f"Q8_0/{shard.name}" for shard in SHARDS]


def test_a_missing_shard_is_found_before_any_download(hub):
    hub.publish("org/part", {"m-Q8_0-00002-of-00002.gguf": b"GGUF"})
    assert "lacks the shard m-Q8_0-00001-of-00002.gguf" in refusal("inspect", "org/part:Q8_0")
    assert hub.downloads == []


def test_the_file_commands_share_one_download(hub):
    assert run_json("convert", NAME)["output"] == "tiny-llama-Q4_K_M.qpack"
    qpack.convert(f"hf://{NAME}", "light.qpack", weightless=True)
    assert run_json("inspect", NAME)["servable"] and run_json("check", NAME)["ok"]
    assert run_json("verify", "light.qpack", "--source", NAME)["source_checked"]
    run("unpack", "light.qpack", "--source", NAME, "-o", "back.gguf")
    assert Path("back.gguf").read_bytes() == MODEL.read_bytes()
    assert hub.downloads == [MODEL.name]


def test_load_takes_a_model_and_a_source(hub):
    qpack.convert(MODEL, "light.qpack", weightless=True)
    with qpack.load(NAME, "cpu") as named, qpack.load("light.qpack", "cpu", source=NAME) as light:
        assert Path(named.report.file).name == MODEL.name
        assert (
            named["output_norm.weight"].dequantize() == light["output_norm.weight"].dequantize()
        ).all()


def test_from_pretrained_takes_a_name(hub):
    model, _ = qpack.hf.from_pretrained(NAME, "cpu")
    with model.qpack:
        assert Path(model.qpack.report.file).name == MODEL.name


def test_generate_takes_a_name(hub):
    options = ["-p", "Once", "-n", "2", "--device", "cpu"]
    expected = run_json("generate", MODEL, *options)["tokens"]
    assert run_json("generate", NAME, *options)["tokens"] == expected


def test_a_weightless_artifact_brings_its_gguf(hub):
    qpack.convert(MODEL, "light.qpack", weightless=True)
    files = {"a/light.qpack": Path("light.qpack"), f"a/{MODEL.name}": MODEL}
    hub.publish("org/packed", {name: path.read_bytes() for name, path in files.items()})
    run("verify", "hf://org/packed/a/light.qpack", "--source", MODEL)
    assert hub.downloads == ["a/light.qpack"]
    run("unpack", "hf://org/packed/a/light.qpack", "-o", "back.gguf")
    assert Path("back.gguf").read_bytes() == MODEL.read_bytes()


def test_damage_is_still_an_answer(hub):
    qpack.convert(MODEL, "m.qpack")
    hub.publish("org/packed", {"m.qpack": Path("m.qpack").read_bytes()[:300]})
    assert not run_json("verify", "hf://org/packed/m.qpack", status=1)["ok"]


def test_revisions_and_updates(hub):
    hub.publish("org/new", {"m-Q8_0.gguf": b"first"})
    hub.publish("org/new", {"m-Q8_0.gguf": b"proposed"}, "refs/pr/1")
    assert Path(locate("org/new:Q8_0")[0]).read_text() == "first"
    assert Path(locate("hf://org/new@refs%2Fpr%2F1/m-Q8_0.gguf")[0]).read_text() == "proposed"
    hub.publish("org/new", {"m-Q8_0.gguf": b"second"})
    assert Path(locate("org/new:Q8_0")[0]).read_text() == "second"


@pytest.mark.parametrize("how", ["offline", "unreachable"])
def test_the_cache_serves_without_the_hub(hub, monkeypatch, how):
    path, _ = locate("org/tiny:Q8_0")
    hub.requests.clear()
    if how == "offline":
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    else:
        hub.stop()
        monkeypatch.setattr(time, "sleep", lambda _: pytest.fail("it waits to try again"))
    cause = "HF_HUB_OFFLINE is set" if how == "offline" else hub.url
    assert locate("org/tiny:Q8_0")[0] == locate(f"hf://org/tiny/Q8_0/{SHARDS[0].name}")[0] == path
    message = refusal("inspect", NAME)
    assert "the cached copy" in message and cause in message and "it has Q8_0" in message
    assert f"not cached: {cause}" in refusal("inspect", "org/many:Q4_0")
    assert hub.requests == []


def test_what_the_hub_refuses(hub):
    hub.gated.add("org/tiny")
    assert "it is gated" in refusal("inspect", NAME)
    assert "no such repository" in refusal("inspect", "org/tyni:Q4_K_M")
    assert "no such revision" in refusal("inspect", "org/many@v2:Q4_K_M")


@pytest.mark.parametrize(
    "name",
    [
        "org/tiny",
        "org/tiny.gguf",
        f"org/tiny/{MODEL.name}",
        "org/tiny:8b.gguf",
        "tiny:Q4_K_M",
        f"./{NAME}",
        f"../{NAME}",
        f"/{NAME}",
        f"~/{NAME}",
        "models/tiny:Q4_K_M",
        "hf://tiny.gguf",
    ],
)
def test_a_mistyped_path_stays_off_the_network(hub, name):
    os.mkdir("models")
    assert name.removeprefix("./") in refusal("inspect", name)
    assert hub.requests == []


def test_a_local_file_comes_first(hub):
    assert locate(Path(NAME)) == (Path(NAME), None)
    os.mkdir("org")
    assert f"write hf://{NAME}" in refusal("inspect", NAME)
    Path(NAME).touch()
    assert locate(NAME) == (NAME, None) and hub.requests == []


def test_without_the_extra(hub, monkeypatch):
    monkeypatch.setitem(sys.modules, "huggingface_hub", None)
    assert "hub extra" in refusal("inspect", NAME)
    run("inspect", MODEL)


def test_a_terminal_shows_progress(hub, monkeypatch):
    monkeypatch.delenv("HF_HUB_DISABLE_PROGRESS_BARS", raising=False)
    screen, terminal = pty.openpty()
    termios.tcsetwinsize(terminal, (24, 100))
    assert finish(start("inspect", NAME, "--json", stderr=terminal)).stdout.startswith("{")
    os.close(terminal)
    with open(screen, "rb", buffering=0) as shown:
        assert f"{MODEL.name}: 100%".encode() in shown.read(4096)
