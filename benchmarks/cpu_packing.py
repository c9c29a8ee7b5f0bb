"""How fast one CPU core packs, unpacks and decodes each layout, in GB of raw blocks a second.

python -m benchmarks.cpu_packing [LAYOUT ...]
"""

import timeit
from collections.abc import Callable

import click
import numpy as np

from qpack.cli.output.display import print_table
from qpack.format_spec.artifact.transforms import tiling_of
from qpack.format_spec.layouts.ggml_types import decode, type_by_name
from qpack.format_spec.layouts.shipped import LAYOUTS, RAW, Layout
from qpack.loaders.quant.samples import random_blocks

# About one chunk of an artifact, in Q4_K.
_ROWS = 1792
_COLS = 4096
_RUNS = 5
_PACKED = [name for name, layout in LAYOUTS.items() if layout.variant != RAW]


def measure(layout: Layout) -> list[float]:
    kind = type_by_name(layout.contract.type)
    blocks = random_blocks(kind, _ROWS, _COLS, np.random.default_rng(0))
    tiling = tiling_of(layout, _ROWS, _COLS)
    held = range(tiling.tile_rows)
    tiles = tiling.apply(blocks, held)

    def rate(work: Callable[[], object]) -> float:
        return blocks.size / min(timeit.repeat(work, number=1, repeat=_RUNS)) / 1e9

    return [
        rate(lambda: tiling.apply(blocks, held)),
        rate(lambda: tiling.undo(tiles, held)),
        rate(lambda: decode(kind, blocks)),
    ]


@click.command(help=__doc__)
@click.argument("layouts", nargs=-1, type=click.Choice(_PACKED), metavar="[LAYOUT]...")
def main(layouts: tuple[str, ...]) -> None:
    rows = [
        (name, *(f"{rate:.2f}" for rate in measure(LAYOUTS[name]))) for name in layouts or _PACKED
    ]
    print_table(["layout", "pack", "unpack", "decode"], rows, right=range(1, 4))


if __name__ == "__main__":
    main()
