"""The self-tests of the engine's kernels, on the problems that the CPU's are given too."""

from collections.abc import Callable, Iterator
from contextlib import closing
from functools import partial

import numpy as np

from qpack.loaders.core.dtypes import FLOATS
from qpack.loaders.gpu import catalog
from qpack.loaders.gpu.catalog import (
    DeltaRuleKernel,
    HeadsKernel,
    Kernel,
    SplitAttentionKernel,
    TiledAttentionKernel,
)
from qpack.loaders.gpu.launch import attention
from qpack.loaders.gpu.launch.operators import Epilogue, Launch, launch_of
from qpack.loaders.gpu.runtime.memory import GpuMemory
from qpack.loaders.operators import samples
from qpack.loaders.operators.activations import apply_gate
from qpack.loaders.operators.attention import Attend
from qpack.loaders.operators.base import Operator
from qpack.loaders.operators.batch import KvLayer
from .fixture import Fixture, is_close

SAMPLES: dict[str, samples.Samples] = {
    catalog.NORMALIZE.name: samples.normalize_samples,
    catalog.POINTWISE.name: samples.pointwise_samples,
    catalog.DOT.name: samples.dot_samples,
    catalog.CLIP_LENGTH.name: samples.clip_length_samples,
    catalog.MIX_RESIDUALS.name: samples.mix_residuals_samples,
    **{kernel.name: samples.indexer_samples for kernel in catalog.INDEXER_KERNELS},
    catalog.KEEP_ROWS.name: samples.keep_rows_samples,
    catalog.SUM_EXPERTS.name: samples.sum_experts_samples,
    catalog.CONV.name: samples.conv_samples,
}
_Attention = Callable[[GpuMemory, Attend], list[Launch]]


def _split(splits: int, memory: GpuMemory, attend: Attend) -> list[Launch]:
    scratch = memory.block(attention.partial_bytes(attend, splits), "a self-test")
    return attention.split_launches(memory, attend, splits, scratch.address)


def _agrees(
    fixture: Fixture,
    problems: samples.Samples,
    dtype: str = "float32",
    attending: _Attention | None = None,
) -> bool:
    with closing(GpuMemory(fixture.stream.device)) as memory:

        def run(operators: list[Operator]) -> None:
            for operator in operators:
                if attending and isinstance(operator, Attend):
                    launches = attending(memory, operator)
                else:
                    launches = [launch_of(memory, operator)]
                with memory.using() as stream:
                    for launch in launches:
                        launch.queue(stream)

        with np.errstate(all="ignore"):
            return samples.agree(problems, memory, run, dtype)


def simple(fixture: Fixture, kernel: Kernel) -> Iterator[bool]:
    yield _agrees(fixture, SAMPLES[kernel.name])


def delta_rule(fixture: Fixture, kernel: DeltaRuleKernel) -> Iterator[bool]:
    """A run has more tokens than are staged at once."""
    yield _agrees(fixture, partial(samples.delta_rule_samples, size=kernel.size, tokens=19))


def _attention_samples(kernel: HeadsKernel, tokens: int, heads: int) -> samples.Samples:
    shape = KvLayer(1, kernel.key_size, kernel.value_size, kernel.dtype)
    return partial(
        samples.attention_samples,
        shape=shape,
        tokens=tokens,
        heads=heads,
        is_biased=kernel.is_biased,
    )


def split_attention(fixture: Fixture, kernel: SplitAttentionKernel) -> Iterator[bool]:
    problems = _attention_samples(kernel, 6, kernel.queries)
    for splits in (1, 2):
        yield _agrees(fixture, problems, kernel.dtype, partial(_split, splits))


def tiled_attention(fixture: Fixture, kernel: TiledAttentionKernel) -> Iterator[bool]:
    """Its rows fill one thread block, and part of another."""

    def tiled(memory: GpuMemory, attend: Attend) -> list[Launch]:
        return [attention.tiled_launch(memory, attend, kernel)]

    yield _agrees(fixture, _attention_samples(kernel, 24, 3), kernel.dtype, tiled)


def around_attention(fixture: Fixture, kernel: Kernel) -> Iterator[bool]:
    """The write to the KV cache and the merge show only through attention, so the smallest runs."""
    problems = partial(samples.attention_samples, shape=KvLayer(1, 12, 10, "float32"))
    splits = 2 if kernel is catalog.MERGE_SPLITS else 1
    yield _agrees(fixture, problems, attending=partial(_split, splits))


def epilogue(fixture: Fixture, kernel: Kernel) -> Iterator[bool]:
    ids = np.array([1, 0, 1])
    for dtype in FLOATS:
        product, gpu_product = fixture.numbers(3, 600, "float32")
        bias, gpu_bias = fixture.numbers(2, 600, "float32")
        scales, gpu_scales = fixture.numbers(2, 2, "float32")
        factors, gpu_factors = fixture.numbers(3, 1, "float32")
        residual, gpu_residual = fixture.numbers(3, 300, dtype)
        out = fixture.empty(3, 300, dtype)
        experts = fixture.put(ids, "int64")
        task = Epilogue(
            gpu_product,
            out,
            (300, 300),
            gpu_bias,
            gpu_scales,
            "silu",
            0.5,
            gpu_residual,
            experts,
            gpu_factors,
        )
        task.launch().queue(fixture.stream)
        linear = product * np.repeat(scales.T[ids], 300, 1) + bias[ids]
        expected = apply_gate("silu", linear.astype(np.float32)) * factors * 0.5 + residual
        yield is_close(fixture.get(out), expected, dtype)
