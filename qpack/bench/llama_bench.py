"""Run llama.cpp's llama-bench on the same GGUF, as a baseline."""

import subprocess
from collections.abc import Sequence
from pathlib import Path

import msgspec

from qpack.format_spec.base.errors import QpackError, os_errors


class _Test(msgspec.Struct):
    n_prompt: int
    n_depth: int
    avg_ts: float
    backends: str = ""


def run_llama_bench(
    program: Path,
    gguf: Path,
    positions: Sequence[int],
    prompts: Sequence[int],
    tokens: int,
    threads: int | None = None,
    runs: int = 3,
) -> tuple[dict[int, float], dict[int, float], str]:
    """Decode tokens a second by position, prefill tokens a second by length, and the backends.

    With `threads` it runs on the CPU. Flash attention can slow decoding down there, so the decode
    rate is the better of the runs with and without it.
    """
    placing = ["-ngl", 0, "-t", threads] if threads else ["-ngl", 999]

    def run(*options: object) -> list[_Test]:
        command = [program, "-m", gguf, *placing, "-r", runs, "-o", "json", *options]
        with os_errors(f"run {program}"):
            done = subprocess.run(
                [*map(str, command)], capture_output=True, stdin=subprocess.DEVNULL
            )
        try:
            if not done.returncode:
                tests = msgspec.json.decode(done.stdout, type=list[_Test])
                return sorted(tests, key=lambda test: test.avg_ts)
            cause = done.stderr.decode(errors="replace").strip()[-300:]
        except msgspec.DecodeError as error:
            cause = f"its output is not llama-bench's ({error})"
        raise QpackError(f"{program} failed: {cause}")

    decoding = run("-fa", "0,1" if threads else 1, "-p", 0, "-n", tokens, "-d", _listed(positions))
    prefill = run("-fa", 1, "-n", 0, "-p", _listed(prompts))
    backends = ", ".join(sorted({test.backends for test in decoding}))
    return (
        {t.n_depth: t.avg_ts for t in decoding},
        {t.n_prompt: t.avg_ts for t in prefill},
        backends,
    )


def _listed(numbers: Sequence[int]) -> str:
    return ",".join(map(str, numbers))
