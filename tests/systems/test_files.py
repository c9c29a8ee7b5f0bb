"""The file tools, and what they promise when a write goes wrong."""

import errno
import hashlib
import json
import os
import shutil
import sqlite3
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

import gguf
import numpy as np
import platformdirs
import pytest
from commands import PIPES, on_windows, run, run_program

import qpack
from qpack.system import console, files

pytestmark = pytest.mark.usefixtures("folder")
REPLACE = ("convert", "model.gguf", "-o", "out", "--force")
PAUSED_CONVERSION = """
import qpack, time
def pause(*_):
    print("paused", flush=True)
    time.sleep(100)
qpack.convert("model.gguf", "out", force=True, progress=pause)
"""


def names():
    return sorted(os.listdir())


@pytest.fixture
def earlier():
    """Checks afterwards that the output is as it was, and that nothing is left behind."""
    Path("out").write_text("earlier")
    yield
    assert Path("out").read_text() == "earlier"
    assert names() == ["model.gguf", "out"]


def test_a_round_trip_with_any_letters_in_names_and_output(folder):
    name = "Ελληνικά 🦊.qpack"
    assert name.encode() in run_program("convert", str(folder / "model.gguf"), "-o", name)
    assert "intact" in run("verify", name)
    assert "llama" in run("inspect", name)
    run("diff", "model.gguf", name)
    run("unpack", name, "-o", "привет.gguf")
    assert Path("привет.gguf").read_bytes() == Path("model.gguf").read_bytes()
    assert names() == ["model.gguf", name, "привет.gguf"]


def test_an_artifact_from_linux_is_intact_and_unpacks(golden):
    run("unpack", golden / "mma16.qpack", "-o", "mixed.gguf")
    assert Path("mixed.gguf").read_bytes() == (golden / "mixed.gguf").read_bytes()
    assert "intact" in run("verify", golden / "mma16.qpack")


def test_shards_replace_earlier_ones_unless_one_is_open(golden):
    os.mkdir("shards")
    unpack = ("unpack", golden / "mma16-split.qpack", "-o", "shards", "--force")
    run(*unpack)
    shards = {path: path.read_bytes() for path in Path("shards").iterdir()}
    assert len(shards) > 1
    assert all(content == (golden / path.name).read_bytes() for path, content in shards.items())
    last = max(shards)
    last.write_text("earlier")
    if sys.platform == "win32":
        with last.open():
            assert f"{last.name}: it is open in another program" in run(*unpack, status=2)
    run(*unpack)
    assert {path: path.read_bytes() for path in Path("shards").iterdir()} == shards


def test_a_killed_conversion_leaves_the_earlier_file_and_the_next_clears_up():
    Path("out").write_text("earlier")
    with subprocess.Popen([sys.executable, "-c", PAUSED_CONVERSION], **PIPES) as process:
        assert process.stdout.readline().strip() == b"paused"
        run("convert", "model.gguf", "-o", "other")
        assert len(names()) == 4
        process.kill()
    assert Path("out").read_text() == "earlier"
    run("convert", "model.gguf", "-o", "other", "--force")
    assert names() == ["model.gguf", "other", "out"]


def test_ctrl_c(earlier):
    def interrupt(*_):
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        qpack.convert("model.gguf", "out", force=True, progress=interrupt)


@pytest.mark.parametrize(
    ("module", "call", "code"),
    [(files, "write_at", errno.ENOSPC), (os, "fsync", errno.EIO), (files, "replace", errno.EIO)],
)
def test_a_failed_system_call(earlier, monkeypatch, module, call, code):
    def fail(*_):
        raise OSError(code, os.strerror(code))

    monkeypatch.setattr(module, call, fail)
    assert f"cannot write out: {os.strerror(code)}" in run(*REPLACE, status=2)


def test_of_two_conversions_to_one_path_the_later_waits():
    half_written = threading.Event()
    may_finish = threading.Event()

    def wait(*_):
        half_written.set()
        assert may_finish.wait(60)

    with ThreadPoolExecutor(2) as pool:
        first = pool.submit(qpack.convert, "model.gguf", "out", force=True, progress=wait)
        assert half_written.wait(60)
        second = pool.submit(qpack.convert, "model.gguf", "out", force=True, arch="sm_70")
        with pytest.raises(TimeoutError):
            second.result(timeout=0.5)
        may_finish.set()
    assert first.result().target.family != second.result().target.family
    assert "row32" in run("inspect", "out", "--json")
    assert "intact" in run("verify", "out")
    assert names() == ["model.gguf", "out"]


def test_the_input_is_never_overwritten():
    spelling = "MODEL.GGUF" if os.path.exists("MODEL.GGUF") else "./model.gguf"
    assert "is the input" in run("convert", "model.gguf", "-o", spelling, "--force", status=2)


def test_the_shell_reads_a_suggested_command_as_it_was_meant(folder):
    words = [str(folder / "a&b.gguf"), os.path.join("models", "plain.gguf"), "x=1;y"]
    echo = [sys.executable, "-c", "import json, sys; print(json.dumps(sys.argv[1:]))"]
    printed = subprocess.check_output(console.command_line([*echo, *words]), shell=True, input=b"")
    assert json.loads(printed) == words


@on_windows
def test_an_output_that_is_open_elsewhere_is_refused_before_the_work(earlier):
    with open("out"), pytest.raises(qpack.QpackError, match="out: it is open in another program"):
        qpack.convert("model.gguf", "out", force=True, progress=lambda *_: pytest.fail("it began"))


@on_windows
def test_an_output_that_is_opened_meanwhile_is_left_whole(earlier):
    readers = []

    def open_it(*_):
        readers.append(Path("out").open())  # noqa: SIM115

    with pytest.raises(qpack.QpackError, match="out: it is open in another program"):
        qpack.convert("model.gguf", "out", force=True, progress=open_it)
    for reader in readers:
        reader.close()


@on_windows
def test_an_input_that_is_still_being_written_is_refused():
    with open("model.gguf", "ab"):
        assert "model.gguf: it is open in another program" in run("inspect", "model.gguf", status=2)


@on_windows
def test_nothing_can_write_to_an_input():
    def meddle(*_):
        with pytest.raises(PermissionError):
            os.truncate("model.gguf", 0)

    qpack.convert("model.gguf", "out", progress=meddle)


def test_a_tensor_past_4_gib_is_read_from_its_own_place():
    writer = gguf.GGUFWriter("large.gguf", "llama")
    last = np.arange(64, dtype=np.float32).reshape(2, 32)
    writer.add_tensor_info("hole", (1 << 15, 1 << 15), np.dtype("float32"), 1 << 32)
    writer.add_tensor_info("last", last.shape, last.dtype, last.nbytes)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    writer.close()
    offset = -(-os.path.getsize("large.gguf") // 32) * 32 + (1 << 32)
    fd = files.open_to_write(Path("large.gguf"))
    assert files.write_at(fd, memoryview(last.tobytes()), offset) == last.nbytes
    os.close(fd)
    fd = files.open_to_read(Path("large.gguf"))
    found = bytearray(last.nbytes + 1)
    assert files.read_at(fd, memoryview(found), offset) == last.nbytes
    assert files.read_at(fd, memoryview(found), offset + last.nbytes) == 0
    os.close(fd)
    assert found[:-1] == last.tobytes()
    assert "last" in run("inspect", "large.gguf", "--json")
    os.remove("large.gguf")


def test_the_models_of_ollama_and_lm_studio_are_found(folder, monkeypatch):
    def put(path, content):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content)

    for variable in ("HOME", "USERPROFILE"):
        monkeypatch.setenv(variable, str(folder))
    monkeypatch.delenv("OLLAMA_MODELS", raising=False)
    model = Path("model.gguf").read_bytes()
    digest = hashlib.sha256(model).hexdigest()
    layer = {"mediaType": "application/vnd.ollama.image.model", "digest": f"sha256:{digest}"}
    store = folder / ".ollama" / "models"
    put(store / "blobs" / f"sha256-{digest}", model)
    manifest = json.dumps({"layers": [layer]}).encode()
    tags = "manifests/registry.ollama.ai/library/tiny"
    put(store / tags / "1m", manifest)
    moved = folder / "größer"
    put(
        folder / ".lmstudio" / "settings.json", json.dumps({"downloadsFolder": str(moved)}).encode()
    )
    in_studio = [folder / ".lmstudio" / "models" / "org" / "repo" / "a.gguf", moved / "b.gguf"]
    for path in in_studio:
        put(path, model)
    # Ollama's app keeps a store that has been moved in its settings.
    shutil.copytree(store / "blobs", moved / "ollama" / "blobs")
    put(moved / "ollama" / tags / "moved", manifest)
    (folder / "app").mkdir()
    monkeypatch.setattr(platformdirs, "user_data_path", lambda *_, **__: folder / "app")
    with closing(sqlite3.connect(folder / "app" / "db.sqlite")) as database, database:
        database.execute("CREATE TABLE settings (id INTEGER, models TEXT)")
        database.execute("INSERT INTO settings VALUES (1, ?)", [str(moved / "ollama")])
    listing = run("list")
    assert all(str(name) in listing for name in ["tiny:1m", "tiny:moved", *in_studio])
    run("convert", "tiny:1m")
    assert "intact" in run("verify", "tiny-1m.qpack")
