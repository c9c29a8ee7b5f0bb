"""Each instruction set of this CPU against `gguf` and NumPy, with this system's compiler."""

from concurrent.futures import ThreadPoolExecutor
from functools import cache

import gguf
import numpy as np
import pytest

from qpack.format_spec.artifact.transforms import tiling_of
from qpack.format_spec.layouts.ggml_types import type_by_name
from qpack.format_spec.layouts.shipped import LAYOUTS, RAW
from qpack.loaders.cpu import program
from qpack.loaders.cpu.compiler import find_compilers
from qpack.loaders.cpu.driver import FusedMatrices, pointer, run
from qpack.loaders.cpu.engine import CpuEngine, find_engine
from qpack.loaders.cpu.machine.instruction_sets import supported_instruction_sets
from qpack.loaders.cpu.structs import CpuMatrix
from qpack.loaders.operators.batch import SCALED_FLOAT16, KvLayer
from qpack.loaders.quant.samples import random_blocks
from qpack.system.processor import machine

FASTEST, *SLOWER = supported_instruction_sets()
# Linux's own tests cover x86's slower sets.
SETS = [FASTEST, *SLOWER] if machine() == "aarch64" else [FASTEST]
# Between them: mins, groups of 16, 8-bit codes, and raw blocks with a codebook.
FORMATS = ["q4_k/mma16", "q6_k/mma16", "q8_0/mma16", "iq2_xxs/raw"]
BATCHES = [1, 2, 3, 4, 5, 8, 13, 30]
ROWS = 54
COLS = 512


@cache
def engine_for(instructions):
    return CpuEngine(find_compilers()[:1], instructions)


class Problem:
    def __init__(self, instructions, format, activations):
        random = np.random.default_rng(1)
        layout = LAYOUTS[format]
        kind = type_by_name(layout.contract.type)
        self.held = blocks = random_blocks(kind, ROWS, COLS, random)
        if layout.variant != RAW:
            tiling = tiling_of(layout, ROWS, COLS)
            self.held = tiling.apply(blocks, range(tiling.tile_rows))
        weights = gguf.dequantize(blocks, gguf.GGMLQuantizationType(kind.id)).reshape(ROWS, COLS)
        self.x = random.standard_normal((max(BATCHES), COLS), np.float32)
        self.expected = np.einsum("tc,rc->tr", self.x, weights, dtype=float)
        self.driver = engine_for(instructions).driver
        kernel = engine_for(instructions).kernel(format, activations)
        matrix = CpuMatrix(kernel, pointer(self.held), self.held.nbytes, ROWS)
        self.matrices = FusedMatrices([matrix], COLS)

    def multiply(self, batch, thread_count):
        y = np.zeros((batch, ROWS), np.float32)
        threads = self.driver.threads(thread_count)
        fields = {"x": pointer(self.x), "inputs": batch, "out": pointer(y), "outputs": batch}
        run(self.driver.multiply, self.matrices.arguments(threads, **fields))
        return y

    def worst_error(self, y):
        expected = self.expected[: len(y)]
        return (np.linalg.norm(y - expected, axis=1) / np.linalg.norm(expected, axis=1)).max()


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("instructions", SETS, ids=lambda instructions: instructions.name)
def test_int8_is_close_and_gives_the_same_bits_in_any_batch(instructions, format):
    problem = Problem(instructions, format, "int8")
    whole = problem.multiply(max(BATCHES), 1)
    assert problem.worst_error(whole) < 2e-2
    for batch in BATCHES:
        assert problem.multiply(batch, 3).tobytes() == whole[:batch].tobytes(), batch


@pytest.mark.parametrize("instructions", SETS, ids=lambda instructions: instructions.name)
def test_exact_activations_are_exact(instructions):
    problem = Problem(instructions, "q4_k/mma16", "exact")
    assert all(problem.worst_error(problem.multiply(batch, 3)) < 5e-6 for batch in BATCHES)


def test_the_fastest_set_is_chosen_and_multiplies_floats():
    engine = find_engine()
    assert engine.kernel("float16", "exact")
    assert engine.instructions == FASTEST
    assert FASTEST.name != "plain"


def test_the_operators_agree_with_numpy():
    engine = engine_for(FASTEST)
    source, test = program.operators_test(engine.driver)
    assert test.passes(*engine.libraries([source]))


@pytest.mark.parametrize(
    "shape",
    [KvLayer(1, 80, 80, SCALED_FLOAT16), KvLayer(1, 576, 512, "float32", values_are_keys=True)],
    ids=["scaled", "latent"],
)
def test_attention_agrees_with_numpy_on_a_thread_of_pythons(shape):
    """A server calls the kernels from such a thread, whose stack is the smallest that they meet."""
    engine = engine_for(FASTEST)
    source, test = program.attention_test(engine.driver, shape)
    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(test.passes, *engine.libraries([source])).result()
