"""What a step of a few tokens costs on the CPU over a step of one, and what busy cores cost.

    python -m benchmarks.cpu_steps MODEL [--busy]

With `--busy`, two processes for each core spin meanwhile, and decoding on the default threads is
timed in turns with decoding on one.
"""

import argparse
import statistics
import subprocess
import sys
import time
from contextlib import ExitStack, closing

from qpack.loaders.cpu.threads import thread_count, usable_cpus
from qpack.loaders.decoding.model_file import ModelFile
from qpack.loaders.decoding.runner import Runner
from qpack.loaders.engine.engine import Feed
from qpack.system.processor import cpu_name

_PROMPT = list(range(256))
_COUNTS = (1, 2, 4, 8, 16)


class Steps:
    def __init__(self, runner: Runner) -> None:
        self._engine = runner.engine
        self._sequence = self._engine.new_sequence()
        self._engine.logits([Feed(self._sequence, _PROMPT)])
        self._sequence.checkpoint()

    def seconds(self, count: int, steps: int = 1) -> float:
        """For steps of `count` tokens, all of whose logits are wanted."""
        self._sequence.trim(len(_PROMPT))
        started = time.perf_counter()
        for _ in range(steps):
            self._engine.logits([Feed(self._sequence, _PROMPT[:count], count)])
        return time.perf_counter() - started


def open_steps(model: str, threads: int | None, opened: ExitStack) -> Steps:
    runner = Runner(ModelFile(model), "cpu", 512, activations="int8", threads=threads)
    return Steps(opened.enter_context(closing(runner)))


def compare_counts(steps: Steps) -> None:
    rounds = [{count: steps.seconds(count) for count in _COUNTS} for _ in range(11)]
    for count in _COUNTS:
        milliseconds = 1e3 * statistics.median(seconds[count] for seconds in rounds)
        cost = statistics.median(seconds[count] / seconds[1] for seconds in rounds)
        print(f"{count:2} tokens {milliseconds:6.1f} ms {cost:5.2f} x")


def compare_on_busy_cores(default: Steps, single: Steps, opened: ExitStack) -> None:
    for _ in range(2 * usable_cpus()):
        spinner = opened.enter_context(subprocess.Popen([sys.executable, "-c", "while True: pass"]))
        opened.callback(spinner.kill)
    # About three seconds for each side.
    steps = max(1, min(round(3 / single.seconds(1)), 256))
    speeds = [single.seconds(1, steps) / default.seconds(1, steps) for _ in range(3)]
    print("the default threads over one:", *(f"{speed:.2f}" for speed in speeds))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--busy", action="store_true")
    args = parser.parse_args()
    print(f"{cpu_name()}, {thread_count()} threads")
    with ExitStack() as opened:
        default = open_steps(args.model, None, opened)
        if args.busy:
            compare_on_busy_cores(default, open_steps(args.model, 1, opened), opened)
        else:
            compare_counts(default)


if __name__ == "__main__":
    main()
