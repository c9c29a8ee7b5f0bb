"""The benchmark's timer, in the real CuPy's graphs on the stand-in runtime."""

import numpy as np
import pytest

from qpack.bench.gpu.bus import measure_bus
from qpack.bench.gpu.rig import Rig
from qpack.bench.gpu.timer import time_graph
from qpack.bench.workload import model_workload
from qpack.format_spec.store import Store
from qpack.loaders.gpu.runtime.device import Stream
from testing import standin
from testing.models import random_blocks
from testing.products import make_artifact
from tests.support.commands import run_json
from tests.support.language_models import FIXTURE

pytestmark = pytest.mark.standin


def test_qpack_bench(gpu, tmp_path, monkeypatch):
    monkeypatch.setattr("qpack.bench.run._GENERATED_TOKENS", 2)
    monkeypatch.setattr("qpack.bench.gpu.timer._SAMPLES", 1)
    found = run_json("bench", FIXTURE, "--batch", "1,70")
    assert found["ok"] and found["gpu"]["name"] == standin.NAME and not found["notes"]
    timings = [matrix["batches"]["1"]["timings"] for matrix in found["matrices"]]
    assert {"packed", "raw", "cublas_fp16", "torch_int4"} <= set.intersection(*map(set, timings))
    assert all(timing["correct"] for matrix in timings for timing in matrix.values())
    assert found["generation"]["cuda_graph"]
    assert np.isfinite(found["files"]["cold_start"]["packed"]["peak_gpu_bytes"])


def test_qpack_bench_times_the_bus_in_cuda_graphs(gpu, tmp_path, monkeypatch):
    monkeypatch.setattr("qpack.bench.gpu.timer._SAMPLES", 1)
    path = make_artifact(tmp_path, {"w": random_blocks("Q4_K", 3, 160, 512)})
    with gpu.device.active(), gpu.device.new_stream() as stream, Store(path) as store:
        rig = Rig(Stream(gpu.device, stream), time_graph)
        with rig.scope():
            bus = measure_bus(rig, model_workload(store, gpu.device.arch).stacks[0])
    assert bus.correct and 0 < min(bus.fetched_share, bus.in_place_share) < np.inf
