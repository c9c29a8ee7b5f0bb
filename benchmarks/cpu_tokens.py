"""Decode and prefill tokens a second on the CPU, in turns with llama.cpp and ik_llama.cpp.

    python -m benchmarks.cpu_tokens MODEL.gguf ... --llama LLAMA_BENCH [--ik LLAMA_BENCH]

A round times the GGUF's artifact with no drafts, and then each peer on the GGUF. A peer runs with
and without flash attention, or for ik_llama.cpp `-rtr`, in every round: one round is too noisy to
choose by. The choice with the higher median counts. All figures are medians of the rounds.
"""

import argparse
import itertools
import statistics
import subprocess
import tempfile
from contextlib import closing
from pathlib import Path
from typing import Literal, TypeAlias, get_args

import msgspec
import numpy as np

import qpack
from qpack.bench import engine_rates
from qpack.bench.cpu_memory import MemoryReader
from qpack.bench.files import seconds_of
from qpack.loaders.core.plan import ACTIVATIONS
from qpack.loaders.cpu.engine import find_engine
from qpack.loaders.cpu.threads import thread_count
from qpack.loaders.decoding.model_file import ModelFile
from qpack.loaders.decoding.request import Request
from qpack.loaders.decoding.runner import Runner
from qpack.system.processor import cpu_name

_DECODED_TOKENS = 32
_WARM_UP_TOKENS = 32

Phase: TypeAlias = Literal["decode", "prefill"]
PHASES: tuple[Phase, ...] = get_args(Phase)


class _Test(msgspec.Struct):
    avg_ts: float


class Peer:
    """A llama-bench, and the option of its that is tried both ways."""

    def __init__(self, program: Path, is_ik: bool, gguf: Path, length: int) -> None:
        self.name = "ik_llama.cpp" if is_ik else "llama.cpp"
        self._switch = "-rtr" if is_ik else "-fa"
        self._command = [program, "-m", gguf, "-t", thread_count(), "-ngl", 0, "-r", 1]
        # It warms up as qpack does, on a short prompt. Its own warm-up would run the long one.
        self._command += ["-w", 0] if is_ik else ["--no-warmup"]
        decode: list[object] = ["-p", 0, "-n", _DECODED_TOKENS, "-d", length]
        if is_ik:
            decode = ["-p", 0, "-n", 0, "-gp", f"{length},{_DECODED_TOKENS}"]
        self._tests = {"decode": decode, "prefill": ["-n", 0, "-p", f"{_WARM_UP_TOKENS},{length}"]}
        self._rates: dict[Phase, dict[int, list[float]]] = {
            phase: {0: [], 1: []} for phase in PHASES
        }

    def run_round(self, phase: Phase) -> None:
        for choice, rates in self._rates[phase].items():
            rates.append(self._run(phase, choice))

    def faster_choice(self, phase: Phase) -> tuple[str, list[float]]:
        """The option as it is typed, and its rate in each round."""
        rates = self._rates[phase]
        choice = max(rates, key=lambda choice: statistics.median(rates[choice]))
        return f"{self._switch} {choice}", rates[choice]

    def _run(self, phase: Phase, choice: int) -> float:
        command = [*self._command, *self._tests[phase], self._switch, choice, "-o", "json"]
        done = subprocess.run(list(map(str, command)), capture_output=True, check=True)
        return msgspec.json.decode(done.stdout, type=list[_Test])[-1].avg_ts


def open_runner(file: ModelFile, args: argparse.Namespace) -> closing[Runner]:
    context = args.length + _DECODED_TOKENS + 1
    return closing(Runner(file, "cpu", context, activations=args.activations))


def time_qpack(file: ModelFile, args: argparse.Namespace) -> dict[Phase, float]:
    with open_runner(file, args) as runner:
        found = engine_rates.measure(
            runner, file.config.vocabulary, args.length, _DECODED_TOKENS, most_runs=1
        )
    return {"decode": found.decode, "prefill": found.prefill}


def share_of_read(file: ModelFile, args: argparse.Namespace) -> float:
    """What decoding reads in a second, over what a plain read of memory does.

    The two take turns at every token, since a shared machine's bandwidth changes within seconds.
    """
    reader = MemoryReader(find_engine(), thread_count())
    prompt = [index % file.config.vocabulary for index in range(args.length)]
    with open_runner(file, args) as runner:
        position = args.length + _DECODED_TOKENS // 2
        reads_worth = engine_rates.bytes_for_a_token(runner.engine, position) / reader.memory.size
        steps = runner.generate(Request(prompt, 1 + _DECODED_TOKENS))
        next(steps)
        return statistics.median(
            reads_worth * reader.read_seconds() / seconds_of(lambda: next(steps))
            for _ in range(_DECODED_TOKENS)
        )


def compare(gguf: Path, peers: list[Peer], args: argparse.Namespace) -> None:
    own: list[dict[Phase, float]] = []
    shares: list[float] = []
    with tempfile.TemporaryDirectory() as folder:
        artifact = Path(folder, "model.qpack")
        qpack.convert(gguf, artifact)
        for _ in range(args.rounds):
            shares.append(share_of_read(ModelFile(artifact), args))
            own.append(time_qpack(ModelFile(artifact), args))
            for phase, peer in itertools.product(PHASES, peers):
                peer.run_round(phase)
    print(f"{gguf.stem}: decoding is at {statistics.median(shares):.0%} of a plain read")
    for phase in PHASES:
        rates = [done[phase] for done in own]
        line = f"  {phase:<8}{statistics.median(rates):8.1f}"
        for peer in peers:
            choice, theirs = peer.faster_choice(phase)
            ratios = np.divide(rates, theirs)
            spread = f"{ratios.min():.2f} to {ratios.max():.2f}"
            line += f"  {np.median(ratios):.2f} x {peer.name} {choice} ({spread})"
        print(line, flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("ggufs", type=Path, nargs="+")
    parser.add_argument("--llama", type=Path, help="llama.cpp's llama-bench")
    parser.add_argument("--ik", type=Path, help="ik_llama.cpp's llama-bench")
    parser.add_argument("--activations", choices=ACTIVATIONS, default="int8")
    parser.add_argument("--length", type=int, default=512, help="the prompt's tokens")
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    print(f"{cpu_name()}, {thread_count()} threads")
    for gguf in args.ggufs:
        programs = {False: args.llama, True: args.ik}
        peers = [Peer(path, is_ik, gguf, args.length) for is_ik, path in programs.items() if path]
        compare(gguf, peers, args)


if __name__ == "__main__":
    main()
