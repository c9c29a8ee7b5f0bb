"""Decode and prefill tokens a second on the CPU, in turns with llama.cpp.

    python -m benchmarks.cpu_tokens LLAMA_BENCH MODEL.gguf ... [--rounds N]

A round times the GGUF's artifact with each kind of activations, and then llama-bench on the GGUF.
Rates, and ratios to llama.cpp's in the same round, are medians of the rounds.
"""

import argparse
import statistics
import tempfile
from contextlib import closing
from pathlib import Path
from typing import NamedTuple

import qpack
from qpack.bench import engine_rates
from qpack.bench.llama_bench import run_llama_bench
from qpack.loaders.core.plan import ACTIVATIONS
from qpack.loaders.cpu.threads import thread_count
from qpack.loaders.decoding.model_file import ModelFile
from qpack.loaders.decoding.runner import Runner
from qpack.system.processor import cpu_name

_PROMPT_TOKENS = 512
_DECODED_TOKENS = 64
_WARM_UP_TOKENS = 32
_PEER = "llama.cpp"


class Rates(NamedTuple):
    decode: float
    prefill: float


def time_qpack(artifact: Path, activations: str) -> Rates:
    file = ModelFile(artifact)
    context = _PROMPT_TOKENS + _DECODED_TOKENS + 1
    with closing(Runner(file, "cpu", context, activations=activations)) as runner:
        prefill, decode, _ = engine_rates.measure(
            runner, file.config.vocabulary, _PROMPT_TOKENS, _DECODED_TOKENS, most_runs=1
        )
    return Rates(decode, prefill)


def time_llama_cpp(program: Path, gguf: Path) -> Rates:
    """It warms up as qpack does, on a short prompt. Its own warm-up would run the long one."""
    options = ["-ngl", 0, "-t", thread_count(), "--no-warmup"]
    prompts = [_WARM_UP_TOKENS, _PROMPT_TOKENS]
    decode, prefill, _ = run_llama_bench(
        program, gguf, [_PROMPT_TOKENS], prompts, _DECODED_TOKENS, options, runs=1
    )
    return Rates(decode[_PROMPT_TOKENS], prefill[_PROMPT_TOKENS])


def summary(rates: list[float], peers: list[float]) -> str:
    ratios = [rate / peer for rate, peer in zip(rates, peers, strict=True)]
    spread = f"{min(ratios):.2f} to {max(ratios):.2f}"
    return f"{statistics.median(rates):8.1f} {statistics.median(ratios):5.2f} x ({spread})"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("llama_bench", type=Path)
    parser.add_argument("ggufs", type=Path, nargs="+")
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    print(f"{cpu_name()}, {thread_count()} threads: decode, and then prefill")
    for gguf in args.ggufs:
        rounds: dict[str, list[Rates]] = {side: [] for side in (*ACTIVATIONS, _PEER)}
        with tempfile.TemporaryDirectory() as folder:
            artifact = Path(folder, "model.qpack")
            qpack.convert(gguf, artifact)
            for _ in range(args.rounds):
                for activations in ACTIVATIONS:
                    rounds[activations].append(time_qpack(artifact, activations))
                rounds[_PEER].append(time_llama_cpp(args.llama_bench, gguf))
        peer_decodes, peer_prefills = map(list, zip(*rounds[_PEER], strict=True))
        for side, rates in rounds.items():
            decodes, prefills = map(list, zip(*rates, strict=True))
            figures = f"{summary(decodes, peer_decodes)} {summary(prefills, peer_prefills)}"
            print(f"{gguf.stem:<24}{side:<10}{figures}", flush=True)


if __name__ == "__main__":
    main()
