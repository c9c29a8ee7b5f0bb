"""Models that Ollama or LM Studio has downloaded, folders, and `qpack list`."""

import json
import os
import shutil
from pathlib import Path

import pytest

from qpack.loaders.sources import locate, ollama
from testing.models import random_blocks, write_gguf
from tests.support.commands import ROOT, refusal, run, run_json
from tests.support.hub import local_hub
from tests.support.ollama import blob, manifest_of, pull, put

MODEL = ROOT / "fixtures" / "tiny-llama-Q4_K_M.gguf"
SHARDS = sorted((ROOT / "fixtures" / "golden").glob("split-*.gguf"))
LIBRARY = "manifests/registry.ollama.ai/library"


@pytest.fixture(autouse=True)
def hub(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path / "user"))
    with local_hub(monkeypatch, tmp_path / "home") as hub:
        yield hub


def side_file(path):
    path.parent.mkdir(parents=True, exist_ok=True)
    return write_gguf(path, {"v.weight": random_blocks("F32", 2, 8)}, "clip")


def test_ollamas_names(hub):
    places = {
        f"{LIBRARY}/smol/135m": ["smol:135m", "ollama://smol:135m", "SMOL:135M"],
        f"{LIBRARY}/qwen2.5/latest": ["qwen2.5", "ollama://qwen2.5", "qwen2.5:latest"],
        "manifests/registry.ollama.ai/me/m/v1.x": ["me/m:v1.x", "ollama.com/me/m:v1.x"],
        "manifests/hf.co/org/repo/Q8_0": ["hf.co/org/repo:Q8_0", "huggingface.co/org/repo:q8_0"],
        "manifests-v2/host%3A5000/team/m/latest": ["host:5000/team/m"],
    }
    for place, names in places.items():
        pull(place, projector=b"other", model=place.encode(), template=b"{{ .Prompt }}")
        assert {Path(locate(name)[0]).read_text() for name in names} == {place}
    assert "it has smol:135m; `ollama pull smol:1b` gets it" in refusal("inspect", "smol:1b")
    assert "it has smol:135m" in refusal("inspect", "smol")
    assert "Ollama has no other:1b in" in refusal("inspect", "other:1b")
    assert locate(put("smol:135m", b"").name) == ("smol:135m", None)
    assert hub.requests == []


def test_the_users_own_store_is_the_default(monkeypatch, tmp_path):
    monkeypatch.delenv("OLLAMA_MODELS")
    pull(f"{LIBRARY}/smol/135m", model=b"weights")
    assert Path(locate("smol:135m")[0]).parent == tmp_path / "user/.ollama/models/blobs"


def test_a_newer_store_links_to_a_list_of_manifests():
    pull(f"{LIBRARY}/smol/135m", model=b"stale")
    variants = [
        {"digest": f"sha256:{'0' * 64}", "runner": "mlx"},
        {"digest": blob(manifest_of(model=b"own form")), "runner": "ollama"},
        {"digest": blob(manifest_of(model=b"usual form")), "runner": "llamacpp"},
    ]
    listing = blob(json.dumps({"manifests": variants}).encode())
    link = ollama.stores()[0] / "manifests-v2/ollama.com/library/smol/135m"
    link.parent.mkdir(parents=True)
    link.symlink_to(f"../../../../blobs/{listing.replace(':', '-')}")
    assert Path(locate("smol:135m")[0]).read_text() == "usual form"


def test_what_ollama_has_but_qpack_cannot_open():
    pull(f"{LIBRARY}/big/cloud")
    pull(f"{LIBRARY}/tuned/latest", model=b"base", adapter=b"lora")
    pull(f"{LIBRARY}/gone/latest", model=b"gone")
    os.remove(locate("gone")[0])
    outside = manifest_of(model=b"x").replace(b"sha256:", b"../../sha256:")
    put(ollama.stores()[0] / LIBRARY / "outside/latest", outside)
    put(ollama.stores()[0] / LIBRARY / "cut/latest", outside[:20])
    causes = {"big:cloud": "has no GGUF", "tuned": "LoRA adapter", "gone": "lacks its blob"}
    for name, cause in (causes | dict.fromkeys(["outside", "cut"], "is damaged")).items():
        assert cause in refusal("inspect", name)


def test_convert_names_its_output_after_the_model():
    for name in ("a/latest", "smol/135m"):
        pull(f"{LIBRARY}/{name}", model=MODEL.read_bytes())
    assert run_json("convert", "smol:135m", "--weightless")["output"] == "smol-135m.qpack"
    assert run_json("verify", "smol-135m.qpack", "--source", "smol:135m")["source_checked"]
    assert run_json("convert", locate("a")[0], "--dry-run")["output"] == "a.qpack"


def test_a_folder_with_one_model():
    folder = Path("maker/tiny-GGUF")
    model = put(folder / "tiny-MTP-Q4_K_M.gguf", MODEL.read_bytes())
    side_file(folder / "vision-F16.gguf")
    for name in ("mmproj-F16.gguf", "._tiny.gguf", "other.gguf.part", ".cache/old.gguf"):
        put(folder / name, b"")
    assert locate(folder)[0] == locate("maker")[0] == locate(f"{folder}/")[0] == str(model)
    assert run_json("convert", folder, "--dry-run")["output"] == "tiny-MTP-Q4_K_M.qpack"
    for shard in SHARDS:
        put(folder / "Q8_0" / shard.name, shard.read_bytes())
    assert run_json("diff", folder / "Q8_0", SHARDS[0])["same"]
    listed = f"holds 2 models, so name one: {folder}/Q8_0/{SHARDS[0].name}, {model}\n"
    assert refusal("inspect", folder).endswith(listed)
    os.remove(folder / "Q8_0" / SHARDS[0].name)
    assert "shard 1 of 2 is missing" in refusal("inspect", folder / "Q8_0")


def test_list(hub, tmp_path):
    assert run("list").stdout.startswith("No models") and run_json("list") == {"models": []}
    data, studio = MODEL.read_bytes(), tmp_path / "user/.lmstudio"
    files = {"a-Q4_K_M.gguf": data, "b-Q4_K_M.gguf": data + b"b", "lost-Q2_K.gguf": b"lost"}
    files |= {f"Q8_0/{shard.name}": shard.read_bytes() for shard in SHARDS}
    files["vision.gguf"] = side_file(studio / "models/maker/tiny/vision.gguf").read_bytes()
    hub.publish("org/tiny", files)
    paths = {file: locate(f"hf://org/tiny/{file}")[0] for file in files}
    os.remove(os.path.realpath(paths["lost-Q2_K.gguf"]))
    pull(f"{LIBRARY}/smol/135m", model=data)
    put(ollama.stores()[0] / LIBRARY / "cut/latest", b"{")
    cut = put(studio / "models/maker/tiny/cut.gguf", data[:100_000])
    put(studio / "settings.json", json.dumps({"downloadsFolder": str(tmp_path / "disk")}).encode())
    (other := tmp_path / "disk/maker/other/m.gguf").parent.mkdir(parents=True)
    write_gguf(other, {"w": random_blocks("Q5_0", 2, 32)}, "mamba")
    hub.requests.clear()

    rows = {row["name"]: row for row in run_json("list")["models"]}
    verdicts = {
        "hf://org/tiny:Q8_0": "no: ",
        "hf://org/tiny/a-Q4_K_M.gguf": "",
        "hf://org/tiny/b-Q4_K_M.gguf": "",
        "hf://org/tiny/lost-Q2_K.gguf": "blob is missing",
        "cut:latest": "is damaged",
        "smol:135m": "",
        str(cut): "truncated",
        str(other): "its architecture is 'mamba'",
    }
    assert list(rows) == list(verdicts) and hub.requests == []
    lines = run("list").stdout.splitlines()[1:]
    for line, (name, why_not) in zip(lines, verdicts.items(), strict=True):
        assert line.startswith(name) and rows[name]["runs"] == (not why_not) == line.endswith("yes")
        assert rows[name]["file"] is None or locate(name)[0] == rows[name]["file"]
        assert why_not in line
    facts = [rows["smol:135m"][key] for key in ("origin", "bytes", "architecture", "quantization")]
    assert facts == ["ollama", len(data), "llama", "Q4_K_M"]
    assert rows[str(other)]["quantization"] == "Q5_0"
    assert rows["hf://org/tiny:Q8_0"]["bytes"] == sum(shard.stat().st_size for shard in SHARDS)
    shutil.rmtree(studio)
    assert len(run_json("list")["models"]) == len(rows) - 2
