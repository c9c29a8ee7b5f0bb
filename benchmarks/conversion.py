"""Time `qpack convert` beside `cp` plus `sync`, and the other file tools beside reading.

    python -m benchmarks.conversion [MODEL.gguf]

Without a model, it generates one of Llama-3-8B's shape. Exits with 1 if a limit is missed.
"""

import sys
import tempfile
from collections import defaultdict
from pathlib import Path

import click

from qpack.bench.random_model import LLAMA_3_8B, write_model
from qpack.cli.output.display import print_table, say
from .process_cost import QPACK, Cost, cost_of, typical

# A reflink would copy nothing.
COPY = ("sh", "-c", 'cp --reflink=never -- "$0" "$1" && sync -- "$1"')


def time_commands(model: Path, folder: Path) -> dict[str, Cost]:
    copy = folder / "copy"
    artifact = folder / "artifact"
    weightless = folder / "weightless"
    costs = {"cp + sync": cost_of(*COPY, model, copy)}
    copy.unlink()
    costs["convert"] = cost_of(*QPACK, "convert", model, "-o", artifact)
    # Conversion keeps its output out of the page cache; the other commands start with it in.
    cost_of("cat", artifact)
    costs["unpack"] = cost_of(*QPACK, "unpack", artifact, "-o", copy)
    copy.unlink()
    commands = {
        "cat": ("cat", artifact),
        "verify": (*QPACK, "verify", artifact),
        "verify --source": (*QPACK, "verify", artifact, "--source", model),
        "convert --weightless": (
            *QPACK,
            "convert",
            model,
            "-o",
            weightless,
            "--weightless",
            "--force",
        ),
        "inspect GGUF": (*QPACK, "inspect", model),
        "inspect artifact": (*QPACK, "inspect", artifact),
        "diff artifact artifact": (*QPACK, "diff", artifact, weightless),
        "diff artifact GGUF": (*QPACK, "diff", artifact, model),
    }
    return costs | {name: cost_of(*command) for name, command in commands.items()}


def report(costs: dict[str, Cost], model: Path, folder: Path) -> bool:
    rows = [(name, *(f"{figure:.2f}" for figure in cost)) for name, cost in costs.items()]
    print_table(["command", "seconds", "user CPU", "peak MiB"], rows, right={1, 2, 3})
    convert = costs["convert"]
    nbytes = model.stat().st_size
    limits = {
        "convert: wall time over cp + sync": (convert.seconds / costs["cp + sync"].seconds, 1.5),
        "convert: user-CPU seconds a GB": (convert.user_seconds / nbytes * 1e9, 2),
        "convert: peak MiB": (convert.peak_mib, 256),
        "artifact: % over the GGUF": (
            100 * ((folder / "artifact").stat().st_size / nbytes - 1),
            0.5,
        ),
        "weightless artifact: MiB": ((folder / "weightless").stat().st_size / 2**20, 1),
        **{
            f"{name}: seconds": (costs[name].seconds, 1)
            for name in ("inspect GGUF", "inspect artifact", "diff artifact artifact")
        },
    }
    say()
    print_table(
        ["measure", "found", "limit", ""],
        [
            (name, f"{found:.3g}", limit, "ok" if found <= limit else "MISSED")
            for name, (found, limit) in limits.items()
        ],
        right={1, 2},
    )
    return all(found <= limit for found, limit in limits.values())


@click.command(help=__doc__)
@click.argument("model", required=False, type=click.Path(exists=True, path_type=Path))
@click.option("--rounds", default=3, type=click.IntRange(1), help="The median is reported.")
@click.option("--scratch", default=".", help="A folder on a disk with room for three copies.")
def main(model: Path | None, rounds: int, scratch: str) -> None:
    with tempfile.TemporaryDirectory(dir=scratch) as name:
        folder = Path(name)
        found = defaultdict(list)
        if model is None:
            model = folder / "model.gguf"
            write_model(model, LLAMA_3_8B)
            cost_of("sync", model)
        for _ in range(rounds):
            (folder / "artifact").unlink(missing_ok=True)
            cost_of("cat", model)
            for command, cost in time_commands(model, folder).items():
                found[command].append(cost)
        if not report({command: typical(costs) for command, costs in found.items()}, model, folder):
            sys.exit(1)


if __name__ == "__main__":
    main()
