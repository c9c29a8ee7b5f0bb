"""Tokens a second on Windows, under Wine, in turns with Linux.

    make .cache/wine/.ready && python -m benchmarks.windows_speed MODEL.gguf [--rounds N]

Both time the same artifact at 512 positions, with int8 activations, and each with its own default
compiler. Rates, and Windows' ratios to Linux's in the same round, are medians of the rounds.
"""

import argparse
import json
import subprocess
import sys
import tempfile
from pathlib import Path
from statistics import median

import qpack
from qpack.loaders.cpu.threads import thread_count
from qpack.system.processor import cpu_name
from tools.emulators import wine

# Windows has only the installed qpack, so both get the timer as text.
_TIME = """
import json, sys
from qpack.bench import engine_rates
from qpack.loaders.decoding.model_file import ModelFile
from qpack.loaders.decoding.runner import Runner
file = ModelFile(sys.argv[1])
runner = Runner(file, "cpu", 1024, activations="int8")
rates = engine_rates.measure(runner, file.config.vocabulary, 512, 64, most_runs=1)
print(json.dumps(rates._asdict()))
"""


def _rates_of(done: "subprocess.CompletedProcess[str]") -> dict[str, float]:
    if done.returncode:
        sys.exit(done.stdout)
    return dict(json.loads(done.stdout.splitlines()[-1]))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("gguf", type=Path)
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()
    rounds = []
    with tempfile.TemporaryDirectory() as folder, wine.installed():
        artifact = qpack.convert(args.gguf, Path(folder, "model.qpack")).output
        timer = ["-c", _TIME, artifact]
        for _ in range(args.rounds):
            native = subprocess.run([sys.executable, *timer], stdout=subprocess.PIPE, text=True)
            rounds.append((_rates_of(native), _rates_of(wine.python(*timer, echo=False))))
    print(f"{args.gguf.stem} on {cpu_name()}, {thread_count()} threads")
    for phase in ("decode", "prefill"):
        on_linux = median(linux[phase] for linux, _ in rounds)
        on_windows = median(windows[phase] for _, windows in rounds)
        ratios = [windows[phase] / linux[phase] for linux, windows in rounds]
        print(
            f"{phase:<8} Linux {on_linux:7.1f}  Windows {on_windows:7.1f}  "
            f"{median(ratios):.2f} x ({min(ratios):.2f} to {max(ratios):.2f})"
        )


if __name__ == "__main__":
    main()
