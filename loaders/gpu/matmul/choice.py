"""Pick the kernels for a product, and their launch shapes."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate
from typing import NamedTuple

from qpack.format_spec.base.sizes import pieces_of
from .. import catalog
from ..catalog import EXACT_TOKENS, REGISTERS, RING, STAGED, TENSOR_CORE, Engine
from ..checks.known_answer import known_answers
from ..launch.arguments import MAX_SEGMENTS
from ..launch.matrix import Matrix
from ..launch.quantized import MatmulLaunch
from ..launch.shapes import Problem
from ..runtime.device import Table
from .gemm import Gemm
from .winners import Tuning

# Past this, keeping normed tokens in shared memory would crowd out the rings.
_NORMED_BYTES = 64 << 10


class Request(NamedTuple):
    """`ranking` is an argmax, fused at any batch. A norm or a gate is fused if it can be."""

    dtype: str
    batch: int
    ranking: bool = False
    normed: bool = False
    gate: str | None = None
    switched_off: frozenset[str] = frozenset()


@dataclass(frozen=True)
class Steps:
    """The fused launches, and the general path for the rest."""

    launches: list[MatmulLaunch]
    gemms: list[Gemm]


def choose(
    matrices: Sequence[Matrix | Table], request: Request, arch: int, tuning: Tuning
) -> Steps:
    """A kernel that fails its known-answer check gives way to the next that is tried here."""
    answers, off = known_answers(tuning.device), request.switched_off
    alike: dict[object, list[tuple[int, Matrix]]] = defaultdict(list)
    others: list[tuple[int, Matrix | Table]] = []
    for first, matrix in zip(
        accumulate((m.rows for m in matrices), initial=0), matrices, strict=False
    ):
        if (
            matrix.rows
            and isinstance(matrix, Matrix)
            and request.dtype in catalog.ACTIVATION_DTYPES
        ):
            kind = matrix.layout.name if "mixed_types" in off else matrix.layout.family
            alike[kind, _may_round(matrix, request)].append((first, matrix))
        elif matrix.rows:
            others.append((first, matrix))
    groups = [
        members[some.start : some.stop]
        for members in alike.values()
        for some in pieces_of(len(members), MAX_SEGMENTS)
    ]
    launches = []
    # The list grows when a launch of several types has to be taken apart.
    for group in groups:
        attempts = (
            MatmulLaunch(problem, shape)
            for problem in _problems(group, request, arch, is_alone=len(groups) == 1 and not others)
            if request.ranking or request.batch <= _most_fused(problem, off, tuning)
            for shape in tuning.shapes_for(problem, feed_groups(problem, arch, off))
            if answers.trusts(problem.kernel(shape.feed))
        )
        if launch := next(attempts, None):
            launches.append(launch)
        elif len({matrix.layout.name for _, matrix in group}) > 1:
            groups += [[member] for member in group]
        else:
            others += group
    gemms = [Gemm(first, matrix, _gemm_dtype(matrix, request, tuning)) for first, matrix in others]
    return Steps(launches, gemms)


def feed_groups(problem: Problem, arch: int, off: frozenset[str] = frozenset()) -> list[list[str]]:
    """Best first. Within a group, the shape's cost decides."""
    feeds = catalog.feeds_for(problem.layouts[0], problem.tokens, arch)
    groups = [list(STAGED), [RING], [REGISTERS]][2 if "ring" in off else "staging" in off :]
    return [group for group in groups if group[0] in feeds]


def _may_round(matrix: Matrix | Table, request: Request) -> bool:
    """Weights are rounded to x's type only for a large batch, and only if they survive it."""
    return request.batch > EXACT_TOKENS and (matrix.fits_float16 or request.dtype != "float16")


def _problems(
    group: Sequence[tuple[int, Matrix]], request: Request, arch: int, is_alone: bool
) -> Iterator[Problem]:
    firsts, matrices = zip(*group, strict=True)
    first, off = matrices[0], request.switched_off
    batch = request.batch if _may_round(first, request) else min(request.batch, EXACT_TOKENS)
    is_pair = [(m.layout, m.rows) for m in matrices] == [(first.layout, first.rows)] * 2
    gate = request.gate if is_alone and is_pair else None
    can_norm = is_alone and first.layout.family == "mma16" and batch <= TENSOR_CORE.passes[0]
    for engine in _engines(first, arch, off):
        for tokens in (n for n in reversed(engine.passes) if n <= engine.tokens_for(batch)):
            problem = Problem(matrices, firsts, engine, request.dtype, tokens, gate=gate)
            if request.normed and can_norm and 2 * batch * first.cols <= _NORMED_BYTES:
                yield replace(problem, normed=batch)
            yield problem


def _engines(matrix: Matrix, arch: int, off: frozenset[str]) -> Sequence[Engine]:
    engines = [one for one in catalog.ENGINES[matrix.layout.family] if one.oldest_arch <= arch]
    return engines[-1:] if "raw_tensor_cores" in off else engines


def _most_fused(problem: Problem, off: frozenset[str], tuning: Tuning) -> int:
    most = tuning.crossover(problem) or problem.engine.largest_batch
    return min(most, TENSOR_CORE.passes[-1]) if "several_passes" in off else most


def _gemm_dtype(matrix: Matrix | Table, request: Request, tuning: Tuning) -> str | None:
    answers, dtype, rounds = (
        known_answers(tuning.device),
        request.dtype,
        _may_round(matrix, request),
    )
    if isinstance(matrix, Matrix):
        rounds = rounds and answers.trusts(catalog.dequantize_kernel(matrix.layout.name, dtype))
    elif matrix.dtype == dtype:
        return dtype
    elif request.batch <= EXACT_TOKENS and answers.trusts(catalog.MIXED_MATMUL):
        return None
    return dtype if rounds else "float32"
