"""Time each type's CPU matmul: one token beside a plain read of as many bytes, and a prompt.

    python -m benchmarks.cpu_matmul [TYPE ...] [--activations exact] [--threads N] [--json]

Exits with 1 if a result is wrong.
"""

import statistics
import sys
from functools import partial

import click
import msgspec
import numpy as np

from qpack.bench.cpu_memory import MemoryReader
from qpack.bench.files import seconds_of
from qpack.cli.options import json_option
from qpack.cli.output.display import print_json, print_table
from qpack.format_spec.artifact.transforms import tiling_of
from qpack.format_spec.base.digests import Bytes
from qpack.format_spec.layouts.ggml_types import decode, type_by_name
from qpack.format_spec.layouts.shipped import LAYOUTS, RAW, Layout, find_layout
from qpack.loaders.core.plan import ACTIVATIONS, CPU_FAMILY
from qpack.loaders.cpu.driver import FusedMatrices, pointer, run
from qpack.loaders.cpu.engine import CpuEngine, find_engine
from qpack.loaders.cpu.self_tests import TOLERANCES
from qpack.loaders.cpu.structs import CpuMatrix
from qpack.loaders.cpu.threads import thread_count
from qpack.loaders.quant.samples import random_blocks

PROMPT_TOKENS = 512
_PROMPT_ROWS = 2048
_COLS = 2048
_DISTINCT_ROWS = 64
_RUNS = 5
# For each type, the layout that the CPU multiplies.
_LAYOUTS = {
    layout.contract.type: find_layout(layout.contract.type, CPU_FAMILY) or layout
    for layout in LAYOUTS.values()
    if layout.variant == RAW
}


class CpuMatmul(msgspec.Struct, frozen=True):
    """Decode GB/s of weights, also as a share of a plain read, and prefill GFLOP/s."""

    layout: str
    gb_per_second: float
    read_share: float
    prompt_gflops: float
    correct: bool


def measure(engine: CpuEngine, reader: MemoryReader, layout: Layout, activations: str) -> CpuMatmul:
    """The reader's buffer is filled with weights, so that one token's come from memory."""
    kind = type_by_name(layout.contract.type)
    random = np.random.default_rng(0)
    blocks = random_blocks(kind, _DISTINCT_ROWS, _COLS, random)
    held = _laid_out(layout, blocks)
    copies = reader.memory.size // held.size
    nbytes = copies * held.size
    reader.memory[:nbytes].reshape(copies, -1)[:] = held.ravel()
    x = random.standard_normal((PROMPT_TOKENS, _COLS), np.float32)
    expected = np.einsum("tc,rc->tr", x[:1], decode(kind, blocks).reshape(-1, _COLS), dtype=float)
    kernel = engine.kernel(layout.name, activations)
    errors = []

    def multiply(tokens: int, rows: int) -> float:
        fused = FusedMatrices([CpuMatrix(kernel, pointer(reader.memory), 0, rows)], _COLS)
        y = np.ones((tokens, rows), np.float32)
        task = fused.arguments(
            reader.threads, x=pointer(x), out=pointer(y), inputs=tokens, outputs=tokens
        )
        seconds = seconds_of(partial(run, engine.driver.multiply, task))
        errors.append(np.linalg.norm(y[0, -_DISTINCT_ROWS:] - expected) / np.linalg.norm(expected))
        return seconds

    # Pair each matmul with a plain read, since other programs make the bandwidth vary.
    pairs = [(multiply(1, copies * _DISTINCT_ROWS), reader.read_seconds()) for _ in range(_RUNS)]
    rows = min(_PROMPT_ROWS, copies * _DISTINCT_ROWS)
    prompt = statistics.median(multiply(PROMPT_TOKENS, rows) for _ in range(_RUNS))
    return CpuMatmul(
        layout=layout.name,
        gb_per_second=nbytes / statistics.median(own for own, _ in pairs) / 1e9,
        read_share=nbytes
        / reader.memory.size
        * statistics.median(read / own for own, read in pairs),
        prompt_gflops=2 * PROMPT_TOKENS * rows * _COLS / prompt / 1e9,
        correct=bool(np.max(errors) <= TOLERANCES[activations]),
    )


def _laid_out(layout: Layout, blocks: Bytes) -> Bytes:
    if layout.variant == RAW:
        return blocks
    tiling = tiling_of(layout, _DISTINCT_ROWS, _COLS)
    return tiling.apply(blocks, range(tiling.tile_rows))


@click.command(help=__doc__)
@click.argument("types", nargs=-1, type=click.Choice(list(_LAYOUTS)), metavar="[TYPE]...")
@click.option("--activations", type=click.Choice(ACTIVATIONS), default="int8", show_default=True)
@click.option("--threads", type=click.IntRange(1))
@json_option
def main(types: tuple[str, ...], activations: str, threads: int | None, as_json: bool) -> None:
    layouts = [_LAYOUTS[name] for name in types or _LAYOUTS]
    engine = find_engine()
    engine.prepare([layout.name for layout in layouts], activations)
    reader = MemoryReader(engine, thread_count(threads))
    matmuls = [measure(engine, reader, layout, activations) for layout in layouts]
    if as_json:
        print_json({"matmuls": matmuls})
    else:
        rows = [
            (
                matmul.layout if matmul.correct else f"{matmul.layout} (WRONG)",
                f"{matmul.gb_per_second:,.1f}",
                f"{matmul.read_share:.0%}",
                f"{matmul.prompt_gflops:,.0f}",
            )
            for matmul in matmuls
        ]
        print_table(["layout", "GB/s", "of read", "prompt GFLOP/s"], rows, right=range(1, 4))
    if not all(matmul.correct for matmul in matmuls):
        sys.exit(1)


if __name__ == "__main__":
    main()
