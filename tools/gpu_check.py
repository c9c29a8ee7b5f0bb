"""Everything that needs a GPU, in one run: benchmarks, the recorder, tests and compute-sanitizer.

`make gpu-check` runs this. It installs nothing and goes on after a failure. After every step it
writes one JSON object: the latest benchmark's, plus `checks` and `passed`.
"""

import argparse
import importlib.util
import json
import os
import shutil
import signal
import subprocess
import sys
import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

TOTAL_SECONDS = 540
_OUTPUT_TAIL = 4000

PYTEST = [sys.executable, "-m", "pytest", "-q", "--tb=short", "-p", "no:cacheprovider"]
SANITIZED_TESTS = [
    "tests/loaders/gpu/test_kernels.py::test_decode_batches_are_exact_and_take_one_launch",
    "tests/loaders/gpu/test_kernels.py::test_dequantize_rows_and_raw_blocks_match_bit_for_bit",
    "tests/loaders/gpu/test_kernels.py::test_results_repeat_bit_for_bit",
    "tests/loaders/test_experts.py::test_prompts",
    "tests/loaders/gpu/test_operators.py",
    "tests/loaders/gpu/test_expert_cache.py::test_ids_out_of_range_and_a_shard_s_absent_experts",
]
SANITIZED_TORCH_TESTS = [
    "tests/loaders/test_weights.py::test_topk_of_many_rows_in_several_passes",
    "tests/loaders/test_weights.py::test_argmax_writes_no_logits",
]
# The kernel tests that are run if torch is not installed.
TESTS_WITHOUT_TORCH = [
    "tests/loaders/gpu/test_expert_cache.py",
    "tests/loaders/gpu/test_kernels.py",
    "tests/loaders/gpu/test_offload.py",
    "tests/loaders/gpu/test_operators.py",
    "tests/loaders/gpu/test_self_tests.py",
    "tests/loaders/test_experts.py",
]
# A cache hands out parts of large blocks, inside which an overrun is no error to the sanitizer.
NO_MEMORY_CACHES = {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1", "QPACK_TEST_NO_CUPY_POOL": "1"}


@dataclass(frozen=True)
class Step:
    name: str
    command: list[str]
    seconds: float
    environment: dict[str, str] = field(default_factory=dict)


def run(step: Step, seconds: float) -> tuple[dict[str, Any], str]:
    """The outcome, and everything that the command wrote to stdout."""
    started = time.monotonic()
    try:
        process = subprocess.Popen(
            step.command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, start_new_session=True,
            text=True, errors="replace", env=os.environ | step.environment,
        )  # fmt: skip
    except OSError as error:
        return {"outcome": "not run", "seconds": 0, "output": str(error)}, ""
    try:
        out, err = process.communicate(timeout=seconds)
        outcome = "failed" if process.returncode else "passed"
    except BaseException as error:
        os.killpg(process.pid, signal.SIGKILL)
        if not isinstance(error, subprocess.TimeoutExpired):
            raise
        (out, err), outcome = process.communicate(), "timed out"
    tail = out[-_OUTPUT_TAIL:] + err[-_OUTPUT_TAIL:]
    return {
        "outcome": outcome,
        "seconds": round(time.monotonic() - started, 1),
        "output": tail,
    }, out


def steps(folder: Path) -> Iterator[Step]:
    """What is shortest and worth most comes first. The full benchmark gets all that is left."""
    qpack = [sys.executable, "-m", "qpack"]
    yield Step("brief_benchmark", [*qpack, "bench", "--brief", "--batch", "1,16", "--json"], 60)
    switches = ["bench", "--brief", "--each-off", "--batch", "1,16,256", "--json"]
    yield Step("switches_benchmark", [*qpack, *switches], 150)
    recorder = [sys.executable, "-m", "tools.instruction_answers", str(folder)]
    yield Step("instruction_answers", recorder, 20)
    yield Step("doctor", [*qpack, "doctor", "--device", "cuda"], 50)
    workers = min(8, os.cpu_count() or 1)
    parallel = ["-n", str(workers)] if importlib.util.find_spec("xdist") else []
    wanted = "kernel and not interpreted and not real_model and not matrix"
    has_torch = importlib.util.find_spec("torch") is not None
    files = [] if has_torch else TESTS_WITHOUT_TORCH
    sanitized = [*SANITIZED_TESTS, *SANITIZED_TORCH_TESTS] if has_torch else SANITIZED_TESTS
    yield Step("kernel_tests", [*PYTEST, *parallel, "-m", wanted, *files], 170)
    toolkit = Path(os.environ.get("CUDA_PATH", "/usr/local/cuda"), "bin")
    sanitizer = shutil.which("compute-sanitizer") or str(toolkit / "compute-sanitizer")
    for tool in ("memcheck", "racecheck"):
        # Libraries probe the driver with calls that may fail; qpack's own failures raise.
        options = ["--tool", tool, "--error-exitcode", "1", "--report-api-errors", "no"]
        command = [sanitizer, *options, *PYTEST, "-m", "not matrix", *sanitized]
        yield Step(tool, command, 45, NO_MEMORY_CACHES)
    yield Step("benchmark", [*qpack, "bench", "--json"], TOTAL_SECONDS)


def check(all_steps: list[Step], output: Path) -> dict[str, Any]:
    deadline = time.monotonic() + TOTAL_SECONDS
    figures: dict[str, Any] = {}
    checks = {step.name: {"outcome": "not finished"} for step in all_steps}
    for step in all_steps:
        found, out = run(step, min(step.seconds, deadline - time.monotonic()))
        print(f"{step.name}: {found['outcome']} ({found['seconds']} s)", flush=True)
        if step.name.endswith("benchmark") and out.rstrip().endswith("}"):
            latest, found["output"] = json.loads(out), ""
            # Each run stays whole: figures of two runs are never set side by side.
            figures = latest
            found["result"] = latest if step.name != "benchmark" else None
        checks[step.name] = found
        passed = all(found["outcome"] == "passed" for found in checks.values())
        result = figures | {"checks": checks, "passed": passed and figures.get("gpu") is not None}
        draft = output.with_name(f"{output.name}.partial")
        draft.write_text(json.dumps(result, indent=1) + "\n")
        draft.replace(output)
    return result


def main() -> bool:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output", type=Path)
    output = parser.parse_args().output
    output.parent.mkdir(parents=True, exist_ok=True)
    result = check(list(steps(output.parent)), output)
    card = (result.get("gpu") or {}).get("name", "no GPU")
    print(f"{'PASSED' if result['passed'] else 'FAILED'} on {card}; the result is in {output}")
    return not result["passed"]


if __name__ == "__main__":
    sys.exit(main())
