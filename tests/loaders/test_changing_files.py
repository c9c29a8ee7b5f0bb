"""A loaded model's file is overwritten, renamed or closed while it is in use."""

import os
import shutil

import numpy as np
import pytest

import qpack
from testing.models import forget_kernels, random_blocks, write_gguf
from testing.products import make_artifact, same_bits

BLOCKS = random_blocks("Q4_K", 8, 256)


def overwrite_keeping_the_time(path, tensors):
    """As `cp -p` does."""
    other, before = write_gguf(path.with_name("other"), tensors), path.stat()
    assert other.stat().st_size == before.st_size
    shutil.copyfile(other, path)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


@pytest.mark.parametrize("name", ["model.gguf", "model.qpack"])
@pytest.mark.parametrize(
    "use",
    [
        lambda w: w.dequantize(),
        lambda w: w.raw_blocks(),
        lambda w: w.rows([1]),
        lambda w: w.matmul(np.ones(256, np.float32)),
    ],
)
def test_other_weights_of_the_same_size_and_time_are_an_error(tmp_path, name, use):
    make_artifact(tmp_path, {"w": BLOCKS}, weightless=True)
    weight = qpack.load(tmp_path / name, "cpu")["w"]
    overwrite_keeping_the_time(
        tmp_path / "model.gguf", {"w": random_blocks("Q4_K", 8, 256, seed=1)}
    )
    with pytest.raises(qpack.DamageError, match="tensor 'w'"):
        use(weight)


def test_so_they_are_where_a_gpu_goes_back_to_the_file(gpu, tmp_path, monkeypatch):
    forget_kernels(monkeypatch, "TQ2_0")
    path = write_gguf(tmp_path / "m.gguf", {"w": random_blocks("TQ2_0", 8, 256)})
    with pytest.warns(qpack.FallbackWarning):
        weight = gpu.load(path)["w"]
    overwrite_keeping_the_time(path, {"w": random_blocks("TQ2_0", 8, 256, seed=1)})
    with pytest.raises(qpack.DamageError, match="changed after it was loaded"):
        weight.raw_blocks()


@pytest.mark.parametrize(
    "change",
    [os.utime, os.unlink, lambda p: p.chmod(0o600), lambda p: p.rename(p.with_name("moved"))],
)
def test_what_leaves_the_bytes_alone_is_no_error(tmp_path, change):
    path = write_gguf(tmp_path / "m.gguf", {"w": BLOCKS})
    weight = qpack.load(path, "cpu")["w"]
    change(path)
    assert same_bits(weight.dequantize(), BLOCKS.values)


@pytest.mark.parametrize("name", ["model.gguf", "model.qpack"])
def test_a_close_in_the_middle_of_a_read_never_reads_another_file(tmp_path, monkeypatch, name):
    make_artifact(tmp_path, {"w": BLOCKS})
    (tmp_path / "zeros").write_bytes(bytes(1 << 16))
    model, preadv, others = qpack.load(tmp_path / name, "cpu"), os.preadv, []

    def close_first(*args):
        model.close()
        others.extend(os.open(tmp_path / "zeros", os.O_RDONLY) for _ in range(8))
        return preadv(*args)

    monkeypatch.setattr(os, "preadv", close_first)
    assert same_bits(model["w"].dequantize(), BLOCKS.values)
    with pytest.raises(qpack.QpackError, match="is closed"):
        model["w"].dequantize()
    for fd in others:
        os.close(fd)
