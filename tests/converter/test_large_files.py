"""Files and tensors past 4 GiB, and past 2^32 weights. They are sparse, so they take no disk."""

import os

import numpy as np
import pytest

import qpack
from qpack.converter.output import Output
from testing.models import random_blocks
from tests.support.commands import run, run_json
from tests.support.files.raw_gguf import RawTensor, build

ROWS, COLS, ROW_BYTES = 1_875_001, 4096, 2304
HUGE_BYTES = ROWS * ROW_BYTES
LAST_ROW, SMALL = random_blocks("Q4_K", 1, COLS), random_blocks("Q6_K", 3, 256)


@pytest.fixture
def model(tmp_path):
    assert HUGE_BYTES - ROW_BYTES > 1 << 32
    tensors = [
        RawTensor("huge", 12, (ROWS, COLS)),
        RawTensor("small", 14, (3, 256), offset=HUGE_BYTES),
    ]
    with (tmp_path / "model.gguf").open("wb") as file:
        file.write(build(tensors))
        file.seek(HUGE_BYTES - ROW_BYTES, os.SEEK_CUR)
        file.write(LAST_ROW.data.tobytes() + SMALL.data.tobytes())
    yield tmp_path / "model.gguf"
    # Holes that were read fill the page cache until their file is gone.
    for path in tmp_path.iterdir():
        path.unlink()


def assert_far_weights_are_found(file):
    for name, row, col, expected in [
        ("huge", ROWS - 1, COLS - 1, LAST_ROW.values[0, -1]),
        ("small", 2, 7, SMALL.values[2, 7]),
    ]:
        weight = run_json("inspect", file, "--tensor", name, "--at", f"{row},{col}")["weight"]
        assert weight["value"] == expected != 0
        assert weight["fields"]["q"]["places"][0]["byte"] > 1 << 32
    last_rows = {"huge": qpack.Shard("rows", 999, 1000)}
    with qpack.load(file, "cpu", shards=last_rows) as model:
        assert model["huge"].path == "replayed" and model["huge"].span[0].stop == ROWS
        last = model["huge"].rows([model["huge"].shape[0] - 1])
        np.testing.assert_array_equal(last, LAST_ROW.values)
        np.testing.assert_array_equal(model["small"].dequantize(), SMALL.values)


def tail(path):
    return np.fromfile(path, np.uint8, offset=1 << 32)


def test_a_model_past_4_gib_round_trips(model, monkeypatch):
    write_at = Output.write_at

    def leave_holes(self, offset, data):
        if len(data) < 1 << 20 or np.frombuffer(data, np.uint8).max():
            write_at(self, offset, data)

    monkeypatch.setattr(Output, "write_at", leave_holes)
    artifact, restored = model.with_name("model.qpack"), model.with_name("restored.gguf")
    assert_far_weights_are_found(model)
    assert run_json("convert", model, "-o", artifact)["groups"][0]["layout"] == "q4_k/mma16"
    assert_far_weights_are_found(artifact)
    expected = tail(model)
    model.unlink()
    run("unpack", artifact, "-o", restored)
    np.testing.assert_array_equal(tail(restored), expected)
