"""What a command costs. Run as a script, it runs its arguments and prints that."""

import resource
import statistics
import subprocess
import sys
import time
from collections.abc import Sequence
from typing import NamedTuple

QPACK = (sys.executable, "-m", "qpack")


class Cost(NamedTuple):
    seconds: float
    user_seconds: float
    peak_mib: float


def cost_of(*command: object) -> Cost:
    # A child's peak memory starts from its parent's, so a small process starts the command.
    launch = [sys.executable, "-I", __file__, *map(str, command)]
    return Cost(*map(float, subprocess.check_output(launch).split()))


def typical(costs: Sequence[Cost]) -> Cost:
    """The median times, and the highest peak."""
    seconds, user_seconds, peaks = zip(*costs, strict=True)
    return Cost(statistics.median(seconds), statistics.median(user_seconds), max(peaks))


if __name__ == "__main__":
    began = time.perf_counter()
    finished = subprocess.run(sys.argv[1:], stdout=subprocess.DEVNULL, stderr=subprocess.PIPE)
    if finished.returncode:
        sys.exit(finished.stderr.decode())
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    print(time.perf_counter() - began, usage.ru_utime, usage.ru_maxrss / 1024)
