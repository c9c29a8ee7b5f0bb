"""Write a Q4_K_M model of Llama-3-8B's shape, with random weights.

python -m benchmarks.random_model OUT.gguf
"""

from pathlib import Path

import click

from qpack.bench.random_model import Shape, write_model


@click.command(help=__doc__)
@click.argument("output", type=click.Path(dir_okay=False, path_type=Path))
def main(output: Path) -> None:
    write_model(output, Shape())


if __name__ == "__main__":
    main()
