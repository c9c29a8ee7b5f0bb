import json
import subprocess
import sys
from dataclasses import replace

import pytest
from msgspec.structs import asdict

from benchmarks import cpu_threads
from benchmarks.gpu import __main__ as gpu_benchmark
from qpack.bench.results import MatrixResult
from qpack.cli.bench import bench
from tests.support.commands import ROOT
from tools import gpu_check
from tools.gpu_check import Step

CARD = {"name": "a card"}


def python(name, code, seconds=60):
    return Step(name, [sys.executable, "-c", code], seconds)


def benchmark(gpu, name="brief_benchmark", **figures):
    return python(name, f"import json; print(json.dumps({ {'gpu': gpu, **figures}!r}))")


@pytest.fixture
def output(tmp_path):
    return tmp_path / "result.json"


def test_it_goes_on_after_every_kind_of_failure(tmp_path, output):
    steps = [
        python("fails", "raise SystemExit('the cause')"),
        python("hangs", "import time; time.sleep(600)", 0.2),
        Step("missing", [str(tmp_path / "tool")], 60),
        benchmark(CARD),
    ]
    gpu_check.check(steps, output)
    result = json.loads(output.read_text())
    outcomes = [found["outcome"] for found in result["checks"].values()]
    assert outcomes == ["failed", "timed out", "not run", "passed"]
    assert "the cause" in result["checks"]["fails"]["output"]
    assert (result["gpu"], result["passed"]) == (CARD, False)


def test_it_passes_only_on_a_gpu(output):
    assert gpu_check.check([benchmark(CARD)], output).passed
    assert not gpu_check.check([benchmark(None)], output).passed


def test_a_run_that_is_killed_leaves_its_figures_for_the_next(output):
    steps = [benchmark(CARD), python("kills", "import os; os.kill(os.getppid(), 9)")]
    code = f"from tools.gpu_check import *; check({steps!r}, Path({str(output)!r}))"
    assert subprocess.run([sys.executable, "-c", code], cwd=ROOT).returncode == -9
    result = json.loads(output.read_text())
    assert (result["gpu"], result["passed"]) == (CARD, False)
    assert result["checks"]["kills"]["outcome"] == "not finished"

    report = gpu_check.check([benchmark(None), python("kills", "pass")], output, only=["kills"])
    assert (report.gpu, report.passed) == (CARD, True)


def test_a_failed_benchmark_keeps_the_brief_figures(output):
    steps = [benchmark(CARD), python("benchmark", "raise SystemExit(2)")]
    assert gpu_check.check(steps, output).gpu == CARD


def test_a_step_stops_if_its_setup_fails():
    step = replace(python("step", "print('ran')"), setup=python("", "exit('no model')").command)
    found = gpu_check.run(step, 60)
    assert (found.outcome, found.output) == ("failed", "no model\n")


def test_the_full_benchmark_is_held_to_the_aims(output):
    def timing(share):
        return {"microseconds": 1, "gb_per_second": 1, "bandwidth_share": share}

    def matrix(nbytes, speedup):
        batch = {"timings": {}, "speedups": {"cublas_fp16": speedup}, "break_even_calls": None}
        return asdict(MatrixResult("Q4_K", "", 1, 1, 1, nbytes, "raw", 1, 1, {1: batch}))

    step = {"layers": 1, "weight_bytes": 1, "batches": {1: timing(0.85), 16: timing(0.74)}}
    matrices = [matrix(33_030_144, 2.9), matrix(50_000_000, 4), matrix(9_000_000, 1)]
    full = benchmark(None, "benchmark", model="", decode_step=step, matrices=matrices)
    aims = gpu_check.check([full], output).aims
    assert {aim.name: (aim.found, aim.met) for aim in aims if aim.met is not None} == {
        "a decode step's share of copy bandwidth, batch 1": (0.85, True),
        "a decode step's share of copy bandwidth, batch 16": (0.74, False),
        "Q4_K over cublas_fp16, batch 1": (2.9, False),
    }


def test_a_step_gets_its_environment(tmp_path):
    code = "import os; print(os.environ['PYTORCH_NO_CUDA_MEMORY_CACHING'])"
    memcheck = next(step for step in gpu_check.steps(tmp_path, tmp_path) if step.name == "memcheck")
    step = Step("prints", [sys.executable, "-c", code], 60, memcheck.environment)
    assert gpu_check.run(step, 60).output == "1\n"


def test_the_benchmarks_take_the_options_that_it_gives(tmp_path):
    commands = {
        "benchmarks.gpu": gpu_benchmark.main,
        "benchmarks.cpu_threads": cpu_threads.main,
        "bench": bench,
    }
    parsed = []
    for step in gpu_check.steps(tmp_path, tmp_path):
        for name in commands.keys() & set(step.command):
            commands[name].make_context(name, step.command[step.command.index(name) + 1 :])
            parsed.append(name)
    assert set(parsed) == set(commands)


@pytest.mark.parametrize(
    "prelude, tests",
    [
        ("pass", gpu_check.SANITIZED_TORCH_TESTS),
        ("sys.modules['torch'] = None", gpu_check.SANITIZED_TESTS),
        ("sys.modules['torch'] = None", gpu_check.TESTS_WITHOUT_TORCH),
    ],
)
def test_the_tests_that_it_names_exist_and_most_need_no_torch(prelude, tests):
    arguments = ["-q", "--collect-only", "-p", "no:cacheprovider", *tests]
    code = f"import sys, pytest; {prelude}; sys.exit(pytest.main({arguments}))"
    found = gpu_check.run(python("collect", code), 300)
    assert found.outcome == "passed", found.output
