"""`qpack convert`."""

from typing import Any

import click

from qpack import facade
from qpack.converter.convert import Conversion
from qpack.format_spec.artifact.manifest import AS_IS
from qpack.format_spec.base.sizes import format_size
from qpack.format_spec.layouts.targets import DEFAULT_ARCH
from .options import PATH, force_option, json_option, source_option
from .output.display import counted, print_facts, print_json, say
from .output.groups import print_groups
from .output.progress import showing_progress

_SOURCE_IS_ELSEWHERE = " (put it beside its source, or name that with --source)"


@click.command()
@click.argument("model", type=PATH)
@click.option(
    "-o",
    "--output",
    type=PATH,
    help="The file to write. By default, ./MODEL.qpack, or ./MODEL-ARCH.qpack if MODEL "
    "is an artifact. Ollama's name:tag gives ./name-tag.qpack.",
)
@click.option(
    "--arch",
    default=DEFAULT_ARCH,
    show_default=True,
    metavar="ARCH",
    help="The GPU to pack for: a card such as 4090, an architecture such as sm_70, or native. "
    "The file also runs on CPUs.",
)
@click.option(
    "--weightless",
    is_flag=True,
    help="Write a small file without the weights, which are then read from the GGUF at each load.",
)
@click.option("--compress", is_flag=True, help="Compress with zstd, which saves a few percent.")
@click.option(
    "--only",
    multiple=True,
    metavar="GLOB",
    help="Pack only the tensors whose names match, and copy the rest unchanged. Can be repeated.",
)
@click.option(
    "--scales",
    type=click.Choice(["compact", "wide"]),
    help="How to store 6-bit scales: compact (the default) as in the GGUF, or "
    "wide, as whole bytes that need no unpacking (sm_70 only).",
)
@click.option(
    "--budget",
    metavar="SIZE",
    help="Use wide scales only up to this much extra VRAM, such as 64MB.",
)
@click.option("--dry-run", is_flag=True, help="Show what would be written, and write nothing.")
@source_option
@force_option
@json_option
def convert(model: str, output: str | None, as_json: bool, **options: Any) -> None:
    """Pack a GGUF into a .qpack file, called an artifact.

    The quantized weights are reordered for qpack's kernels, and nothing is lost. MODEL can also be
    an artifact, to repack it with other options. For a split model, name any one of its shards.
    """
    with showing_progress("Converting") as progress:
        result = facade.convert(model, output, progress=progress, **options)
    if as_json:
        print_json(result)
    else:
        _print_summary(result, options["compress"])


def _print_summary(result: Conversion, compressed: bool) -> None:
    packed = [group for group in result.groups if group.layout != AS_IS]
    tensors = sum(len(group.tensors) for group in result.groups)
    share = sum(group.source_bytes for group in packed) / result.source_bytes
    size = f"{format_size(result.artifact_bytes)}, {result.storage}"
    if result.storage == "weightless":
        size += " (loads read the source)" if result.source_is_beside else _SOURCE_IS_ELSEWHERE
    elif result.dry_run and compressed:
        size += ", before compression"
    else:
        size += f" ({result.artifact_bytes / result.source_bytes - 1:+.2%} against the source)"
    shards = f" in {len(result.sources)} shards" if len(result.sources) > 1 else ""
    say(f"{'Would write' if result.dry_run else 'Wrote'} {result.output}")
    print_facts(
        {
            "size": size,
            "source": f"{result.sources[0]}, {format_size(result.source_bytes)}{shards}",
            "target": f"{result.target.arch}, {result.target.family} tiles",
            "runs on": result.serves,
            "packed": f"{sum(len(group.tensors) for group in packed):,} of "
            f"{counted(tensors, 'tensor')}, {share:.1%} of the source's bytes",
        }
    )
    if result.groups:
        say()
        print_groups(result.groups)
