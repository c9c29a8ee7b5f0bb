"""Everything that needs a GPU, in one run: kernel tests, compute-sanitizer and the benchmark.

`make gpu-check` runs this. It installs nothing, goes on after a failure, and writes one JSON
object: the benchmark's, plus `checks` and `passed`.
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
from pathlib import Path

TOTAL_SECONDS = 465
TEST_SECONDS = 170
SANITIZER_SECONDS = 45
_OUTPUT_TAIL = 4000

PYTEST = [sys.executable, "-m", "pytest", "-q", "--tb=short", "-p", "no:cacheprovider"]
SANITIZED_TESTS = [
    "tests/test_kernels.py::test_decode_batches_are_exact_and_take_one_launch",
    "tests/test_kernels.py::test_dequantize_rows_and_raw_blocks_match_bit_for_bit",
    "tests/test_kernels.py::test_results_repeat_bit_for_bit",
    "tests/test_weights.py::test_topk_of_many_rows_in_several_passes",
    "tests/test_weights.py::test_argmax_writes_no_logits",
]


def run(command, seconds):
    """The outcome, and everything that the command wrote to stdout."""
    started = time.monotonic()
    try:
        process = subprocess.Popen(
            command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, start_new_session=True,
            text=True, errors="replace",
        )  # fmt: skip
    except OSError as error:
        return {"outcome": "not run", "seconds": 0, "output": str(error)}, ""
    try:
        out, err = process.communicate(timeout=seconds)
        outcome = "failed" if process.returncode else "passed"
    except subprocess.TimeoutExpired:
        os.killpg(process.pid, signal.SIGKILL)
        (out, err), outcome = process.communicate(), "timed out"
    tail = out[-_OUTPUT_TAIL:] + err[-_OUTPUT_TAIL:]
    return {
        "outcome": outcome,
        "seconds": round(time.monotonic() - started, 1),
        "output": tail,
    }, out


def steps():
    """Names, commands and time limits. The benchmark comes last, and gets all that is left."""
    workers = min(8, os.cpu_count() or 1)
    parallel = ["-n", str(workers)] if importlib.util.find_spec("xdist") else []
    wanted = "kernel and not interpreted and not real_model"
    yield "kernel_tests", [*PYTEST, *parallel, "-m", wanted], TEST_SECONDS
    toolkit = Path(os.environ.get("CUDA_PATH", "/usr/local/cuda"), "bin")
    sanitizer = shutil.which("compute-sanitizer") or str(toolkit / "compute-sanitizer")
    for tool in ("memcheck", "racecheck"):
        # Libraries probe the driver with calls that may fail; qpack's own failures raise.
        options = ["--tool", tool, "--error-exitcode", "1", "--report-api-errors", "no"]
        command = [sanitizer, *options, *PYTEST, *SANITIZED_TESTS]
        yield tool, command, SANITIZER_SECONDS
    yield "benchmark", [sys.executable, "-m", "qpack", "bench", "--json"], TOTAL_SECONDS


def check(all_steps):
    deadline, checks, result = time.monotonic() + TOTAL_SECONDS, {}, {}
    for name, command, seconds in all_steps:
        checks[name], out = run(command, min(seconds, deadline - time.monotonic()))
        print(f"{name}: {checks[name]['outcome']} ({checks[name]['seconds']} s)", flush=True)
        if name == "benchmark" and out.rstrip().endswith("}"):
            result = json.loads(out)
            checks[name]["output"] = ""
    passed = all(found["outcome"] == "passed" for found in checks.values())
    return result | {"checks": checks, "passed": passed and result.get("gpu") is not None}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output", type=Path)
    output = parser.parse_args().output
    result = check(steps())
    output.write_text(json.dumps(result, indent=1) + "\n")
    card = (result.get("gpu") or {}).get("name", "no GPU")
    print(f"{'PASSED' if result['passed'] else 'FAILED'} on {card}; the result is in {output}")
    return not result["passed"]


if __name__ == "__main__":
    sys.exit(main())
