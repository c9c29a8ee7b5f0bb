"""The self-tests of the matmul kernels, which compare small results with NumPy's."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np
from msgspec import structs
from numpy.typing import NDArray

from qpack.loaders.gpu import engines
from qpack.loaders.gpu.catalog import Kernel, MatmulKernel, RoutedFp32Kernel
from qpack.loaders.gpu.launch import quantized
from qpack.loaders.gpu.launch.routes import Routes
from qpack.loaders.gpu.launch.shapes import LaunchShape, Problem, ring_stages
from qpack.loaders.gpu.runtime.device import Array2D
from .fixture import ROWS, Fixture, is_close, rounded

# The tests hold two of three experts. The last token goes to the one that is not held.
_HELD, _EXPERTS = range(1, 3), 3


def matmul(fixture: Fixture, kernel: MatmulKernel) -> Iterator[bool]:
    if not kernel.routed:
        return _in_order(fixture, kernel)
    layouts = kernel.layouts
    stacks = [fixture.matrix(layout, _test_cols(kernel), len(_HELD)) for layout in layouts]
    firsts, matrices = range(0, len(layouts) * ROWS, ROWS), [matrix for _, matrix in stacks]
    problem = Problem(matrices, firsts, kernel.engine, kernel.dtype, kernel.tokens, runs=1)
    launch = quantized.MatmulLaunch(problem, _shape_for(problem, kernel.pipeline, fixture))
    weights = np.hstack([values.reshape(len(_HELD), ROWS, -1) for values, _ in stacks])
    rounding = "float32" if kernel.tokens <= engines.EXACT_TOKENS else kernel.dtype
    return _routed(fixture, launch, weights, kernel.dtype, rounding)


def routed_fp32(fixture: Fixture, kernel: RoutedFp32Kernel) -> Iterator[bool]:
    cols = engines.STEP_COLS + kernel.layout.contract.cols
    values, matrix = fixture.matrix(kernel.layout, cols, len(_HELD))
    launch, weights = quantized.RoutedFp32Launch(matrix, 0), values.reshape(len(_HELD), ROWS, -1)
    return _routed(fixture, launch, weights, "float16", "float32")


def sort_pairs(fixture: Fixture, kernel: Kernel) -> Iterator[bool]:
    ids = fixture.random.integers(-1, _EXPERTS + 1, 100)
    routes = Routes(fixture.put(ids, "int64"), _HELD, _EXPERTS)
    runs = routes.sorted(fixture.stream, 8, lambda n: fixture.empty(1, n, "uint8").address).runs
    assert runs is not None
    found = fixture.get(runs)
    yield sorted(found[found > 0]) == list(range(1, len(ids) + 1))
    # Which of an expert's runs a pair is in may vary, so only their experts are compared.
    experts = np.array([-2, *np.where(np.isin(ids, _HELD), ids, -1)])
    own, expected = (experts[one[one.any(1)]].tolist() for one in (found, _runs_of(ids, 8)))
    yield sorted(own) == sorted(expected)


def _runs_of(ids: NDArray[Any], slots: int) -> NDArray[Any]:
    """The runs that sort_pairs should write for these ids."""
    experts = np.where(np.isin(ids, _HELD), ids, -1)
    pairs = [np.flatnonzero(experts == expert) + 1 for expert in np.unique(experts)]
    return np.concatenate([np.pad(own, (0, -len(own) % slots)) for own in pairs]).reshape(-1, slots)


def _routed(
    fixture: Fixture,
    launch: quantized.ProductLaunch,
    weights: NDArray[Any],
    dtype: str,
    rounding: str,
) -> Iterator[bool]:
    """Test an MoE matmul in which one expert's tokens need more than one run.

    The first launch searches the ids. The second reads sorted runs, and applies a gate.
    """
    ids, (_, rows, cols) = np.array([2, 1, *[2] * (launch.tokens + 1), 0]), weights.shape
    (x, given), (bias, added) = (
        fixture.numbers(len(ids), cols, dtype),
        fixture.numbers(2, rows, dtype),
    )
    products = np.einsum("tc,erc->etr", x, weights)[ids - 1, np.arange(len(ids))]
    is_held, routes = ids[:, None] > 0, Routes(fixture.put(ids, "int32"), _HELD, _EXPERTS)
    y = fixture.put(np.ones((len(ids), rows)), "float32")
    routes.multiply(fixture.stream, launch, given, None, y)
    yield is_close(found := fixture.get(y), products * is_held, rounding)
    factors, held = fixture.numbers(len(ids), 1, dtype)
    runs = np.pad(_runs_of(ids, launch.tokens), ((1, 0), (0, 0)))
    scales, scaling = fixture.numbers(len(_HELD), 1, "float32")
    factors *= scales[ids - 1]
    routes = replace(routes, factors=held, runs=fixture.put(runs, "int32"), scales=scaling.address)
    routes.multiply(fixture.stream, launch, given, added, y, "silu")
    yield is_close(fixture.get(y), found / (1 + np.exp(-found)) * (found + bias[ids - 1]) * factors)


def _in_order(fixture: Fixture, kernel: MatmulKernel) -> Iterator[bool]:
    """Test an ordinary matmul, its fused argmax and its epilogue.

    It covers each of the kernel's types, more tokens than one pass takes (unless the kernel applies
    a norm), and enough columns to wrap around the ring buffer.
    """
    layouts = kernel.layouts if kernel.layouts[1:] else kernel.layouts * 2
    cols, tokens = _test_cols(kernel), 3 if kernel.normed else kernel.tokens + 1
    parts, matrices = zip(*(fixture.matrix(one, cols) for one in layouts), strict=True)
    rows, epsilon = len(layouts) * ROWS, 0.5
    (x, given), (norm, held) = (fixture.numbers(n, cols, kernel.dtype) for n in (tokens, 1))
    if kernel.normed:
        x = rounded(x / np.sqrt(np.mean(x**2, 1, keepdims=True) + epsilon) * norm, kernel.dtype)
    firsts = range(0, rows, ROWS)
    problem = Problem(
        matrices, firsts, kernel.engine, kernel.dtype, kernel.tokens, tokens * kernel.normed
    )
    shape = _shape_for(problem, kernel.pipeline, fixture)

    def run(
        y: Array2D, bias: Array2D | None = None, gate: str | None = None, **addresses: Any
    ) -> Any:
        launch = quantized.MatmulLaunch(replace(problem, gate=gate), shape)
        launch.multiply(
            fixture.stream, given, bias, y, **addresses, norm=held.address, epsilon=epsilon
        )
        return fixture.get(y)

    found = run(y := fixture.empty(tokens, rows, "float32"))
    is_exact = kernel.tokens <= engines.EXACT_TOKENS and not kernel.normed
    yield is_close(found, x @ np.vstack(parts).T, "float32" if is_exact else kernel.dtype)
    if kernel.tokens >= engines.EXACT_TOKENS:
        halves = fixture.empty(2 * tokens, rows, "float32")
        sliced = quantized.MatmulLaunch(problem, structs.replace(shape, slices=2))
        sliced.multiply(fixture.stream, given, None, halves.some_rows(range(tokens)))
        yield is_close(fixture.get(halves).reshape(2, tokens, rows).sum(0), found)
    run(y, keys=(keys := fixture.empty(tokens, 1, "int64")).address)
    yield np.array_equal(~fixture.get(keys)[:, 0] & 0xFFFFFFFF, found.argmax(1))
    bias, added = fixture.numbers(1, rows, "float32")
    expected, gate = found + bias, None if kernel.layouts[1:] else "silu"
    if gate:
        expected = expected[:, :ROWS] * expected[:, ROWS:] / (1 + np.exp(-expected[:, :ROWS]))
    residual, kept = fixture.numbers(tokens, expected.shape[1], kernel.dtype)
    narrow = run(fixture.empty(tokens, kept.cols, kernel.dtype), added, gate, residual=kept.address)
    yield is_close(narrow, expected + residual, kernel.dtype)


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
