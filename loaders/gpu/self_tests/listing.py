"""Lists the kernels that there are to test."""

from collections.abc import Iterator
from itertools import cycle, product

from qpack.format_spec.layouts.shipped import LAYOUTS, Layout
from qpack.loaders.gpu import catalog
from qpack.loaders.gpu.catalog import Kernel, matmul_kernel
from qpack.loaders.gpu.engines import ASYNC_ARCH, TENSOR_CORE, engines_for, pipelines_for

# The types that llama-quantize most often gives to matrices that share an input.
_USUAL_PAIRS = (
    *("q2_k q3_k", "q2_k q4_k", "q3_k q5_k", "iq4_xs q5_k", "q4_k q5_k", "q4_k q6_k", "q5_k q6_k"),
    *("iq4_nl q5_1", "q4_0 q5_0", "q5_0 q8_0"),
)
# The sizes of a key and of a value, and the query heads that share them.
_USUAL_HEADS = (
    (96, 96, 1),
    (128, 128, 4),
    (64, 64, 8),
    (256, 256, 2),
    (576, 512, 8),
    (512, 512, 8),
)
_USUAL_STATE = 128


def first_kernels(layout: Layout, arch: int) -> tuple[Kernel, list[Kernel]]:
    """The kernels that a load tests for a layout: its last fallback, and those for batch 1."""
    decoding: list[Kernel] = [
        matmul_kernel((layout.name,), engine, "float16", engine.passes[0], pipeline)
        for engine in engines_for(layout)
        if engine.oldest_arch <= arch
        for pipeline in pipelines_for(layout, engine.passes[0], arch)
    ]
    return catalog.dequantize_kernel(layout.name, "float32"), decoding


def kernels_of(layout: Layout) -> Iterator[Kernel]:
    """A layout's kernels. MoE ones are listed for one pipeline only, as the rest are alike."""
    names = (layout.name,)
    if not layout.is_plain:
        yield from (catalog.dequantize_kernel(layout.name, dtype) for dtype in catalog.CUDA_TYPES)
    yield catalog.routed_fp32_kernel(layout.name)
    for engine, dtype in product(engines_for(layout), catalog.ACTIVATION_DTYPES):
        for tokens in engine.passes:
            pipelines = pipelines_for(layout, tokens, ASYNC_ARCH)
            for pipeline in pipelines:
                yield matmul_kernel(names, engine, dtype, tokens, pipeline)
                if engine is TENSOR_CORE and tokens == engine.passes[0]:
                    yield matmul_kernel(names, engine, dtype, tokens, pipeline, normed=True)
            yield matmul_kernel(names, engine, dtype, tokens, pipelines[0], routed=True)


def mixed_kernels() -> Iterator[Kernel]:
    """Kernels for fused matrices of two quantization types. Only common pairs are listed."""
    for pair, family in product(_USUAL_PAIRS, ("mma16", "row32")):
        names = tuple(f"{kind}/{family}" for kind in pair.split())
        if all(name in LAYOUTS for name in names):
            (engine,) = engines_for(LAYOUTS[names[0]])
            for tokens in engine.passes:
                pipeline = pipelines_for(LAYOUTS[names[0]], tokens, ASYNC_ARCH)[0]
                yield matmul_kernel(names, engine, "float16", tokens, pipeline)


def mixer_kernels() -> Iterator[Kernel]:
    """For the commonest shapes of heads, and DeepSeek's latent one. Others are made alike."""
    for dtype, shape in zip(cycle(catalog.CUDA_TYPES), _USUAL_HEADS):
        yield catalog.split_attention_kernel(dtype, *shape)
    for dtype, (key_size, value_size, _) in zip(cycle(catalog.ACTIVATION_DTYPES), _USUAL_HEADS):
        if tiled := catalog.tiled_attention_kernel(dtype, key_size, value_size):
            yield tiled
    yield catalog.split_attention_kernel("float16", 256, 256, 8, is_biased=True)
    if biased := catalog.tiled_attention_kernel("bfloat16", 128, 128, is_biased=True):
        yield biased
    yield catalog.delta_rule_kernel(_USUAL_STATE)


def all_kernels() -> Iterator[Kernel]:
    yield from catalog.UNTYPED_KERNELS
    for layout in catalog.KERNEL_LAYOUTS.values():
        yield from kernels_of(layout)
    yield from mixed_kernels()
    yield from mixer_kernels()
