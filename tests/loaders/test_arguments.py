"""A wrong argument is a QpackError that names it, and many names cost no more than their number."""

from fnmatch import fnmatchcase

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import qpack
from qpack.format_spec.base import globs
from testing.models import random_blocks, write_gguf
from tests.support.files import raw_gguf

X = np.ones((2, 256), np.float32)


@pytest.fixture
def path(tmp_path):
    return write_gguf(tmp_path / "m.gguf", {name: random_blocks("Q4_K", 4, 256) for name in "ab"})


@pytest.mark.parametrize("bad", [None, 3, ["m.gguf"], "m\0.gguf", b"m\0", "\ud800"], ids=ascii)
def test_what_is_no_path(path, bad):
    calls = [lambda: qpack.load(bad, "cpu"), lambda: qpack.convert(bad)]
    if bad is not None:
        calls += [lambda: qpack.load(path, "cpu", source=bad), lambda: qpack.convert(path, bad)]
    for call in calls:
        with pytest.raises(qpack.QpackError, match=r"must be a path|NUL"):
            call()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda p: qpack.load(p, "cpu", only=[1]), "only takes .* not 1"),
        (lambda p: qpack.load(p, "cpu", only=1), "only takes .* not 1"),
        (lambda p: qpack.load(p, "cpu", only=b"a"), "only takes .* not b'a'"),
        (lambda p: qpack.load(p, "cpu", only=[["a"]]), "only takes"),
        (lambda p: qpack.load(p, "cpu", shards={"*": "rows"}), "must be a qpack.Shard"),
        (lambda p: qpack.load(p, "cpu", shards={1: qpack.Shard("rows", 0, 1)}), "shards takes"),
        (lambda p: qpack.load(p, "cpu", shards=qpack.Shard("rows", 0, 1)), "shards must map"),
        (lambda p: qpack.load(p, "cpu", on_mismatch=X), "on_mismatch is"),
        (lambda p: qpack.load(p, "cpu")[["a"]], "no tensor"),
        (lambda p: qpack.convert(p, only=[None], dry_run=True), "only takes"),
        (lambda p: qpack.convert(p, progress=True, dry_run=True), "progress must be"),
        (lambda p: qpack.convert(p, arch=None, dry_run=True), "not a GPU architecture"),
        (lambda p: qpack.Shard("rows", "0", 2), "rank must be an integer"),
        (lambda p: qpack.Shard("rows", 0, 2.0), "ranks must be an integer"),
        (lambda p: qpack.Shard("rows", 0, 2, None), "multiple must be an integer"),
        (lambda p: qpack.fuse(None), "fuse takes"),
        (lambda p: qpack.fuse(3), "fuse takes"),
    ],
)
def test_a_wrong_option(path, call, message):
    with pytest.raises(qpack.QpackError, match=message):
        call(path)


def read_only(array):
    array.flags.writeable = False
    return array


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda w: w.dequantize(rows=slice(0.5)), "must be an integer"),
        (lambda w: w.dequantize(rows=slice("0", 1)), "must be an integer"),
        (lambda w: w.dequantize(rows=slice(0, 2, 1.0)), "must be an integer"),
        (lambda w: w.dequantize(rows=slice(0, 2, 0)), "no step"),
        (lambda w: w.matmul(X, out=read_only(np.empty((2, 4), "f4"))), "out is read-only"),
        (lambda w: w.matmul(torch.from_numpy(X), out=torch.empty(4).expand(2, 4)), "broadcast"),
    ],
)
def test_a_wrong_argument_of_a_weight(path, call, message):
    with pytest.raises(qpack.QpackError, match=message):
        call(qpack.load(path, "cpu")["a"])


def test_only_takes_a_generator_and_a_shard_takes_numpy_s_integers(path):
    half = qpack.Shard("rows", np.int64(1), np.uint8(2))
    model = qpack.load(path, "cpu", only=(name for name in "b"), shards={"b": half, "*": None})
    assert (list(model), model["b"].span[0]) == (["b"], range(2, 4))
    packed, _ = qpack.convert(path, only=iter("b"), dry_run=True).groups
    assert packed.tensors == ["b"]


@pytest.mark.parametrize("form", ["blk.{}.w[0]", "blk.{}.*", "*.{}.w"])
def test_a_glob_for_each_tensor_is_tried_on_few_names(tmp_path, monkeypatch, form):
    count, tried = 300, []
    names = [form.format(i).replace("*", "part") for i in range(count)]
    path = raw_gguf.write(tmp_path / "m", [raw_gguf.tensor(name, "F32", 2) for name in names])
    wanted = [form.format(i) for i in range(count)]
    monkeypatch.setattr(globs, "fnmatchcase", lambda *a: tried.append(a) or fnmatchcase(*a))
    shards = dict.fromkeys(wanted, qpack.Shard("rows", 0, 2))
    assert [w.shape for w in qpack.load(path, "cpu", only=wanted, shards=shards).values()] == [
        (1,)
    ] * count
    qpack.convert(path, only=wanted, dry_run=True)
    assert len(tried) == 3 * count


@given(st.sets(st.text("ab[]!", max_size=3)), st.text("ab*?[]!-", max_size=6))
def test_the_index_finds_what_trying_every_name_does(names, glob):
    expected = {name: glob for name in names if name == glob or fnmatchcase(name, glob)}
    if expected:
        assert globs.first_matches([glob], names, "only") == expected
    else:
        with pytest.raises(qpack.QpackError, match="matches no tensor"):
            globs.first_matches([glob], names, "only")
