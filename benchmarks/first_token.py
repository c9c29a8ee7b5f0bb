"""From starting a command to its first token, and the private memory that it has by then.

    python -m benchmarks.first_token MODEL.gguf [--llama-bench PATH]

It runs `qpack generate` on the CPU with the GGUF and with its artifact, and llama.cpp on the GGUF.
Files are in the page cache and kernels are compiled. Each figure is the median of three runs.
"""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path

import qpack

_RUNS = 3
_POLL_SECONDS = 0.01


def run(command: Sequence[object]) -> tuple[float, float, str]:
    """Seconds to the first byte of output, the most private MiB until then, and the output."""
    with tempfile.TemporaryFile() as output:
        started = time.perf_counter()
        peak = 0
        with subprocess.Popen(
            [*map(str, command)], stdout=output, stderr=subprocess.DEVNULL
        ) as child:
            while not output.tell() and child.poll() is None:
                status = Path(f"/proc/{child.pid}/status").read_text().partition("RssAnon:")[2]
                peak = max([peak, *map(int, status.split()[:1])])
                time.sleep(_POLL_SECONDS)
            seconds = time.perf_counter() - started
        if child.returncode:
            sys.exit(f"{command[0]} failed with status {child.returncode}")
        output.seek(0)
        return seconds, peak / 1024, output.read().decode()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("gguf", type=Path)
    parser.add_argument("--llama-bench", type=Path)
    args = parser.parse_args()
    generate = [sys.executable, "-m", "qpack", "generate", "--device", "cpu", "-p", "a", "-n", 1]
    with tempfile.TemporaryDirectory() as folder:
        qpack.convert(args.gguf, artifact := Path(folder, "model.qpack"))
        commands = {
            "artifact": [*generate, "--json", artifact],
            "GGUF": [*generate, "--json", args.gguf],
        }
        if args.llama_bench:
            one_token = ["-p", 0, "-n", 1, "-r", 1, "--no-warmup", "-ngl", 0, "-o", "jsonl"]
            commands["llama.cpp"] = [args.llama_bench, "-m", args.gguf, *one_token]
        print(f"{'':<10}{'seconds':>10}{'loading':>10}{'private MiB':>14}")
        for name, command in commands.items():
            seconds, peaks, outputs = zip(
                *[run(command) for _ in range(1 + _RUNS)][1:], strict=True
            )
            loads = [json.loads(text).get("load_seconds", float("nan")) for text in outputs]
            whole, loading, peak = map(statistics.median, (seconds, loads, peaks))
            print(f"{name:<10}{whole:>10.2f}{loading:>10.2f}{peak:>14,.0f}")


if __name__ == "__main__":
    main()
