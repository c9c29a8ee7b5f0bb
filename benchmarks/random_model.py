"""Write a Q4_K_M model of Llama-3-8B's shape, with random weights.

python -m benchmarks.random_model [--moe] OUT.gguf
"""

from pathlib import Path

import click

from qpack.bench.random_model import LLAMA_3_8B, QWEN3_30B_A3B, write_model


@click.command(help=__doc__)
@click.argument("output", type=click.Path(dir_okay=False, path_type=Path))
@click.option("--moe", is_flag=True, help="Write Qwen3-30B-A3B's shape, for `qpack bench`.")
def main(output: Path, moe: bool) -> None:
    write_model(output, QWEN3_30B_A3B if moe else LLAMA_3_8B, with_tokenizer=not moe)


if __name__ == "__main__":
    main()
