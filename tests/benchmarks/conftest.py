"""A stand-in clock runs the work, and reports made-up times for it."""

from functools import partial
from types import SimpleNamespace

import pytest

from qpack.bench import cpu_memory, engine_rates, random_model, tokens
from qpack.bench.gpu import rig
from qpack.loaders.engine.engine import Engine
from qpack.loaders.gpu import discovery
from . import helpers


@pytest.fixture
def clocked(interpreter, monkeypatch):
    gpu = interpreter()

    def clock(stream, enqueue):
        gpu.device.launches.clear()
        enqueue()
        gpu.device.wait(stream.handle)
        times = [
            next((t for part, t in helpers.MICROSECONDS.items() if part in launch.name), 1)
            + (launch.block[1] not in (1, 3))
            for launch in gpu.device.launches
        ]
        return (sum(times) or 100) * 1e-6

    monkeypatch.setattr(rig, "time_graph", clock)
    monkeypatch.setattr(tokens, "GPU_POSITIONS", (2, 90_000))
    monkeypatch.setattr(tokens, "GPU_PROMPTS", (3,))
    monkeypatch.setattr(tokens, "DECODED_TOKENS", 1)
    monkeypatch.setattr(engine_rates, "measure", partial(engine_rates.measure, most_runs=1))
    moe = random_model.ModelSizes(1, 256, hidden=256, experts=4, experts_used=2)
    monkeypatch.setattr(random_model, "QWEN3_30B_A3B", moe)
    monkeypatch.setattr(discovery, "find_device", lambda name: gpu.device)
    return gpu


@pytest.fixture
def small_model(clocked, monkeypatch):
    """A step takes a second, or two without the ring; a prompt takes half a second."""
    now, step = [0.0], Engine._begin_step

    def ticking(engine, feeds, result):
        seconds = 1 if result == "token" else 0.5
        now[0] += seconds * (1 + ("ring" in clocked.device.switched_off))
        return step(engine, feeds, result)

    monkeypatch.setattr(Engine, "_begin_step", ticking)
    monkeypatch.setattr(engine_rates, "time", SimpleNamespace(perf_counter=lambda: now[0]))
    monkeypatch.setattr(random_model, "LLAMA_3_8B", random_model.ModelSizes(1, 256, 128, 256, 32))


@pytest.fixture(autouse=True)
def small_cpu_buffer(monkeypatch):
    monkeypatch.setattr(cpu_memory, "BUFFER_BYTES", 1 << 20)
