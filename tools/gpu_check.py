"""Everything that needs a GPU, in one run: benchmarks, the recorder, tests and compute-sanitizer.

`make gpu-check` runs this. It installs nothing and goes on after a failure. After every step it
rewrites one JSON object, a `Report`. Steps that get no time stay "not finished": name them in a
second run, which keeps the outcomes of the others.
"""

import argparse
import importlib.util
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import msgspec

from benchmarks.gpu.results import GpuResult
from . import gpu_aims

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
# The step whose result is held to the aims.
FULL_BENCHMARK = "benchmark"


@dataclass(frozen=True)
class Step:
    """`setup` is a command that writes what `command` reads. Its time counts too."""

    name: str
    command: list[str]
    seconds: float
    environment: dict[str, str] = field(default_factory=dict)
    setup: list[str] | None = None


class Check(msgspec.Struct, frozen=True):
    """A step's outcome. `result` is the JSON that it printed, so each run's figures stay apart."""

    outcome: str = "not finished"
    seconds: float = 0
    output: str = ""
    result: dict[str, object] | None = None


class Report(msgspec.Struct):
    """`passed` is never true without a GPU. An aim that is missed is no failure."""

    checks: dict[str, Check]
    gpu: object = None
    passed: bool = False
    aims: list[gpu_aims.Aim] = msgspec.field(default_factory=list)


def run(step: Step, seconds: float) -> Check:
    started = time.monotonic()
    commands = [step.setup, step.command] if step.setup else [step.command]
    for command in commands:
        try:
            outcome, out, err = _run(command, step.environment, started + seconds)
        except OSError as error:
            return Check("not run", output=str(error))
        if outcome != "passed":
            break
    try:
        result = msgspec.json.decode(out, type=dict[str, object])
        out = ""
    except msgspec.DecodeError:
        result = None
    tail = out[-_OUTPUT_TAIL:] + err[-_OUTPUT_TAIL:]
    return Check(outcome, round(time.monotonic() - started, 1), tail, result)


def _run(command: list[str], environment: dict[str, str], deadline: float) -> tuple[str, str, str]:
    """The outcome, stdout and stderr."""
    process = subprocess.Popen(
        command,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        start_new_session=True,
        text=True,
        errors="replace",
        env=os.environ | environment,
    )
    try:
        out, err = process.communicate(timeout=deadline - time.monotonic())
    except BaseException as error:
        os.killpg(process.pid, signal.SIGKILL)
        if not isinstance(error, subprocess.TimeoutExpired):
            raise
        out, err = process.communicate()
        return "timed out", out, err
    return "failed" if process.returncode else "passed", out, err


def steps(folder: Path, scratch: Path) -> Iterator[Step]:
    """What is shortest and worth most comes first. Models are written to `scratch`."""
    python = [sys.executable, "-m"]
    qpack = [*python, "qpack"]
    benchmark = [*python, "benchmarks.gpu", "--json"]
    yield Step("brief_benchmark", [*benchmark, "--brief", "--batch", "1,16"], 60)
    switches = [*benchmark, "--brief", "--each-off", "--batch", "1,16,256"]
    yield Step("switches_benchmark", switches, 150)
    recorder = [*python, "tools.instruction_answers", str(folder)]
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
    llama_bench = shutil.which("llama-bench")
    peer = ["--llama-bench", llama_bench] if llama_bench else []
    yield Step(FULL_BENCHMARK, [*benchmark, *peer], TOTAL_SECONDS)
    yield Step("cpu_threads", [*python, "benchmarks.cpu_threads", "--json"], TOTAL_SECONDS)
    tokens = [*qpack, "bench", "--brief", "--device", "cuda", "--json", *peer]
    for model in ("qwen3.5-2b", "gemma4-e2b"):
        write = [*python, "tools.shapes", str(scratch), model]
        yield Step(model, [*tokens, str(scratch / f"{model}.gguf")], TOTAL_SECONDS, setup=write)
    moe = str(scratch / "qwen3-30b-a3b.gguf")
    write = [*python, "benchmarks.random_model", "--moe", moe]
    yield Step("offloading", [*tokens, moe, "--gpu-memory", "8GiB"], TOTAL_SECONDS, setup=write)


def check(all_steps: Sequence[Step], output: Path, only: Sequence[str] = ()) -> Report:
    """Run the steps. With `only`, run those, and keep what `output` has for the others."""
    deadline = time.monotonic() + TOTAL_SECONDS
    report = Report({step.name: Check() for step in all_steps})
    if only and output.exists():
        report.checks |= msgspec.json.decode(output.read_bytes(), type=Report).checks
    for step in all_steps:
        seconds = min(step.seconds, deadline - time.monotonic())
        if seconds <= 0 or (only and step.name not in only):
            continue
        found = run(step, seconds)
        print(f"{step.name}: {found.outcome} ({found.seconds} s)", flush=True)
        report.checks[step.name] = found
        _summarize(report)
        draft = output.with_name(f"{output.name}.partial")
        draft.write_bytes(msgspec.json.format(msgspec.json.encode(report), indent=1) + b"\n")
        draft.replace(output)
    return report


def _summarize(report: Report) -> None:
    results = {name: found.result for name, found in report.checks.items() if found.result}
    report.gpu = next((result["gpu"] for result in results.values() if result.get("gpu")), None)
    all_passed = all(found.outcome == "passed" for found in report.checks.values())
    report.passed = all_passed and report.gpu is not None
    if FULL_BENCHMARK in results:
        result = msgspec.convert(results[FULL_BENCHMARK], GpuResult, str_keys=True)
        report.aims = gpu_aims.compare(result)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output", type=Path)
    parser.add_argument("only", nargs="*", metavar="STEP", help="by default, all")
    arguments = parser.parse_args()
    output = arguments.output
    with tempfile.TemporaryDirectory(prefix="qpack-gpu-check-") as scratch:
        all_steps = list(steps(output.parent, Path(scratch)))
        names = [step.name for step in all_steps]
        if unknown := set(arguments.only) - set(names):
            parser.error(f"there is no step {min(unknown)}; choose from {', '.join(names)}")
        output.parent.mkdir(parents=True, exist_ok=True)
        report = check(all_steps, output, arguments.only)
    for aim in report.aims:
        if aim.found is None:
            print(f"not measured: {aim.name}")
        else:
            print(f"{'met' if aim.met else 'MISSED'}: {aim.name} is {aim.found:.2f}, {aim.wanted}")
    cut_short = ("not finished", "timed out")
    if left := [name for name, found in report.checks.items() if found.outcome in cut_short]:
        print(f'To run the rest: make gpu-check RESULT={output} STEPS="{" ".join(left)}"')
    print(f"{'PASSED' if report.passed else 'FAILED'}; the result is in {output}")
    return 0 if report.passed else 1


if __name__ == "__main__":
    sys.exit(main())
