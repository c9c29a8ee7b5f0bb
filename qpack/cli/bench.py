"""`qpack bench`."""

import sys
from pathlib import Path
from typing import Any

import click

from qpack.bench import plot
from qpack.bench.headline import CPU_PROMPT
from qpack.bench.run import DEFAULT_BATCHES, BenchOptions, run_benchmark
from qpack.loaders.gpu.runtime.device import SWITCHES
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


@click.command()
@click.argument("file", type=PATH, required=False)
@click.option(
    "--batch",
    "batches",
    default=",".join(map(str, DEFAULT_BATCHES)),
    show_default=True,
    callback=_parse_batches,
    help="Batch sizes to time on the GPU, separated by commas.",
)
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
@click.option(
    "--brief",
    is_flag=True,
    help="Time only memory bandwidth and a decode step's matmuls (on the CPU, each type's matmul).",
)
@click.option(
    "--llama-bench",
    type=click.Path(
        exists=True, dir_okay=False, executable=True, resolve_path=True, path_type=Path
    ),
    help="The path of llama.cpp's llama-bench, to run on the same GGUF for comparison.",
)
@click.option(
    "--without",
    type=click.Choice(SWITCHES),
    multiple=True,
    help="Switch off this GPU optimisation. Can be repeated.",
)
@click.option(
    "--each-off",
    is_flag=True,
    help="Also time with each optimisation that --without lists switched off in turn.",
)
@click.option(
    "--plot",
    "picture",
    type=PATH,
    metavar="OUT.svg",
    help="Plot the results to this .svg, .png or .pdf file.",
)
@json_option
def bench(file: str | None, picture: str | None, as_json: bool, **given: Any) -> None:
    """Benchmark tokens a second, the kernels and load times.

    FILE is a GGUF or a .qpack artifact. Without it, random weights in Llama-3-8B's shapes are used.
    Exits with 1 if a kernel's result is wrong, or if a part of the run failed.
    """
    if given["brief"] and picture:
        raise click.UsageError("a --brief run leaves nothing to --plot")
    figure = plot.new_figure(Path(picture)) if picture else None
    path = None if file is None else Path(locate(file)[0])
    result = run_benchmark(path, BenchOptions(**given), tell)
    if as_json:
        print_json(result)
    else:
        show_benchmark(result)
    if picture:
        plot.draw(figure, result, Path(picture))
    if not result.ok:
        sys.exit(EXIT_NO)
