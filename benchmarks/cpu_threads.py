"""How the CPU engine scales from one thread to all, doubling them each time.

    python -m benchmarks.cpu_threads [MODEL] [--json]

Without a model, it times 8 layers of Llama-3-8B's shapes, with random weights.
"""

import tempfile
from dataclasses import replace
from pathlib import Path

import click
import msgspec

from qpack.bench import random_model
from qpack.bench.run import BenchOptions, run_benchmark
from qpack.cli.options import json_option
from qpack.cli.output.display import print_json, print_table, tell
from qpack.loaders.cpu.threads import thread_count
from qpack.system.processor import cpu_name

_SIZES = replace(random_model.LLAMA_3_8B, layers=8, embedding_rows=32_064)
_PROMPT_TOKENS = 128


class Run(msgspec.Struct, frozen=True):
    threads: int
    read_gb_per_second: float
    decode_tokens_per_second: float
    prefill_tokens_per_second: float


def thread_counts(most: int) -> list[int]:
    return sorted({*(2**power for power in range(most.bit_length())), most})


def measure(model: Path, threads: int) -> Run:
    options = BenchOptions(brief=True, device="cpu", threads=threads, prompt_tokens=_PROMPT_TOKENS)
    result = run_benchmark(model, options, lambda part: tell(f"{part}, with threads={threads}"))
    if result.processor is None or result.whole_tokens is None:
        raise click.ClickException(" ".join(result.notes))
    (decode,) = result.whole_tokens.decoding.values()
    (prefill,) = result.whole_tokens.prompts.values()
    read_rate = result.processor.read_gb_per_second
    return Run(threads, read_rate, decode.tokens_per_second, prefill.tokens_per_second)


@click.command(help=__doc__)
@click.argument("model", required=False, type=click.Path(exists=True, path_type=Path))
@json_option
def main(model: Path | None, as_json: bool) -> None:
    with tempfile.TemporaryDirectory() as folder:
        if model is None:
            model = Path(folder, "random.gguf")
            random_model.write_model(model, _SIZES, with_tokenizer=False)
        runs = [measure(model, threads) for threads in thread_counts(thread_count())]
    if as_json:
        print_json({"cpu": cpu_name(), "runs": runs})
        return
    rows = [
        (
            run.threads,
            f"{run.read_gb_per_second:,.1f}",
            f"{run.decode_tokens_per_second:,.1f}",
            f"{run.prefill_tokens_per_second:,.1f}",
        )
        for run in runs
    ]
    header = ["threads", "read GB/s", "decode tokens/s", "prefill tokens/s"]
    print_table(header, rows, right=range(4))


if __name__ == "__main__":
    main()
