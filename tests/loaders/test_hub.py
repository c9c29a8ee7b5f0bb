"""Models named on the Hub, through the real huggingface_hub and a server on this machine."""

import os
import pty
import termios
import time
from pathlib import Path

import gguf
import numpy as np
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


def header_only(architecture="llama", kind="model", tensors=()):
    writer = gguf.GGUFWriter("header.gguf", architecture)
    writer.add_type(kind)
    for name in tensors:
        writer.add_tensor(name, np.zeros(8, np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return Path("header.gguf").read_bytes()


def text_of(name):
    return Path(locate(name)[0]).read_text()


def go_offline(monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)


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
    [("clip", "model", "a multimodal projector"), ("llama", "imatrix", "an importance matrix")],
)
def test_a_side_file_with_a_models_name_is_not_picked(hub, architecture, kind, cause):
    hub.publish("org/odd", {"m-F16.gguf": header_only(architecture, kind)})
    assert f"is no model, but {cause}" in refusal("inspect", "org/odd:F16")
    assert run_json("inspect", "hf://org/odd/m-F16.gguf")["architecture"] == architecture


def test_the_header_tells_a_draft_from_a_model_whatever_their_names(hub):
    mtp = ["blk.4.attn_norm.weight", "blk.4.nextn.eh_proj.weight"]
    model = header_only(tensors=["blk.0.attn_norm.weight", *mtp])
    picked = {
        "Q8_0": "m-MTP-Q8_0.gguf",
        "BF16": "m-BF16.gguf",
        "Q4_K_M": "m-IMatrix-Q4_K_M.gguf",
        "Q6_K": "m-Q6_K-imatrix.gguf",
        "Q5_0": "Projector-7B-Q5_0.gguf",
        "Q4_0": "m-Q4_0.gguf",
    }
    side_files = {
        "MTP/mtp-m-Q8_0.gguf": header_only(tensors=mtp),
        "dflash-m-BF16.gguf": header_only("dflash"),
        "m-assistant-Q4_0.gguf": header_only("gemma4-assistant"),
        "eagle3-m-Q2_K.gguf": header_only("eagle3"),
    }
    hub.publish("org/odd", {file: model + file.encode() for file in picked.values()} | side_files)
    assert {tag: Path(locate(f"org/odd:{tag}")[0]).name for tag in picked} == picked
    assert "has no Q2_K model" in refusal("inspect", "org/odd:Q2_K")
    assert hub.downloads == list(picked.values())


WORDS = {
    "Q4_K_P": "m-Q4_K_P.gguf",
    "Q4_K": "m-Q4_K.gguf",
    "i-mini": "m-APEX-I-Mini.gguf",
    "IQ4_XS-3.53bpw": "m-IQ4_XS-3.53bpw.gguf",
    "4.1bpw": "m-IQ4_XS-4.1bpw.gguf",
    "Q4_0": "m-Q4_0.gguf",
    "Q4_0-pure": "m-Q4_0-pure.gguf",
    "small-Q5_K_M": "small-Q5_K_M.gguf",
    "large": "large-Q5_K_M.gguf",
    "Q6_K": "m-q6_k.gguf",
}


def test_a_tag_is_any_word_of_a_name(hub):
    names = [*WORDS.values(), "m-APEX-I-Minimal.gguf", "m-q6_k-00001-of-00001.gguf"]
    hub.publish("org/words", {name: name.encode() for name in names})
    assert {tag: text_of(f"org/words:{tag}") for tag in WORDS} == WORDS
    assert "has 2 IQ4_XS models" in refusal("inspect", "org/words:IQ4_XS")
    assert "has no K_P model" in refusal("inspect", "org/words:K_P")


def test_no_tag_means_what_it_does_to_llama_cpp(hub):
    names = ["m-Q4_K_M.gguf", "m-Q8_0.gguf", "m-Q2_K.gguf"]
    while names:
        hub.publish("org/few", {name: name.encode() for name in [*names, "mmproj-Q4_K_M.gguf"]})
        assert text_of("hf://org/few") == text_of("hf.co/org/few:latest") == names.pop(0)
    hub.publish("org/few", {"m.gguf": b"", "m-Q3_K_S.gguf": b""})
    assert "has 2 models" in refusal("inspect", "hf://org/few")


def test_addresses_from_a_browser_or_from_ollama(hub):
    hub.publish("org/many", {"a b/m+1.gguf": b"proposed"}, "refs/pr/1")
    site = "https://huggingface.co/org/many"
    meant = {
        "hf.co/org/many:Q2_K": "m-Q2_K.gguf",
        "huggingface.co/org/many:plain.gguf": "plain.gguf",
        "https://hf.co/org/many/": "m-Q4_K_M.gguf",
        f"{hub.url}/org/many": "m-Q4_K_M.gguf",
        f"{site}?library=llama-cpp#usage": "m-Q4_K_M.gguf",
        f"{site}?show_file_info=m-BF16.gguf": "m-BF16.gguf",
        f"{site}/tree/main": "m-Q4_K_M.gguf",
        f"{site}/tree/main/Q6_K": "Q6_K/m.gguf",
        f"{site}/blob/main/m-Q2_K.gguf": "m-Q2_K.gguf",
        f"{site}/resolve/main/Q6_K/m.gguf?download=true": "Q6_K/m.gguf",
        f"{site}/blob/refs%2Fpr%2F1/a%20b/m%2B1.gguf": "proposed",
        f"{site}/resolve/refs/pr/1/a%20b/m+1.gguf": "proposed",
    }
    assert {name: text_of(name) for name in meant} == meant
    assert "not the address of a model" in refusal("inspect", "https://hf.co/datasets/org/many")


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


def test_the_cache_serves_offline(hub, monkeypatch):
    path, _ = locate("org/tiny:Q8_0")
    hub.requests.clear()
    go_offline(monkeypatch)
    assert locate("org/tiny:Q8_0")[0] == locate(f"hf://org/tiny/Q8_0/{SHARDS[0].name}")[0] == path
    message = refusal("inspect", NAME)
    assert "the cached copy" in message and "OFFLINE is set" in message and "has Q8_0" in message
    assert "not cached: HF_HUB_OFFLINE is set" in refusal("inspect", "org/many:Q4_0")
    assert hub.requests == []


@pytest.mark.parametrize("cause", ["401", "503", "timed out", "refused", "no longer has"])
def test_the_cache_stands_in_for_the_hub_with_a_warning(hub, monkeypatch, cause):
    path, _ = locate(NAME)
    monkeypatch.setattr(time, "sleep", lambda _: pytest.fail("it waits to try again"))
    if cause == "refused":
        hub.stop()
    elif cause == "timed out":
        monkeypatch.setattr(constants, "HF_HUB_ETAG_TIMEOUT", 0.2)
        hub.trouble = lambda *_: hub.stopping.wait()
    elif cause == "no longer has":
        hub.publish("org/tiny", {"README.md": b""})
    else:
        hub.trouble = lambda *_: int(cause)
    with pytest.warns(qpack.QpackWarning, match=f"using the cached {MODEL.name}.*{cause}"):
        assert locate(NAME)[0] == path
    assert "error: " in refusal("inspect", "org/tiny:Q8_0")


def test_a_hub_that_is_silent_about_a_file_ends_the_command(hub, monkeypatch):
    def silence(method, file):
        monkeypatch.setattr(time, "sleep", lambda _: pytest.fail("it waits to try again"))
        return hub.stopping.wait() if file else None

    monkeypatch.setattr(constants, "HF_HUB_ETAG_TIMEOUT", 1)
    hub.trouble = silence
    assert "timed out" in refusal("inspect", NAME)


@pytest.mark.parametrize("data", [b"in git", b"in LFS" * 99], ids=["git", "lfs"])
def test_wrong_bytes_are_neither_used_nor_kept(hub, monkeypatch, data):
    hub.publish("org/new", {"m-Q8_0.gguf": data})
    hub.trouble = lambda method, file: data.upper() if file else None
    assert "does not have the checksum" in refusal("inspect", "org/new:Q8_0")
    assert not list(Path(constants.HF_HUB_CACHE).glob("*/blobs/*"))
    hub.trouble = lambda *_: None
    path = Path(locate("org/new:Q8_0")[0])
    assert path.read_bytes() == data
    with monkeypatch.context() as patch:
        patch.setattr("hashlib.file_digest", lambda *_: pytest.fail("it reads the file again"))
        locate("org/new:Q8_0")


ORIGINAL, EDITED = b"original" * 99, b"my edits" * 99


def copies_of(data, folder):
    files = (path for path in folder.rglob("*") if path.is_file() and not path.is_symlink())
    return [path for path in files if path.read_bytes() == data]


@pytest.fixture(params=["same commit", "later commit", "shared blob", "own file", "no links"])
def edited(request, hub, monkeypatch, tmp_path):
    """The path of a cached file that was then edited, in each way that a cache can hold one."""
    if request.param == "no links":
        monkeypatch.setattr("huggingface_hub.file_download.are_symlinks_supported", lambda _: False)
    hub.publish("org/new", {"m-Q8_0.gguf": ORIGINAL})
    path = Path(locate("org/new:Q8_0")[0])
    moved = {"shared blob": tmp_path / "home/hub/shared", "own file": tmp_path / "mine.gguf"}
    if request.param in moved:
        blob = path.resolve()
        blob.symlink_to(blob.rename(moved[request.param]))
    elif request.param == "later commit":
        hub.publish("org/new", {"m-Q8_0.gguf": ORIGINAL, "README.md": b"new"})
    path.write_bytes(EDITED)
    os.utime(path, (0, 0))
    return path


def test_an_edited_file_is_set_aside_once_it_has_a_replacement(hub, edited, tmp_path):
    with pytest.warns(qpack.QpackWarning, match="downloaded again") as caught:
        assert text_of("org/new:Q8_0") == ORIGINAL.decode()
    kept = Path(str(caught[0].message).rpartition(" is now ")[2])
    assert kept.read_bytes() == EDITED
    assert len(copies_of(EDITED, tmp_path)) == len(copies_of(ORIGINAL, tmp_path)) == 1
    hub.downloads.clear()
    assert text_of("org/new:Q8_0") == ORIGINAL.decode() and hub.downloads == []


@pytest.mark.parametrize("answer", [403, ORIGINAL.upper()], ids=["refused", "damaged"])
def test_an_edited_file_stays_if_it_gets_no_replacement(hub, edited, tmp_path, answer):
    hub.trouble = lambda method, file: answer if file and method == "GET" else None
    assert "does not have the Hub's checksum, and is left" in refusal("inspect", "org/new:Q8_0")
    assert edited.read_bytes() == EDITED
    assert not copies_of(ORIGINAL.upper(), tmp_path)


@pytest.mark.parametrize("checksum", ["*" * 64, "", "abc123"])
def test_a_withheld_checksum_condemns_no_file(hub, checksum):
    hub.listed_sha256 = checksum
    path, _ = locate(NAME)
    hub.gated.add("org/tiny")
    assert locate(NAME)[0] == path and hub.downloads == [MODEL.name]


@pytest.mark.parametrize("damage", [bytes(40), b"", b"\xff" * 40, b"a" * 5000, b"/", b"../refs"])
def test_a_damaged_ref_hides_no_model(hub, monkeypatch, damage):
    paths = {name: locate(name)[0] for name in (NAME, "org/many:Q2_K")}
    ref = Path(constants.HF_HUB_CACHE, "models--org--tiny/refs/main")
    commit = ref.read_text()
    for damaged in (ref, ref.with_name("other")):
        damaged.write_bytes(damage)
    listed = {model["file"] for model in run_json("list")["models"] if model["origin"] == "hub"}
    assert listed == set(paths.values())
    with monkeypatch.context() as patch:
        go_offline(patch)
        assert locate(NAME)[0] == paths[NAME]
    assert locate(NAME)[0] == paths[NAME] and ref.read_text() == commit


@pytest.mark.parametrize("name", ["hf://org/original", "org/original:Q4_K_M", "original"])
def test_safetensors_are_named_as_such(hub, name):
    files = {"config.json": b"{}", "model-00001-of-00002.safetensors": b""}
    hub.publish("org/original", files)
    os.mkdir("original")
    for file in files:
        Path("original", file).touch()
    assert "original holds safetensors, and qpack reads GGUF" in refusal("inspect", name)
    assert hub.downloads == []
    hub.publish("org/original", files | {"m-Q8_0.gguf": b""})
    assert "it has Q8_0" in refusal("inspect", "org/original:Q4_K_M")


def test_the_cache_has_the_latest_whole_copy_of_each_model(hub, monkeypatch):
    split = [f"m-BF16-0000{n}-of-00002.gguf" for n in (1, 2)]
    names = ["m-Q2_K.gguf", "m-Q8_0.gguf", *split]
    first = hub.publish("org/new", {name: f"old {name}".encode() for name in names})
    for tag in ("Q2_K", "Q8_0", "BF16"):
        locate(f"org/new:{tag}")
    hub.publish("org/new", {name: f"new {name}".encode() for name in names})
    hub.publish("org/new", {"m-Q2_K.gguf": b"proposed"}, "refs/pr/1")
    locate("org/new:Q8_0"), locate("org/new@refs%2Fpr%2F1:Q2_K")
    hub.trouble = lambda method, file: 403 if (method, file) == ("GET", split[1]) else None
    assert "403 Forbidden; HF_HUB_OFFLINE=1 uses the earlier" in refusal("inspect", "org/new:BF16")
    go_offline(monkeypatch)
    ages = [text_of(f"org/new:{tag}")[:3] for tag in ("Q2_K", "Q8_0", "BF16")]
    assert ages == ["old", "new", "old"]
    assert text_of("org/new@refs%2Fpr%2F1:Q2_K") == "proposed"
    assert text_of(f"org/new@{first}:Q8_0") == "old m-Q8_0.gguf"


def test_a_commit_between_two_shards_changes_nothing(hub):
    def commit(method, file):
        if method == "GET" and file:
            hub.publish("org/tiny", {"README.md": b"the shards are gone"})

    hub.trouble = commit
    assert run_json("diff", "org/tiny:Q8_0", SHARDS[0])["same"]


def test_what_the_hub_refuses(hub):
    hub.gated.add("org/tiny")
    assert "it is gated" in refusal("inspect", NAME)
    assert "no such repository" in refusal("inspect", "org/tyni:Q4_K_M")
    assert "no such revision" in refusal("inspect", "org/many@v2:Q4_K_M")
    hub.trouble = lambda _, file: 403 if file else None
    assert "answers 403 Forbidden" in refusal("inspect", "org/many:Q4_K_M")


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
        "hf://org/tiny@..%2Fx",
        "org/tiny:8b.ggfu",
        "ollama://org/tiny:Q4_K_M",
        "http://127.0.0.1:1/org/tiny",
    ],
)
def test_a_mistyped_path_stays_off_the_network(hub, name):
    os.mkdir("models")
    assert name.removeprefix("./") in refusal("inspect", name)
    assert hub.requests == []


def test_a_local_file_comes_first(hub):
    assert "write hf://org/tiny\n" in refusal("inspect", "org/tiny")
    assert locate(Path(NAME)) == (Path(NAME), None)
    os.mkdir("org")
    assert f"write hf://{NAME}" in refusal("inspect", NAME)
    Path(NAME).touch()
    assert locate(NAME) == (NAME, None) and hub.requests == []


def test_a_terminal_shows_progress(hub, monkeypatch):
    monkeypatch.delenv("HF_HUB_DISABLE_PROGRESS_BARS", raising=False)
    screen, terminal = pty.openpty()
    termios.tcsetwinsize(terminal, (24, 100))
    assert finish(start("inspect", NAME, "--json", stderr=terminal)).stdout.startswith("{")
    os.close(terminal)
    with open(screen, "rb", buffering=0) as shown:
        assert f"{MODEL.name}: 100%".encode() in shown.read(4096)
