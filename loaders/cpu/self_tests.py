"""Small problems that a matmul kernel must get right before it is used. NumPy gives the answers."""

import numpy as np
from numpy.typing import NDArray

from qpack.format_spec.artifact.transforms import tiling_of
from qpack.format_spec.base.digests import Bytes
from qpack.format_spec.layouts.ggml_types import WEIGHT_DTYPES, decode, type_by_name
from qpack.format_spec.layouts.shipped import LAYOUTS, RAW
from qpack.loaders.operators.number_formats import encoded
from qpack.loaders.quant.samples import random_blocks
from .driver import Driver, FusedMatrices, pointer, run
from .structs import GATES, CpuMatrix

# Sizes that end in the middle of a tile and of a panel, and batches for each method of a kernel.
_ROWS = 22
_COLS = 768
_BATCHES = (1, 2, 3, 13, 49)
TOLERANCES = {"exact": 1e-5, "int8": 3e-2}


def is_close(found: NDArray[np.floating], expected: NDArray[np.floating], tolerance: float) -> bool:
    errors = np.linalg.norm(found - expected, axis=-1) / np.linalg.norm(expected, axis=-1)
    return bool((errors <= tolerance).all())


def _sample(format: str, random: np.random.Generator) -> tuple[Bytes, NDArray[np.float32]]:
    """A matrix's bytes in a layout or a dtype, and its values."""
    if layout := LAYOUTS.get(format):
        kind = type_by_name(layout.contract.type)
        held = blocks = random_blocks(kind, _ROWS, _COLS, random)
        if layout.variant != RAW:
            tiling = tiling_of(layout, _ROWS, _COLS)
            held = tiling.apply(blocks, range(tiling.tile_rows))
    else:
        kind = type_by_name(next(name for name, dtype in WEIGHT_DTYPES.items() if dtype == format))
        numbers = random.standard_normal((_ROWS, _COLS), np.float32)
        held = blocks = encoded(numbers, format).view(np.uint8)
    return held, decode(kind, blocks).reshape(_ROWS, _COLS)


def matmul_is_right(driver: Driver, kernel: int, format: str, activations: str) -> bool:
    random = np.random.default_rng(0)
    threads = driver.threads(1)
    held, values = _sample(format, random)
    fused = FusedMatrices([CpuMatrix(kernel, pointer(held), held.nbytes, _ROWS)], _COLS)
    rows = np.zeros_like(values)
    driver.dequantize(threads, fused.matrices[0], np.arange(_ROWS), rows)
    results = [np.array_equal(rows, values)]
    for batch in _BATCHES:
        x = random.standard_normal((batch, _COLS), np.float32)
        y = np.zeros((batch, _ROWS), np.float32)
        expected = np.einsum("tc,rc->tr", x, values, dtype=float)
        task = fused.arguments(threads, x=pointer(x), inputs=batch, out=pointer(y), outputs=batch)
        run(driver.multiply, task)
        results.append(is_close(y, expected, TOLERANCES[activations]))
    gated = np.zeros((batch, _ROWS // 2), np.float32)
    gate, up = np.split(y.astype(float), 2, 1)
    task.out = pointer(gated)
    task.gate = GATES.index("silu")
    run(driver.multiply, task)
    results.append(is_close(gated, gate * (1 + np.tanh(gate / 2)) / 2 * up, TOLERANCES["exact"]))
    return all(results)
