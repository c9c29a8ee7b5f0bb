"""Time a decode step, each matmul beside cuBLAS and torch, experts, whole tokens and loads.

    python -m benchmarks.gpu [MODEL]

Without a model, it times Llama-3-8B's shapes and Qwen3-30B-A3B's experts, with random weights.

\b
A switch turns one optimisation off. Without it:
  ring                  the pipeline is `registers`
  staging               the pipeline is `ring` at every batch
  several_passes        cuBLAS takes over past 64 tokens
  raw_tensor_cores      raw blocks get the portable kernel
  mixed_types           a fused weight takes a launch for each type
  norm, gate, residual  a launch of its own does that step
  router                a router's norm, logits and choice take a launch each
  lookahead             the host reads a token before it queues the next step

Exits with 1 if a kernel's result is wrong, or if a part of the run failed.
"""

import sys
from pathlib import Path
from typing import Any

import click

from qpack.cli.bench import batches_option, llama_bench_option
from qpack.cli.options import json_option
from qpack.cli.output.display import print_json
from qpack.cli.output.figure import new_figure
from qpack.format_spec.base.errors import QpackError
from qpack.loaders.gpu import discovery
from qpack.loaders.gpu.runtime.device import SWITCHES
from . import plot
from .output import show
from .run import Options, run_benchmark


@click.command(help=__doc__)
@click.argument("model", required=False, type=click.Path(exists=True, path_type=Path))
@click.option("--device", default="cuda", show_default=True, help="The GPU, such as cuda:1.")
@batches_option
@click.option(
    "--brief",
    is_flag=True,
    help="Time only a decode step's matmuls, and whole tokens for --each-off or --llama-bench.",
)
@llama_bench_option
@click.option(
    "--without",
    type=click.Choice(SWITCHES),
    multiple=True,
    help="Switch off this optimisation. Can be repeated.",
)
@click.option("--each-off", is_flag=True, help="Also time with each optimisation off in turn.")
@click.option(
    "--plot",
    "picture",
    type=click.Path(dir_okay=False, path_type=Path),
    help="Draw the roofline and the speed-ups in this .svg, .png or .pdf file.",
)
@json_option
def main(
    model: Path | None, device: str, picture: Path | None, as_json: bool, **given: Any
) -> None:
    options = Options(**given)
    if options.brief and picture:
        raise click.UsageError("a --brief run leaves nothing to --plot")
    try:
        figure = new_figure(picture) if picture else None
        gpu = discovery.find_device(device)
        if gpu is None:
            raise click.UsageError("this benchmark needs a GPU")
        result = run_benchmark(model, gpu, options)
    except QpackError as error:
        raise click.UsageError(str(error)) from error
    if as_json:
        print_json(result)
    else:
        show(result)
    if figure and picture:
        plot.draw(figure, result)
        figure.savefig(picture)
    if not result.ok:
        sys.exit(1)


if __name__ == "__main__":
    main()
