"""The Python in one eager matmul, beside that of the first release, on a device that does nothing.

    python -m benchmarks.call_overhead

Exits with 1 past 25 Python calls, or half of the release's time. It needs the git history.
"""

import contextlib
import json
import os
import subprocess
import sys
import tempfile
import timeit
from importlib import import_module
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np

ROOT = Path(__file__).parents[1]
RELEASE = "13a9d9f"
MOST_CALLS, MOST_SHARE = 25, 0.5
_ROUNDS, _CALLS_A_SAMPLE = 3, 2000


def _nothing(*_: object, **__: object) -> None:
    pass


def _idle_model() -> Any:
    """Loads with whichever qpack is on the path, so it knows the insides of both."""
    import qpack

    is_release = (Path(qpack.__file__).parent / "loaders" / "devices.py").exists()
    runtime: Any = import_module(f"qpack.loaders.gpu{'' if is_release else '.runtime'}.device")
    model: Any = import_module("qpack.loaders.model")
    owner = None if is_release else _nothing
    methods = dict.fromkeys(runtime.Device.__abstractmethods__, _nothing) | {
        "arrays": lambda *_: import_module("qpack.loaders.arrays").NumpyArrays(),
        "try_allocate": lambda *_: runtime.Allocation(256, owner),
        "pinned": lambda _, nbytes: np.empty(nbytes, np.uint8),
        **dict.fromkeys(["new_stream", "beside_captures"], lambda _: contextlib.nullcontext(0)),
        **{"label": "cpu", "name": "idle", "arch": 90, "multiprocessors": 132},
        "shared_bytes": 227 << 10,
    }
    if is_release:
        methods["active"], model.failed_families = methods["new_stream"], _nothing
    else:
        import_module("qpack.loaders.gpu.checks.known_answer").KnownAnswers.fault = _nothing
    device = type("Idle", (runtime.Device,), methods)()
    finder = SimpleNamespace(find_device=lambda _: device, arch_to_plan_for=lambda *_: 90)
    model.devices = model.discovery = finder
    return qpack.load(ROOT / "fixtures" / "tiny-llama-Q4_K_M.gguf")


def _measure() -> tuple[int, float]:
    weight = _idle_model()["blk.0.ffn_up.weight"]
    x, events = np.ones((1, weight.shape[1]), np.float16), []
    weight.matmul(x)
    sys.setprofile(lambda frame, event, _: events.append(event))
    weight.matmul(x)
    sys.setprofile(None)
    samples = timeit.repeat(lambda: weight.matmul(x), number=_CALLS_A_SAMPLE, repeat=20)
    return events.count("call"), min(samples) / _CALLS_A_SAMPLE * 1e6


def main() -> bool:
    with tempfile.TemporaryDirectory() as release:
        archive = subprocess.check_output(["git", "archive", RELEASE], cwd=ROOT)
        subprocess.run(["tar", "-xC", release], input=archive, check=True)
        runs: dict[str, list[list[float]]] = {release: [], str(ROOT): []}
        for checkout in list(runs) * _ROUNDS:
            command = [sys.executable, __file__, "--measure"]
            printed = subprocess.check_output(command, env=os.environ | {"PYTHONPATH": checkout})
            runs[checkout].append(json.loads(printed))
    (old_calls, old_time), (calls, time) = map(min, runs.values())
    print(f"{RELEASE}  {old_calls} Python calls, {old_time:.1f} us")
    print(f"now      {calls} Python calls, {time:.1f} us: {time / old_time:.2f} x")
    return calls > MOST_CALLS or time > MOST_SHARE * old_time


if __name__ == "__main__":
    sys.exit(print(json.dumps(_measure())) if sys.argv[1:] else main())
