"""Time each type's CPU matmul, and compare it with the same threads' memory bandwidth."""

import statistics
from collections.abc import Iterator, Sequence
from functools import partial

import numpy as np

from qpack.format_spec.artifact.transforms import tiling_of
from qpack.format_spec.base.digests import Bytes
from qpack.format_spec.layouts.ggml_types import decode, type_by_name
from qpack.format_spec.layouts.shipped import LAYOUTS, RAW, Layout, find_layout
from qpack.loaders.core.placement import Cpu
from qpack.loaders.core.plan import CPU_FAMILY
from qpack.loaders.cpu.driver import FusedMatrices, pointer, run
from qpack.loaders.cpu.engine import CpuEngine
from qpack.loaders.cpu.loading.memory import weight_memory
from qpack.loaders.cpu.self_tests import TOLERANCES
from qpack.loaders.cpu.structs import Matrix
from qpack.loaders.quant.samples import random_blocks
from .files import seconds_of
from .results import CpuMatmul

# More than any CPU's cache holds, so that one token's weights come from memory.
WEIGHT_BYTES = 512 << 20
PROMPT_TOKENS, _PROMPT_ROWS, _COLS, _DISTINCT_ROWS, _RUNS = 512, 2048, 2048, 64, 5


def every_layout() -> list[Layout]:
    """For each type, the layout that the CPU multiplies."""
    raw = (layout for layout in LAYOUTS.values() if layout.variant == RAW)
    return [find_layout(layout.contract.type, CPU_FAMILY) or layout for layout in raw]


class CpuRig:
    """Times CPU matmuls in one large weight buffer, which each type fills in turn."""

    def __init__(self, engine: CpuEngine, cpu: Cpu) -> None:
        self._engine, self._activations = engine, cpu.activations
        self._threads = engine.driver.threads(cpu.threads)
        self._memory = np.frombuffer(weight_memory(WEIGHT_BYTES), np.uint8)
        self._memory[:] = 1

    def read_bandwidth(self) -> float:
        """The threads' memory read bandwidth, in bytes a second."""
        return WEIGHT_BYTES / statistics.median(seconds_of(self._read) for _ in range(_RUNS))

    def measure(self, layouts: Sequence[Layout]) -> Iterator[CpuMatmul]:
        self._engine.prepare([layout.name for layout in layouts], self._activations)
        return map(self._measure, layouts)

    def _read(self) -> None:
        self._engine.driver.read_memory(self._threads, self._memory)

    def _measure(self, layout: Layout) -> CpuMatmul:
        kind, random = type_by_name(layout.contract.type), np.random.default_rng(0)
        blocks = random_blocks(kind, _DISTINCT_ROWS, _COLS, random)
        copies, nbytes = self._fill(_laid_out(layout, blocks))
        x = random.standard_normal((PROMPT_TOKENS, _COLS), np.float32)
        expected = np.einsum(
            "tc,rc->tr", x[:1], decode(kind, blocks).reshape(-1, _COLS), dtype=float
        )
        kernel, errors = self._engine.kernel(layout.name, self._activations), []

        def multiply(tokens: int, rows: int) -> float:
            fused = FusedMatrices([Matrix(kernel, pointer(self._memory), 0, rows)], _COLS)
            y, counts = np.ones((tokens, rows), np.float32), {"inputs": tokens, "outputs": tokens}
            task = fused.product(self._threads, x=pointer(x), out=pointer(y), **counts)
            seconds = seconds_of(partial(run, self._engine.driver.multiply, task))
            errors.append(
                np.linalg.norm(y[0, -_DISTINCT_ROWS:] - expected) / np.linalg.norm(expected)
            )
            return seconds

        # Pair each matmul with a plain read, since other programs make the bandwidth vary.
        pairs = [
            (multiply(1, copies * _DISTINCT_ROWS), seconds_of(self._read)) for _ in range(_RUNS)
        ]
        rows = min(_PROMPT_ROWS, copies * _DISTINCT_ROWS)
        prompt = statistics.median(multiply(PROMPT_TOKENS, rows) for _ in range(_RUNS))
        return CpuMatmul(
            type=kind.name,
            layout=layout.name,
            gb_per_second=nbytes / statistics.median(own for own, _ in pairs) / 1e9,
            read_share=nbytes / WEIGHT_BYTES * statistics.median(read / own for own, read in pairs),
            prompt_gflops=2 * PROMPT_TOKENS * rows * _COLS / prompt / 1e9,
            correct=bool(np.max(errors) <= TOLERANCES[self._activations]),
        )

    def _fill(self, held: Bytes) -> tuple[int, int]:
        """Fill the buffer with copies of `held`. Returns their number and their total bytes."""
        copies = WEIGHT_BYTES // held.size
        self._memory[: copies * held.size].reshape(copies, -1)[:] = held.ravel()
        return copies, copies * held.size


def _laid_out(layout: Layout, blocks: Bytes) -> Bytes:
    if layout.variant == RAW:
        return blocks
    tiling = tiling_of(layout, _DISTINCT_ROWS, _COLS)
    return tiling.apply(blocks, range(tiling.tile_rows))
