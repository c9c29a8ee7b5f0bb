"""The benchmark's timer, in the real CuPy's graphs on the stand-in runtime."""

import numpy as np
import pytest

from benchmarks.gpu.__main__ import main
from benchmarks.gpu.bus import measure_bus
from qpack.bench.gpu.rig import open_rig
from qpack.bench.workload import model_workload
from qpack.format_spec.store import Store
from testing import standin
from testing.models import random_blocks
from testing.products import make_artifact
from tests.support.language_models import FIXTURE
from .helpers import invoke

pytestmark = pytest.mark.standin


def test_every_baseline_is_right_and_is_timed(gpu, monkeypatch):
    monkeypatch.setattr("qpack.bench.tokens.DECODED_TOKENS", 2)
    monkeypatch.setattr("qpack.bench.tokens.GPU_POSITIONS", (4,))
    monkeypatch.setattr("qpack.bench.tokens.GPU_PROMPTS", (4,))
    monkeypatch.setattr("qpack.bench.gpu.timer._SAMPLES", 1)
    found = invoke(main, FIXTURE, "--batch", "1,70", "--json")
    assert found["ok"] and found["gpu"]["name"] == standin.NAME and not found["notes"]
    timings = [matrix["batches"]["1"]["timings"] for matrix in found["matrices"]]
    assert {"packed", "raw", "cublas_fp16", "torch_int4"} <= set.intersection(*map(set, timings))
    assert all(timing["correct"] for matrix in timings for timing in matrix.values())
    assert list(found["whole_tokens"]["decoding"]) == ["4"]
    assert np.isfinite(found["files"]["cold_start"]["packed"]["peak_gpu_bytes"])


def test_the_bus_is_timed_in_cuda_graphs(gpu, tmp_path, monkeypatch):
    monkeypatch.setattr("qpack.bench.gpu.timer._SAMPLES", 1)
    path = make_artifact(tmp_path, {"w": random_blocks("Q4_K", 3, 160, 512)})
    with gpu.device.active(), open_rig(gpu.device) as rig, Store(path) as store, rig.scope():
        bus = measure_bus(rig, model_workload(store, gpu.device.arch).stacks[0])
    assert bus.correct and 0 < min(bus.fetched_share, bus.in_place_share) < np.inf
