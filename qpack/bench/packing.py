"""How fast one CPU core packs, unpacks and decodes each layout."""

import timeit
from collections.abc import Callable
from dataclasses import replace

from qpack.format_spec.artifact.manifest import CHUNK_BYTES
from qpack.format_spec.layouts.ggml_types import decode
from .results import CpuResult
from .workload import MatrixShape, Workload

_RUNS = 5


def measure_cpu(workload: Workload) -> list[CpuResult]:
    """Time each layout on about one chunk of its commonest matrix shape."""
    by_layout = {shape.layout: shape for shape, _ in workload.quantized_shapes.most_common()[::-1]}
    return [_measure(shape) for shape in by_layout.values()]


def _measure(shape: MatrixShape) -> CpuResult:
    assert shape.layout is not None
    blocks = shape.sample()[: max(1, CHUNK_BYTES // shape.row_bytes)]

    def rate(work: Callable[[], object]) -> float:
        return blocks.size / min(timeit.repeat(work, number=1, repeat=_RUNS)) / 1e9

    decoding = rate(lambda: decode(shape.kind, blocks))
    if (tiling := replace(shape, rows=len(blocks)).tiling) is None:
        return CpuResult(shape.layout.name, None, None, decoding)
    held = range(tiling.tile_rows)
    tiles = tiling.apply(blocks, held)
    packing, unpacking = (
        rate(lambda: tiling.apply(blocks, held)),
        rate(lambda: tiling.undo(tiles, held)),
    )
    return CpuResult(shape.layout.name, packing, unpacking, decoding)
