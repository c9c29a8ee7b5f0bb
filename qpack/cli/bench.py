"""`qpack bench`."""

import sys
from pathlib import Path
from typing import Any

import click

from qpack.bench.run import DEFAULT_BATCHES, BenchOptions, run_benchmark
from qpack.bench.tokens import CPU_PROMPT
from qpack.loaders.sources import locate
from .devices import device_options
from .failures import EXIT_NO
from .options import PATH, json_option
from .output.benchmark import show_benchmark
from .output.display import print_json, tell

_MAX_BATCH = 1 << 16


def _parse_batches(context: click.Context, option: click.Parameter, text: str) -> list[int]:
    batch = click.IntRange(1, _MAX_BATCH)
    return sorted({batch(word, option, context) for word in text.split(",")})


batches_option = click.option(
    "--batch",
    "batches",
    default=",".join(map(str, DEFAULT_BATCHES)),
    show_default=True,
    callback=_parse_batches,
    help="Batch sizes to time on the GPU, separated by commas.",
)
llama_bench_option = click.option(
    "--llama-bench",
    type=click.Path(
        exists=True, dir_okay=False, executable=True, resolve_path=True, path_type=Path
    ),
    help="The path of llama.cpp's llama-bench, to run on the same GGUF for comparison.",
)


@click.command()
@click.argument("file", type=PATH, required=False)
@batches_option
@click.option(
    "--prompt",
    "prompt_tokens",
    type=click.IntRange(1),
    default=CPU_PROMPT,
    show_default=True,
    metavar="TOKENS",
    help="On the CPU, time a prompt of this length, and decoding after it.",
)
@device_options()
@click.option(
    "--tune",
    is_flag=True,
    help="First autotune the GPU kernels, and save the results for later loads.",
)
@click.option("--brief", is_flag=True, help="Time only whole tokens.")
@llama_bench_option
@json_option
def bench(file: str | None, as_json: bool, **given: Any) -> None:
    """Benchmark tokens a second, loading, and on a GPU, what packing gains.

    FILE is a GGUF or a .qpack artifact. Without it, random weights in Llama-3-8B's shapes are used.
    Exits with 1 if a kernel's result is wrong, or if a part of the run failed.
    """
    path = None if file is None else Path(locate(file)[0])
    result = run_benchmark(path, BenchOptions(**given), tell)
    if as_json:
        print_json(result)
    else:
        show_benchmark(result)
    if not result.ok:
        sys.exit(EXIT_NO)
