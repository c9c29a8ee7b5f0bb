"""A benchmark: the time to refuse each file of `past_limits`, beside `inspect` of a tiny model.

    python -m tests.refusal_times

Times are of the whole command, Python's start included. Exits with 1 if one is over a second.
"""

import statistics
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

from tests.support.commands import ROOT, finish, start
from tests.support.files.past_limits import (
    ARTIFACTS,
    GGUFS,
    artifact_after,
    gguf_past,
    nest_without_end,
)

_ROUNDS = 5
_BUDGET_SECONDS = 1


def seconds_for(*args: object, status: int) -> float:
    times = []
    for _ in range(_ROUNDS):
        began = time.perf_counter()
        result = finish(start(*args))
        times.append(time.perf_counter() - began)
        assert result.returncode == status, result.stderr
    return statistics.median(times)


def cases() -> Iterator[tuple[str, Callable[[Path], Path], list[str]]]:
    for limit in GGUFS:
        yield f"GGUF: {limit}", partial(gguf_past, limit), ["convert", "--dry-run"]
    for limit, change in (ARTIFACTS | {"nesting": nest_without_end}).items():
        yield f"artifact: {limit}", partial(artifact_after, change), ["inspect"]


def main() -> bool:
    peer = seconds_for("inspect", ROOT / "fixtures/tiny-llama-Q4_K_M.gguf", status=0)
    print(f"{peer:.2f} s         inspect of the tiny model")
    slowest = 0.0
    for name, make, command in cases():
        with tempfile.TemporaryDirectory() as folder:
            seconds = seconds_for(*command, make(Path(folder)), status=2)
        print(f"{seconds:.2f} s  {seconds / peer:.1f} x  {name}", flush=True)
        slowest = max(slowest, seconds)
    return slowest > _BUDGET_SECONDS


if __name__ == "__main__":
    sys.exit(main())
