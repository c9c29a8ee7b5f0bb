import sys

from . import gpu_check


def python(code):
    return [sys.executable, "-c", code]


def benchmark(gpu):
    return (
        "benchmark",
        python(f"import json; print(json.dumps({{'gpu': {gpu!r}, 'ok': True}}))"),
        60,
    )


def test_it_goes_on_after_every_kind_of_failure(tmp_path):
    result = gpu_check.check(
        [
            ("fails", python("raise SystemExit('the cause')"), 60),
            ("hangs", python("import time; time.sleep(600)"), 0.2),
            ("missing", [str(tmp_path / "tool")], 60),
            benchmark({"name": "a card"}),
        ]
    )
    outcomes = [found["outcome"] for found in result["checks"].values()]
    assert outcomes == ["failed", "timed out", "not run", "passed"]
    assert "the cause" in result["checks"]["fails"]["output"]
    assert (result["gpu"], result["passed"]) == ({"name": "a card"}, False)


def test_it_passes_only_on_a_gpu():
    assert gpu_check.check([benchmark({"name": "a card"})])["passed"]
    assert not gpu_check.check([benchmark(None)])["passed"]


def test_the_tests_that_it_names_exist():
    outcome, _ = gpu_check.run(
        [*gpu_check.PYTEST, "--collect-only", *gpu_check.SANITIZED_TESTS], 300
    )
    assert outcome["outcome"] == "passed", outcome["output"]
