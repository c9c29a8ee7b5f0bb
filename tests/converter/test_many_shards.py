"""A folder's shards are replaced together, and their number takes no descriptors."""

import errno
import os
import signal
from pathlib import Path

import pytest

import qpack
from qpack.format_spec.base.limits import MAX_SHARDS
from tests.support.commands import finish, refusal, run, start
from tests.support.files.artifacts import convert, names_in
from tests.support.files.raw_gguf import tensor, write_shards

COUNT = 3
RENAMES = range(1, 2 * COUNT + 1)
UNPACK = ("unpack", "new/model.qpack", "-o", "out", "--force")


def split_model(folder, count, seed=0):
    Path(folder).mkdir()
    groups = [[tensor(f"w{i}", "Q8_0", 1, 32, seed=2 * i + seed)] for i in range(count)]
    return write_shards(Path(folder), groups)


def contents(folder):
    return {path.name: path.read_bytes() for path in Path(folder).glob("*.gguf")}


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def old():
    split_model("out", COUNT, seed=1)
    convert(split_model("new", COUNT)[0])
    return contents("out")


def after_rename(number, act, monkeypatch):
    replace, calls = os.replace, []

    def replacing(*args):
        replace(*args)
        calls.append(args)
        if len(calls) == number:
            act()

    monkeypatch.setattr(os, "replace", replacing)


@pytest.mark.parametrize("number", RENAMES)
def test_ctrl_c_during_the_swap_lets_it_finish(old, monkeypatch, number):
    after_rename(number, lambda: signal.raise_signal(signal.SIGINT), monkeypatch)
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        run(*UNPACK, status=130)
    finally:
        signal.signal(signal.SIGINT, handler)
    assert contents("out") == contents("new") != old
    assert names_in(Path("out")) == sorted(old)


@pytest.mark.parametrize("number", RENAMES)
def test_a_failure_during_the_swap_puts_the_old_shards_back(old, monkeypatch, number):
    def fail():
        raise OSError(errno.EIO, os.strerror(errno.EIO))

    after_rename(number, fail, monkeypatch)
    assert "cannot write out: Input/output error" in refusal(*UNPACK)
    assert contents("out") == old
    assert names_in(Path("out")) == sorted(old)


def test_old_shards_that_cannot_be_put_back_are_kept(old, monkeypatch):
    def fail(*_):
        raise OSError(errno.EIO, os.strerror(errno.EIO))

    after_rename(COUNT, lambda: monkeypatch.setattr(os, "replace", fail), monkeypatch)
    assert "nor put its old shards back" in refusal(*UNPACK)
    assert {p.read_bytes() for p in Path("out").glob(".qpack-*.old-*")} == set(old.values())


@pytest.mark.parametrize("number", RENAMES[:-1])
def test_a_kill_leaves_no_mixture_and_the_next_run_mends_it(old, number):
    prelude = f"""
import itertools, os
replace, count = os.replace, itertools.count(1)
os.replace = lambda *a: (replace(*a), next(count) == {number} and os.kill(os.getpid(), 9))
"""
    assert finish(start(*UNPACK, prelude=prelude)).returncode == -signal.SIGKILL
    left = contents("out").items()
    assert left < old.items() or left < contents("new").items()
    for name, _ in left:
        with pytest.raises(qpack.QpackError, match="is missing"):
            qpack.load(Path("out", name), "cpu")
    run("convert", "new/model.qpack", "-o", "out/another.qpack")
    Path("out/another.qpack").unlink()
    assert {path.read_bytes() for path in Path("out").iterdir()} >= set(old.values())
    run(*UNPACK)
    assert contents("out") == contents("new")
    assert names_in(Path("out")) == sorted(old)


def test_each_shard_keeps_its_permissions(old):
    modes = dict(zip(sorted(Path("out").iterdir()), [0o600, 0o444, 0o664], strict=True))
    for path, mode in modes.items():
        path.chmod(mode)
    run(*UNPACK)
    assert {path: path.stat().st_mode & 0o777 for path in modes} == modes


def test_the_most_shards_need_few_descriptors():
    first = split_model("in", MAX_SHARDS)[0]
    limit = "import resource; resource.setrlimit(resource.RLIMIT_NOFILE, (128, 128))"
    load = f"""{limit}
import os, qpack
models = [qpack.load(path, "cpu") for path in ({str(first)!r}, "in/light")]
os.chdir("/")
assert all((w.dequantize() == models[1][name].dequantize()).all() for name, w in models[0].items())
os.chdir({os.getcwd()!r})
del models
"""
    for prelude, *command in [
        (limit, "convert", first, "-o", "whole"),
        (limit, "convert", first, "-o", "in/light", "--weightless"),
        (limit, "unpack", "in/light", "-o", "out"),
        (limit, "verify", "whole", "--source", "out"),
        (load, "diff", first, Path("out", first.name)),
    ]:
        result = finish(start(*command, prelude=prelude))
        assert result.returncode == 0, result.stderr


def test_a_late_shard_that_is_replaced_after_a_load_is_an_error():
    last = split_model("in", 40)[-1]
    model = qpack.load(last, "cpu")
    split_model("other", 40, seed=1)[-1].replace(last)
    with pytest.raises(qpack.DamageError, match="was replaced"):
        model["w39"].dequantize()
