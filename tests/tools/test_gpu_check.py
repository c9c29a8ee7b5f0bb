import json
import subprocess
import sys

import pytest

from tests.support.commands import ROOT
from tools import gpu_check
from tools.gpu_check import Step

CARD = {"name": "a card"}


def python(name, code, seconds=60):
    return Step(name, [sys.executable, "-c", code], seconds)


def benchmark(gpu, name="benchmark"):
    return python(name, f"import json; print(json.dumps({{'gpu': {gpu!r}, 'ok': True}}))")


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
    result = gpu_check.check(steps, output)
    outcomes = [found["outcome"] for found in result["checks"].values()]
    assert outcomes == ["failed", "timed out", "not run", "passed"]
    assert "the cause" in result["checks"]["fails"]["output"]
    assert (result["gpu"], result["passed"]) == (CARD, False)
    assert json.loads(output.read_text()) == result


def test_it_passes_only_on_a_gpu(output):
    assert gpu_check.check([benchmark(CARD)], output)["passed"]
    assert not gpu_check.check([benchmark(None)], output)["passed"]


def test_a_run_that_is_killed_leaves_the_brief_figures(output):
    steps = [
        benchmark(CARD, "brief_benchmark"),
        python("kills", "import os; os.kill(os.getppid(), 9)"),
    ]
    code = f"from tools.gpu_check import *; check({steps!r}, Path({str(output)!r}))"
    assert subprocess.run([sys.executable, "-c", code], cwd=ROOT).returncode == -9
    result = json.loads(output.read_text())
    assert (result["gpu"], result["passed"]) == (CARD, False)
    assert result["checks"]["kills"] == {"outcome": "not finished"}


def test_a_failed_benchmark_keeps_the_brief_figures(output):
    steps = [benchmark(CARD, "brief_benchmark"), python("benchmark", "raise SystemExit(2)")]
    assert gpu_check.check(steps, output)["gpu"] == CARD


def test_a_step_gets_its_environment(output):
    code = "import os; print(os.environ['PYTORCH_NO_CUDA_MEMORY_CACHING'])"
    memcheck = next(step for step in gpu_check.steps(output.parent) if step.name == "memcheck")
    step = Step("prints", [sys.executable, "-c", code], 60, memcheck.environment)
    assert gpu_check.run(step, 60)[1] == "1\n"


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
    outcome, _ = gpu_check.run(python("collect", code), 300)
    assert outcome["outcome"] == "passed", outcome["output"]
