"""Pick the kernels for a product, and their launch shapes."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from itertools import accumulate

from ..catalog import (
    ACTIVATION_DTYPES,
    EXACT_TOKENS,
    MIXED_MATMUL,
    Engine,
    dequantize_kernel,
    matmul_kernel,
)
from ..checks.known_answer import KnownAnswers
from ..launch.arguments import MAX_SEGMENTS
from ..launch.matrix import Matrix
from ..launch.quantized import MatmulLaunch
from ..launch.shapes import LaunchShape, Problem
from ..runtime.device import Table
from .gemm import Gemm


def choose(
    matrices: Sequence[Matrix | Table],
    dtype: str,
    batch: int,
    ranking: bool,
    engines: Mapping[str, Engine],
    answers: KnownAnswers,
    shape_for: Callable[[Problem], LaunchShape],
) -> tuple[list[MatmulLaunch], list[Gemm]]:
    """The fused launches, and the general path for the rest. `ranking` fuses at any batch."""
    fused: dict[tuple[str, int], list[tuple[int, Matrix]]] = defaultdict(list)
    gemms = []
    starts = accumulate((matrix.rows for matrix in matrices), initial=0)
    for first, matrix in zip(starts, matrices, strict=False):
        # Weights are rounded to x's type only for a large batch, and only if they survive it.
        rounds = batch > EXACT_TOKENS and (matrix.fits_float16 or dtype != "float16")
        if not matrix.rows:
            continue
        if isinstance(matrix, Table):
            if matrix.dtype != dtype and batch <= EXACT_TOKENS and answers.trusts(MIXED_MATMUL):
                gemms.append(Gemm(first, matrix, None))
            else:
                is_usable = rounds or matrix.dtype == dtype
                gemms.append(Gemm(first, matrix, dtype if is_usable else "float32"))
            continue
        name, engine = matrix.layout.name, engines[matrix.layout.family]
        most = engine.tokens_for(batch if rounds else min(batch, EXACT_TOKENS))
        can_fuse = dtype in ACTIVATION_DTYPES and (ranking or batch <= engine.largest_batch)
        # A kernel that fails its check gives way to one for fewer tokens.
        for tokens in reversed(engine.passes if can_fuse else ()):
            if tokens <= most and answers.trusts(matmul_kernel(name, engine, dtype, tokens)):
                fused[name, tokens].append((first, matrix))
                break
        else:
            rounds = rounds and answers.trusts(dequantize_kernel(name, dtype))
            gemms.append(Gemm(first, matrix, dtype if rounds else "float32"))
    launches = []
    for (_, tokens), members in fused.items():
        for index in range(0, len(members), MAX_SEGMENTS):
            firsts, alike = zip(*members[index : index + MAX_SEGMENTS], strict=True)
            problem = Problem(alike, firsts, engines[alike[0].layout.family], dtype, tokens)
            launches.append(MatmulLaunch(problem, shape_for(problem)))
    return launches, gemms
