"""Loading one rank's part of a weight."""

import numpy as np
import pytest

import qpack
from qpack.format_spec.artifact import manifest
from qpack.format_spec.store import Store
from testing.models import random_blocks
from testing.products import (
    EXACT,
    activations,
    make_artifact,
    relative_error,
    same_bits,
    true_product,
)

TENSORS = {
    "up.weight": random_blocks("Q4_K", 101, 768),
    "up.bias": random_blocks("F32", 101),
    "experts": random_blocks("Q8_0", 3, 21, 96),
}


@pytest.fixture(autouse=True)
def small_chunks(monkeypatch):
    monkeypatch.setattr(manifest, "CHUNK_BYTES", 3000)


def test_11008_columns_split_unevenly_on_block_boundaries():
    spans = [qpack.Shard("cols", rank, 4).span(11008, 256) for rank in range(4)]
    assert [len(span) // 256 for span in spans] == [11, 11, 11, 10]
    assert [column for span in spans for column in span] == list(range(11008))


@pytest.mark.parametrize("device", ["cpu", "cuda"])
@pytest.mark.parametrize("weightless", [False, True])
@pytest.mark.parametrize("by, axis", [("rows", -2), ("cols", -1)])
def test_the_parts_make_up_the_whole(gpu, tmp_path, device, weightless, by, axis):
    path = make_artifact(tmp_path, TENSORS, weightless=weightless)
    get, put = (np.asarray, np.array) if device == "cpu" else (gpu.get, gpu.put)
    ranks = [qpack.load(path, device, shards={"*": qpack.Shard(by, r, 2)}) for r in range(2)]
    for name, blocks in TENSORS.items():
        parts = [get(model[name].dequantize()) for model in ranks]
        assert same_bits(np.concatenate(parts, axis if name != "up.bias" else 0), blocks.values)
    x = activations(2, 768)
    for model in ranks:
        weight = model["up.weight"]
        assert weight.path == "replayed"
        assert weight.nbytes < 0.8 * TENSORS["up.weight"].data.nbytes
        rows, cols = weight.span
        y = get(weight.matmul(put(x[:, cols]), dtype="float32"))
        expected = true_product(x[:, cols], TENSORS["up.weight"].values[rows][:, cols])
        assert relative_error(y, expected) < EXACT


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_a_split_by_rows_reads_only_its_chunks(gpu, tmp_path, monkeypatch, device):
    path, read, read_chunk = make_artifact(tmp_path, TENSORS), [], Store.read_chunk
    monkeypatch.setattr(
        Store,
        "read_chunk",
        lambda self, t, i, *rest: read.append(i) or read_chunk(self, t, i, *rest),
    )
    shards = {"up.weight": qpack.Shard("rows", 1, 3, multiple=16)}
    weight = qpack.load(path, device, only="up.weight", shards=shards)["up.weight"]
    assert weight.span == (range(48, 80), range(768))
    assert sorted(read) == [3, 4]


def test_a_rank_with_nothing_left_holds_an_empty_part(gpu, tmp_path):
    model = gpu.load(
        make_artifact(tmp_path, TENSORS), shards={"up.weight": qpack.Shard("cols", 3, 4)}
    )
    assert (model["up.weight"].shape, model["up.weight"].nbytes) == ((101, 0), 0)
    assert not gpu.get(model["up.weight"].matmul(gpu.put(activations(1, 0)))).any()


@pytest.mark.parametrize("arguments", [("depth", 0, 2), ("rows", 2, 2), ("rows", 0, 2, 0)])
def test_bad_shards(arguments):
    with pytest.raises(qpack.QpackError):
        qpack.Shard(*arguments)
