"""Choose the kernels for a matmul, and their launch shapes."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate
from typing import NamedTuple

from qpack.format_spec.base.sizes import ceil_div, pieces_of
from qpack.loaders.gpu import catalog, engines
from qpack.loaders.gpu.engines import EXACT_TOKENS, REGISTERS, RING, STAGED, TENSOR_CORE, Engine
from qpack.loaders.gpu.launch.arguments import MAX_SEGMENTS
from qpack.loaders.gpu.launch.matrix import Matrix, as_matrix
from qpack.loaders.gpu.launch.quantized import MatmulLaunch, launch_for
from qpack.loaders.gpu.launch.shapes import Problem
from qpack.loaders.gpu.runtime.device import Array2D, Device
from qpack.loaders.gpu.self_tests.results import self_tests
from .autotuning import BUSY_SHARE, Tuning
from .gemm import Gemm

# The most normalized activations to keep in shared memory; more would crowd out the ring buffers.
_NORMED_BYTES = 64 << 10


class MatmulRequest(NamedTuple):
    """What a matmul must do, from which its kernels are chosen.

    `ranking` asks for an argmax, which is fused at any batch size. A norm or a gate is fused if
    possible. For an MoE matmul, `runs` is the expected number of runs (groups of one expert's
    tokens), and `batch` is the tokens that one expert gets on average.
    """

    dtype: str
    batch: int
    ranking: bool = False
    normed: bool = False
    gate: str | None = None
    switched_off: frozenset[str] = frozenset()
    runs: int = 0


@dataclass(frozen=True)
class Steps:
    """A matmul's launches of qpack's kernels, and the cuBLAS path for the other matrices."""

    launches: list[MatmulLaunch]
    gemms: list[Gemm]


def choose(
    matrices: Sequence[Matrix | Array2D], request: MatmulRequest, arch: int, tuning: Tuning
) -> Steps:
    tiled = [as_matrix(matrix) for matrix in matrices]
    launches, others = fuse_launches(tiled, request, arch, tuning)
    gemms = []
    for first, index in others:
        gemms.append(Gemm(first, matrices[index], _gemm_dtype(matrices[index], request, tuning)))
    return Steps(launches, gemms)


def fuse_launches(
    matrices: Sequence[Matrix], request: MatmulRequest, arch: int, tuning: Tuning
) -> tuple[list[MatmulLaunch], list[tuple[int, int]]]:
    """Group matrices into as few launches as possible, skipping kernels that fail their self-test.

    Also returns (first output, index) for each matrix that no launch covers.
    """
    tests = self_tests(tuning.device)
    off = request.switched_off
    firsts = list(accumulate((matrix.rows for matrix in matrices), initial=0))
    alike: dict[object, list[int]] = defaultdict(list)
    others: list[int] = []
    for index, matrix in enumerate(matrices):
        if matrix.rows and _is_fusable(matrix, request):
            kind = matrix.layout.name if "mixed_types" in off else matrix.layout.family
            alike[kind, _may_round(matrix, request)].append(index)
        elif matrix.rows:
            others.append(index)
    groups = [
        members[some.start : some.stop]
        for members in alike.values()
        for some in pieces_of(len(members), MAX_SEGMENTS)
    ]
    launches = []
    # `groups` grows during the loop, when a launch of several types has to be split up.
    for group in groups:
        members = [(firsts[i], matrices[i]) for i in group]
        is_alone = len(groups) + len(others) == 1
        attempts = (
            launch_for(problem, shape)
            for problem in _problems(members, request, arch, is_alone, tuning.device)
            if request.ranking or request.batch <= _most_fused(problem, off, tuning)
            for shape in tuning.shapes_for(problem, pipeline_groups(problem, arch, off))
            if tests.trusts(problem.kernel(shape.pipeline))
        )
        if launch := next(attempts, None):
            launches.append(launch)
        elif len({matrix.layout.name for _, matrix in members}) > 1:
            groups += [[index] for index in group]
        else:
            others += group
    return launches, [(firsts[index], index) for index in others]


def pipeline_groups(
    problem: Problem, arch: int, off: frozenset[str] = frozenset()
) -> list[list[str]]:
    """The usable pipelines in groups, best first. Within a group, the cost model decides."""
    pipelines = engines.pipelines_for(problem.layouts[0], problem.tokens, arch)
    if "ring" in off:
        groups = [[REGISTERS]]
    elif "staging" in off:
        groups = [[RING], [REGISTERS]]
    else:
        groups = [list(STAGED), [RING], [REGISTERS]]
    return [group for group in groups if group[0] in pipelines]


def _is_fusable(matrix: Matrix, request: MatmulRequest) -> bool:
    is_whole = matrix.cols % engines.tile_width(matrix.layout) == 0
    has_engine = bool(engines.engines_for(matrix.layout))
    return is_whole and has_engine and request.dtype in catalog.ACTIVATION_DTYPES


def _may_round(matrix: Matrix | Array2D, request: MatmulRequest) -> bool:
    """Whether weights may be rounded to x's dtype: only in a large batch, and if they fit it."""
    return request.batch > EXACT_TOKENS and (matrix.fits_float16 or request.dtype != "float16")


def _problems(
    group: Sequence[tuple[int, Matrix]],
    request: MatmulRequest,
    arch: int,
    is_alone: bool,
    device: Device,
) -> Iterator[Problem]:
    firsts, matrices = zip(*group, strict=True)
    first = matrices[0]
    off = request.switched_off
    batch = request.batch if _may_round(first, request) else min(request.batch, EXACT_TOKENS)
    is_pair = len(matrices) == 2 and all(
        matrix.layout == first.layout and matrix.rows == first.rows for matrix in matrices
    )
    gate = request.gate if is_alone and is_pair else None
    can_norm = (
        is_alone and batch <= TENSOR_CORE.passes[0] and 2 * batch * first.cols <= _NORMED_BYTES
    )
    for engine in _engines(matrices, arch, off):
        for tokens in reversed(engine.passes):
            if tokens > engine.tokens_for(batch):
                continue
            may_slice = tokens >= EXACT_TOKENS and _wants_slices(group, request, device)
            problem = Problem(
                matrices, firsts, engine, request.dtype, tokens, 0, gate, request.runs, may_slice
            )
            if problem.kernel().oldest_arch <= arch:
                if request.normed and can_norm and engine is TENSOR_CORE:
                    yield replace(problem, normed_tokens=batch)
                yield problem


def _wants_slices(
    group: Sequence[tuple[int, Matrix]], request: MatmulRequest, device: Device
) -> bool:
    """Whether these matrices have too few rows to fill the GPU, and their outputs are adjacent."""
    if request.runs or request.ranking or request.batch > TENSOR_CORE.passes[-1]:
        return False
    first, _ = group[0]
    last_first, last = group[-1]
    is_adjacent = last_first + last.rows - first == sum(matrix.rows for _, matrix in group)
    blocks = sum(ceil_div(matrix.tile_rows, max(STAGED.values())) for _, matrix in group)
    is_small = blocks < BUSY_SHARE * device.multiprocessors
    return is_adjacent and is_small and self_tests(device).trusts(catalog.ADD_PARTS)


def _engines(matrices: Sequence[Matrix], arch: int, off: frozenset[str]) -> Sequence[Engine]:
    common = min((engines.engines_for(matrix.layout) for matrix in matrices), key=len)
    usable = [engine for engine in common if engine.oldest_arch <= arch]
    return usable[-1:] if "raw_tensor_cores" in off else usable


def _most_fused(problem: Problem, off: frozenset[str], tuning: Tuning) -> float:
    """The largest batch for which qpack's kernel is used rather than a fallback.

    An MoE matmul on tensor cores has no limit, since cuBLAS cannot route. Unquantized weights get
    only one pass, since cuBLAS reads them once at any batch size.
    """
    if problem.runs and problem.engine is TENSOR_CORE:
        return math.inf
    most = tuning.crossover(problem) or problem.engine.largest_batch
    takes_one_pass = "several_passes" in off or any(layout.is_plain for layout in problem.layouts)
    return min(most, TENSOR_CORE.passes[-1]) if takes_one_pass else most


def _gemm_dtype(matrix: Matrix | Array2D, request: MatmulRequest, tuning: Tuning) -> str | None:
    tests = self_tests(tuning.device)
    dtype = request.dtype
    rounds = _may_round(matrix, request)
    if isinstance(matrix, Matrix):
        rounds = rounds and tests.trusts(catalog.dequantize_kernel(matrix.layout.name, dtype))
    elif matrix.dtype == dtype:
        return dtype
    elif request.batch <= EXACT_TOKENS and tests.trusts(catalog.MIXED_MATMUL):
        return None
    return dtype if rounds else "float32"
