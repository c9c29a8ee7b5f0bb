"""Time the file tools on a model of the usual counts, and on one with ten times as much of all.

    python -m benchmarks.scaling

The matrices are narrow, so that the header and the number of tensors show in the figures.
Exits with 1 if a time grows faster than the input.
"""

import sys
import tempfile
from pathlib import Path

import click

from qpack.bench.random_model import ModelSizes, write_model
from qpack.cli.output.display import print_table, say
from qpack.format_spec.base.sizes import format_size
from qpack.format_spec.store import Store
from .process_cost import QPACK, Cost, cost_of, typical

MODELS = [
    ModelSizes(layers, 1024, 256, 1024, embedding_rows=1024, tokens=tokens, merges=tokens)
    for layers, tokens in [(33, 150_000), (333, 1_500_000)]
]


def measure(sizes: ModelSizes, folder: Path, rounds: int) -> tuple[int, dict[str, Cost]]:
    model = folder / "model.gguf"
    artifact = folder / "model.qpack"
    write_model(model, sizes)
    cost_of("sync", model)
    with Store(model) as store:
        header = format_size(store.manifest.sources[0].header_bytes)
        say(
            f"{len(store.tensors):,} tensors, {sizes.tokens:,} tokens and as many merges: "
            f"{format_size(store.nbytes)}, with a header of {header}"
        )
    commands = {
        "convert": ("convert", model, "-o", artifact, "--force"),
        "unpack": ("unpack", artifact, "-o", folder / "unpacked.gguf", "--force"),
        "verify": ("verify", artifact),
        "inspect GGUF": ("inspect", model),
        "inspect artifact": ("inspect", artifact),
        "diff artifact artifact": ("diff", artifact, artifact),
    }
    return model.stat().st_size, {
        name: typical([cost_of(*QPACK, *args) for _ in range(rounds)])
        for name, args in commands.items()
    }


@click.command(help=__doc__)
@click.option("--rounds", default=3, type=click.IntRange(1), help="The median is reported.")
@click.option("--scratch", default=".", help="A folder on a disk with 6 GB free.")
def main(rounds: int, scratch: str) -> None:
    with tempfile.TemporaryDirectory(dir=scratch) as folder:
        usual_bytes, usual = measure(MODELS[0], Path(folder), rounds)
        large_bytes, large = measure(MODELS[1], Path(folder), rounds)
    growth = {name: large[name].seconds / usual[name].seconds for name in usual}
    rows = [
        (
            name,
            *(f"{costs[name].seconds:.2f}" for costs in (usual, large)),
            f"{growth[name]:.1f}",
            *(f"{costs[name].peak_mib:.0f}" for costs in (usual, large)),
        )
        for name in usual
    ]
    header = ["command", "seconds", "at 10x", "growth", "peak MiB", "at 10x"]
    print_table(header, rows, right=range(1, 6))
    if max(growth.values()) > large_bytes / usual_bytes:
        sys.exit(1)


if __name__ == "__main__":
    main()
