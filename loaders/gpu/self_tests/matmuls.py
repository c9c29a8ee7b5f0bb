"""The self-tests of the matmul kernels, which compare small results with NumPy's."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np
from msgspec import structs
from numpy.typing import NDArray

from qpack.loaders.core.dtypes import FLOATS
from qpack.loaders.gpu import engines
from qpack.loaders.gpu.catalog import Kernel, MatmulKernel, RoutedFp32Kernel
from qpack.loaders.gpu.launch import quantized, sums
from qpack.loaders.gpu.launch.routes import Routes
from qpack.loaders.gpu.launch.shapes import LaunchShape, Problem, ring_stages
from qpack.loaders.gpu.runtime.device import Array2D
from .fixture import ROWS, Fixture, Values, is_close, rms_normalized, rounded, swiglu

# The tests hold two of three experts. The last token goes to the one that is not held.
_HELD = range(1, 3)
_EXPERTS = 3


def matmul(fixture: Fixture, kernel: MatmulKernel) -> Iterator[bool]:
    if not kernel.routed:
        return _in_order(fixture, kernel)
    layouts = kernel.layouts
    stacks = [fixture.matrix(layout, _test_cols(kernel), len(_HELD)) for layout in layouts]
    firsts = range(0, len(layouts) * ROWS, ROWS)
    matrices = [matrix for _, matrix in stacks]
    problem = Problem(matrices, firsts, kernel.engine, kernel.dtype, kernel.tokens, runs=1)
    launch = quantized.MatmulLaunch(problem, _shape_for(problem, kernel.pipeline, fixture))
    weights = np.hstack([values.reshape(len(_HELD), ROWS, -1) for values, _ in stacks])
    rounding = "float32" if kernel.tokens <= engines.EXACT_TOKENS else kernel.dtype
    return _routed(fixture, launch, weights, kernel.dtype, rounding)


def routed_fp32(fixture: Fixture, kernel: RoutedFp32Kernel) -> Iterator[bool]:
    cols = engines.STEP_COLS + kernel.layout.contract.cols
    values, matrix = fixture.matrix(kernel.layout, cols, len(_HELD))
    launch = quantized.RoutedFp32Launch(matrix, 0)
    weights = values.reshape(len(_HELD), ROWS, -1)
    return _routed(fixture, launch, weights, "float16", "float32")


def sort_pairs(fixture: Fixture, kernel: Kernel) -> Iterator[bool]:
    ids = fixture.random.integers(-1, _EXPERTS + 1, 100)
    routes = Routes(fixture.put(ids, "int64"), _HELD, _EXPERTS)
    runs = routes.sorted(
        fixture.stream, 8, lambda nbytes: fixture.empty(1, nbytes, "uint8").address
    ).runs
    assert runs is not None
    found = fixture.get(runs)
    yield sorted(found[found > 0]) == list(range(1, len(ids) + 1))
    # Which of an expert's runs a pair is in may vary, so only their experts are compared.
    experts = np.array([-2, *np.where(np.isin(ids, _HELD), ids, -1)])
    expected = _runs_of(ids, 8)
    found_experts = experts[found[found.any(axis=1)]].tolist()
    expected_experts = experts[expected[expected.any(axis=1)]].tolist()
    yield sorted(found_experts) == sorted(expected_experts)


def _runs_of(ids: NDArray[np.int64], slots: int) -> NDArray[np.int64]:
    """The runs that sort_pairs should write for these ids."""
    experts = np.where(np.isin(ids, _HELD), ids, -1)
    pairs = [np.flatnonzero(experts == expert) + 1 for expert in np.unique(experts)]
    padded = [np.pad(own, (0, -len(own) % slots)) for own in pairs]
    return np.concatenate(padded).reshape(-1, slots)


def _routed(
    fixture: Fixture,
    launch: quantized.ProductLaunch,
    weights: Values,
    dtype: str,
    rounding: str,
) -> Iterator[bool]:
    """Test an MoE matmul in which one expert's tokens need more than one run.

    The first launch searches the ids. The second reads sorted runs, and applies a gate.
    """
    ids = np.array([2, 1, *[2] * (launch.tokens + 1), 0])
    _, rows, cols = weights.shape
    x, gpu_x = fixture.numbers(len(ids), cols, dtype)
    bias, gpu_bias = fixture.numbers(2, rows, dtype)
    products = np.einsum("tc,erc->etr", x, weights)[ids - 1, np.arange(len(ids))]
    is_held = ids[:, None] > 0
    routes = Routes(fixture.put(ids, "int32"), _HELD, _EXPERTS)
    y = fixture.put(np.ones((len(ids), rows)), "float32")
    routes.multiply(fixture.stream, launch, gpu_x, None, y)
    found = fixture.get(y)
    yield is_close(found, np.where(is_held, products, 0), rounding)

    factors, gpu_factors = fixture.numbers(len(ids), 1, dtype)
    runs = np.pad(_runs_of(ids, launch.tokens), ((1, 0), (0, 0)))
    scales, gpu_scales = fixture.numbers(len(_HELD), 1, "float32")
    gpu_runs = fixture.put(runs, "int32")
    routes = replace(routes, factors=gpu_factors, runs=gpu_runs, scales=gpu_scales.address)
    routes.multiply(fixture.stream, launch, gpu_x, gpu_bias, y, "silu")
    expected = swiglu(found, found + bias[ids - 1]) * factors * scales[ids - 1]
    yield is_close(fixture.get(y), expected)


def _in_order(fixture: Fixture, kernel: MatmulKernel) -> Iterator[bool]:
    """Test an ordinary matmul, its fused argmax and its epilogue.

    It covers each of the kernel's types, more tokens than one pass takes (unless the kernel applies
    a norm), and enough columns to wrap around the ring buffer.
    """
    is_mixed = len(kernel.layouts) > 1
    layouts = kernel.layouts if is_mixed else kernel.layouts * 2
    cols = _test_cols(kernel)
    tokens = 3 if kernel.normed else kernel.tokens + 1
    parts, matrices = zip(*(fixture.matrix(layout, cols) for layout in layouts), strict=True)
    rows = len(layouts) * ROWS
    epsilon = 0.5
    x: Values
    x, gpu_x = fixture.numbers(tokens, cols, kernel.dtype)
    norm, gpu_norm = fixture.numbers(1, cols, kernel.dtype)
    if kernel.normed:
        x = rounded(rms_normalized(x, epsilon) * norm, kernel.dtype)
    firsts = range(0, rows, ROWS)
    normed_tokens = tokens if kernel.normed else 0
    problem = Problem(matrices, firsts, kernel.engine, kernel.dtype, kernel.tokens, normed_tokens)
    shape = _shape_for(problem, kernel.pipeline, fixture)

    def run(
        y: Array2D,
        bias: Array2D | None = None,
        gate: str | None = None,
        keys: int = 0,
        residual: int = 0,
    ) -> Values:
        launch = quantized.MatmulLaunch(replace(problem, gate=gate), shape)
        launch.multiply(fixture.stream, gpu_x, bias, y, keys, residual, gpu_norm.address, epsilon)
        return fixture.get(y)

    y = fixture.empty(tokens, rows, "float32")
    found = run(y)
    is_exact = kernel.tokens <= engines.EXACT_TOKENS and not kernel.normed
    yield is_close(found, x @ np.vstack(parts).T, "float32" if is_exact else kernel.dtype)

    if kernel.tokens >= engines.EXACT_TOKENS:
        halves = fixture.empty(2 * tokens, rows, "float32")
        sliced = quantized.MatmulLaunch(problem, structs.replace(shape, slices=2))
        sliced.multiply(fixture.stream, gpu_x, None, halves.some_rows(range(tokens)))
        yield is_close(fixture.get(halves).reshape(2, tokens, rows).sum(0), found)

    keys = fixture.empty(tokens, 1, "int64")
    run(y, keys=keys.address)
    yield np.array_equal(~fixture.get(keys)[:, 0] & 0xFFFFFFFF, found.argmax(1))

    bias, gpu_bias = fixture.numbers(1, rows, "float32")
    expected: Values = found + bias
    gate = None if is_mixed else "silu"
    if gate:
        expected = swiglu(expected[:, :ROWS], expected[:, ROWS:])
    residual, gpu_residual = fixture.numbers(tokens, expected.shape[1], kernel.dtype)
    narrow_y = fixture.empty(tokens, gpu_residual.cols, kernel.dtype)
    found = run(narrow_y, gpu_bias, gate, residual=gpu_residual.address)
    yield is_close(found, expected + residual, kernel.dtype)


def add_parts(fixture: Fixture, kernel: Kernel) -> Iterator[bool]:
    """Test the kernel that adds a matmul's slices."""
    for dtype in FLOATS:
        parts, gpu_parts = fixture.numbers(6, 300, dtype)
        bias, gpu_bias = fixture.numbers(1, 300, dtype)
        residual, gpu_residual = fixture.numbers(2, 150, dtype)
        y = fixture.empty(2, 150, dtype)
        sums.add_parts(
            fixture.stream, gpu_parts, 3, 2 * 300, y, gpu_bias, "silu", gpu_residual.address
        )
        gate, up = np.hsplit(parts.reshape(3, 2, 300).sum(0) + bias, 2)
        yield is_close(fixture.get(y), swiglu(gate, up) + residual, dtype)


def _shape_for(problem: Problem, pipeline: str, fixture: Fixture) -> LaunchShape:
    shape = LaunchShape(2, engines.STAGED.get(pipeline, 2), pipeline)
    fits = problem.fits(shape, fixture.stream.device)
    return shape if fits else LaunchShape(1, shape.row_warps, pipeline)


def _test_cols(kernel: MatmulKernel) -> int:
    """Enough columns to wrap two warps' ring buffers. Small blocks end in a partial step."""
    widest = max(kernel.layouts, key=engines.tile_width)
    if kernel.pipeline == engines.REGISTERS:
        return (2 * kernel.engine.ring(widest, kernel.tokens) + 1) * engines.tile_width(widest)
    stages = max(ring_stages(layout, kernel.pipeline) for layout in kernel.layouts)
    return 2 * stages * engines.STEP_COLS + widest.contract.cols
