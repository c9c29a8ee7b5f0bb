"""Assembles each kernel's self-contained source. It is compiled only when it is first used."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache

from qpack.format_spec.base.sizes import ceil_div
from qpack.format_spec.layouts.ggml_types import WEIGHT_DTYPES
from qpack.format_spec.layouts.plain import PLAIN_LAYOUTS
from qpack.format_spec.layouts.shipped import LAYOUTS, RAW, WIDE, Layout
from qpack.format_spec.layouts.targets import BFLOAT16_ARCH, OLDEST_ARCH
from qpack.format_spec.layouts.types.float8 import E4M3_DTYPE
from qpack.loaders.quant.source import decoder_source, read_source
from .engines import (
    ASYNC_ARCH,
    REGISTERS,
    STAGED,
    TENSOR_CORE,
    Engine,
    tile_height,
)

WARP = 32
ATTENTION_THREADS = DELTA_RULE_THREADS = 4 * WARP
# The rows of queries that a thread block of tiled attention takes, 16 for each warp.
ATTENTION_ROWS = 64
# The widest value whose sums fit in one warp's registers.
_VALUE_SLICE = 256
ACTIVATION_DTYPES = ("float16", "bfloat16")
CUDA_TYPES = {"float32": "Float32", "float16": "Float16", "bfloat16": "BFloat16"}

# The most (token, expert) pairs that one thread block of an MoE matmul takes.
RUN_PAIRS = 64

KERNEL_LAYOUTS = LAYOUTS | {layout.name: layout for layout in PLAIN_LAYOUTS.values()}

_READERS = {RAW: "RawReader", "mma16": "Mma16Reader", "row32": "Row32Reader", WIDE: "WideReader"}
_PASS_PARTS = {False: ("product", "pass_in_order"), True: ("product", "pairs", "pass_routed")}
_VIEWS = ("block_reduction", "views")
_ROUTER_PARTS = ("block_reduction", "ranking", "router")
_SELECT_PARTS = ("block_reduction", "ranking", "select")
_MATMUL_PARTS = ("group_decoder", "ranking", "activations", "rings", "matmul")


@dataclass(frozen=True)
class Kernel:
    name: str
    parts: tuple[str, ...]
    entry: str = ""
    oldest_arch: int = OLDEST_ARCH
    # The layouts that it decodes.
    layouts: tuple[Layout, ...] = ()

    @property
    def kind(self) -> str:
        return self.name

    @property
    def source(self) -> str:
        # One string, because CuPy's disk cache ignores the contents of included files.
        texts = [_read_part("ptx"), _read_part("numbers")]
        if self.layouts:
            texts.append(_decoder_source(self.layouts))
        return "\n".join([*texts, *map(_read_part, self.parts), self.entry])


@dataclass(frozen=True, kw_only=True)
class DequantizeKernel(Kernel):
    kind = "dequantize"
    layout: Layout
    dtype: str


@dataclass(frozen=True, kw_only=True)
class MatmulKernel(Kernel):
    kind = "matmul"
    engine: Engine
    dtype: str
    tokens: int
    pipeline: str
    normed: bool
    routed: bool


@dataclass(frozen=True, kw_only=True)
class RoutedFp32Kernel(Kernel):
    kind = "routed_fp32"
    layout: Layout


@dataclass(frozen=True, kw_only=True)
class HeadsKernel(Kernel):
    """Attention for keys and values of these sizes, which are multiples of 16."""

    dtype: str
    key_size: int
    value_size: int
    # Whether it takes relative positions and a mask of blocks, which cost the others nothing.
    is_biased: bool


@dataclass(frozen=True, kw_only=True)
class SplitAttentionKernel(HeadsKernel):
    kind = "split_attention"
    # The most query heads that share one read of the KV cache.
    queries: int


@dataclass(frozen=True, kw_only=True)
class TiledAttentionKernel(HeadsKernel):
    kind = "tiled_attention"
    threads: int
    shared_bytes: int


@dataclass(frozen=True, kw_only=True)
class DeltaRuleKernel(Kernel):
    kind = "delta_rule"
    size: int


NORMALIZE = Kernel("normalize", (*_VIEWS, "elementwise"))
POINTWISE = Kernel("pointwise", (*_VIEWS, "elementwise"))
DOT = Kernel("dot", (*_VIEWS, "elementwise"))
CLIP_LENGTH = Kernel("clip_length", (*_VIEWS, "elementwise"))
MIX_RESIDUALS = Kernel("mix_residuals", (*_VIEWS, "elementwise"))
KEEP_ROWS = Kernel("keep_rows", (*_VIEWS, "elementwise"))
SUM_EXPERTS = Kernel("sum_experts", (*_VIEWS, "elementwise"))
EPILOGUE = Kernel("epilogue", ("readers", "product", *_VIEWS, "epilogue"))
ROPE_STORE = Kernel("rope_store", (*_VIEWS, "batch", "rope_store"))
MERGE_SPLITS = Kernel("merge_splits", (*_VIEWS, "batch", "attend"))
CONV = Kernel("conv", (*_VIEWS, "batch", "conv"))
_INDEXER_PARTS = (*_VIEWS, "batch", "ranking", "rope_store", "indexer")
INDEX_STORE = Kernel("index_store", _INDEXER_PARTS)
SCORE_BLOCKS = Kernel("score_blocks", _INDEXER_PARTS)
CHOOSE_BLOCKS = Kernel("choose_blocks", _INDEXER_PARTS)
INDEXER_KERNELS = (INDEX_STORE, SCORE_BLOCKS, CHOOSE_BLOCKS)
ROUTE_TOKENS = Kernel("route_tokens", _ROUTER_PARTS)
MOVE_BYTES = Kernel("move_bytes", ("move_bytes",))
COPY_ROWS = Kernel("copy_rows", ("dense",))
COPY_BYTES = Kernel("copy_bytes", ("dense",))
MIXED_MATMUL = Kernel("mixed_matmul", ("dense",))
KEYS_TO_IDS = Kernel("keys_to_ids", _SELECT_PARTS)
TOP_K = Kernel("top_k", _SELECT_PARTS)
PLAIN_TOP_K = Kernel("plain_top_k", _SELECT_PARTS)
SORT_PAIRS = Kernel("sort_pairs", ("readers", "product", "pairs", "sort_pairs"))
ADD_PARTS = Kernel("add_parts", ("readers", "product", "add_parts"))
ROUTER_LOGITS = Kernel("router_logits", _ROUTER_PARTS)
CHOOSE_EXPERTS = Kernel("choose_experts", _ROUTER_PARTS)
_CACHE_PARTS = ("readers", "product", "pairs", *_SELECT_PARTS, "expert_cache")
PLAN_EXPERTS = Kernel("plan_experts", _CACHE_PARTS)
FETCH_EXPERTS = Kernel("fetch_experts", _CACHE_PARTS)
RELEASE_EXPERTS = Kernel("release_experts", _CACHE_PARTS)
CACHE_KERNELS = (PLAN_EXPERTS, FETCH_EXPERTS, RELEASE_EXPERTS)
UNTYPED_KERNELS = (
    NORMALIZE,
    POINTWISE,
    DOT,
    CLIP_LENGTH,
    MIX_RESIDUALS,
    KEEP_ROWS,
    SUM_EXPERTS,
    EPILOGUE,
    ROPE_STORE,
    MERGE_SPLITS,
    CONV,
    *INDEXER_KERNELS,
    ROUTE_TOKENS,
    *CACHE_KERNELS,
    ADD_PARTS,
    ROUTER_LOGITS,
    CHOOSE_EXPERTS,
    SORT_PAIRS,
    MOVE_BYTES,
    COPY_ROWS,
    COPY_BYTES,
    MIXED_MATMUL,
    KEYS_TO_IDS,
    TOP_K,
    PLAIN_TOP_K,
)


def _decoder(layout: Layout, reader: str = "") -> tuple[str, str]:
    """A layout's part of a kernel name, and the C++ type that decodes it."""
    kind = layout.contract.type
    label = layout.name.replace("/", "_").replace("-", "_")
    if WEIGHT_DTYPES.get(kind) == E4M3_DTYPE:
        return label, "PlainFloat8"
    if layout.is_plain:
        return label, f"PlainNumbers<{CUDA_TYPES[WEIGHT_DTYPES[kind]]}>"
    return label, f"{kind}<{reader or _READERS[layout.variant]}>"


def _decoder_source(layouts: Sequence[Layout]) -> str:
    shared = decoder_source(layout.contract.type for layout in layouts if not layout.is_plain)
    own = ["plain_numbers"]
    if any(layout.variant == WIDE for layout in layouts):
        own.append("wide_scales")
    return "\n".join([*map(_read_part, ("words", "readers")), shared, *map(_read_part, own)])


def _read_part(part: str) -> str:
    return read_source("gpu", f"kernels/{part}.cu")


@cache
def matmul_kernel(
    layout_names: tuple[str, ...],
    engine: Engine,
    dtype: str,
    tokens: int,
    pipeline: str = REGISTERS,
    normed: bool = False,
    routed: bool = False,
) -> MatmulKernel:
    layouts = tuple(KERNEL_LAYOUTS[name] for name in layout_names)
    number = CUDA_TYPES[dtype]
    labels = []
    rings = []
    for layout in layouts:
        label, block = _decoder(layout, "" if pipeline == REGISTERS else "SharedReader")
        multiplier = f"{engine.name}Engine<{block}, {number}, {tokens}>"
        if normed:
            activations = f"NormedActivations<{block}, {number}>"
        elif pipeline in STAGED:
            activations = f"StagedActivations<{block}, {tokens}, {STAGED[pipeline]}>"
        elif engine is TENSOR_CORE:
            activations = f"DirectActivations<{block}, {tokens}>"
        else:
            activations = f"{multiplier}::Activations"
        if pipeline == REGISTERS:
            depth = engine.ring(layout, tokens)
            rings.append(f"RegisterRing<{multiplier}, {activations}, {depth}>")
        else:
            rings.append(f"SharedRing<{multiplier}, {activations}>")
        labels.append(label)
    name = f"matmul_{'_'.join(labels)}_{engine.name.lower()}_{dtype}_m{tokens}_{pipeline}"
    if normed:
        name += "_normed"
    if routed:
        name += "_routed"
    threads = WARP * engine.warps(layouts, dtype, tokens, pipeline)
    entry = (
        f'extern "C" __global__ __launch_bounds__({threads}, 1) void {name}(const Product product) '
        f"{{ matmul<{tokens}, {tile_height(layouts[0])}, {', '.join(rings)}>(product); }}"
    )
    oldest_arch = engine.oldest_arch
    if dtype == "bfloat16" or PLAIN_LAYOUTS["bfloat16"] in layouts:
        oldest_arch = max(oldest_arch, BFLOAT16_ARCH)
    if pipeline != REGISTERS:
        oldest_arch = max(oldest_arch, ASYNC_ARCH)
    return MatmulKernel(
        name,
        (*_PASS_PARTS[routed], *_MATMUL_PARTS, engine.source),
        entry,
        oldest_arch,
        layouts=layouts,
        engine=engine,
        dtype=dtype,
        tokens=tokens,
        pipeline=pipeline,
        normed=normed,
        routed=routed,
    )


@cache
def routed_fp32_kernel(layout_name: str) -> Kernel:
    layout = KERNEL_LAYOUTS[layout_name]
    label, block = _decoder(layout)
    name = f"routed_fp32_{label}"
    rows = f"DecodedRows<{block}>"
    if layout.is_plain:
        rows = f"PlainRows<Dtype::{WEIGHT_DTYPES[layout.contract.type].upper()}>"
    entry = (
        f'extern "C" __global__ __launch_bounds__(WARPS * WARP, 1) void {name}'
        f"(const Product product) {{ routed_fp32<{rows}>(product); }}"
    )
    parts = ("dequantize", *_PASS_PARTS[True], "routed_fp32")
    return RoutedFp32Kernel(name, parts, entry, layouts=(layout,), layout=layout)


@cache
def dequantize_kernel(layout_name: str, dtype: str) -> Kernel:
    layout = LAYOUTS[layout_name]
    label, block = _decoder(layout)
    name = f"dequantize_{label}_{dtype}"
    entry = (
        f'extern "C" __global__ void {name}'
        "(const Matrix matrix, int row_blocks, RowIds wanted, int items, u8* out) "
        f"{{ dequantize<{block}, {CUDA_TYPES[dtype]}>(matrix, row_blocks, wanted, items, out); }}"
    )
    return DequantizeKernel(
        name, ("dequantize",), entry, layouts=(layout,), layout=layout, dtype=dtype
    )


@cache
def split_attention_kernel(
    dtype: str, key_size: int, value_size: int, queries: int, is_biased: bool = False
) -> SplitAttentionKernel:
    name = f"split_attention_{dtype}_k{key_size}_v{value_size}_q{queries}"
    if is_biased:
        name += "_biased"
    arguments = f"{key_size}, {value_size}, {queries}, {int(is_biased)}"
    part = f"SplitAttention<{CUDA_TYPES[dtype]}, {arguments}>"
    return SplitAttentionKernel(
        name,
        (*_VIEWS, "batch", "attend", "split_attention"),
        _entry(name, ATTENTION_THREADS, "Attend", part),
        dtype=dtype,
        key_size=key_size,
        value_size=value_size,
        is_biased=is_biased,
        queries=queries,
    )


@cache
def tiled_attention_kernel(
    dtype: str, key_size: int, value_size: int, is_biased: bool = False
) -> TiledAttentionKernel | None:
    """None if there is none for such heads. Wider ones get shorter tiles, to fit the registers."""
    slices = ceil_div(value_size, _VALUE_SLICE)
    if dtype not in ACTIVATION_DTYPES or slices > 2 or value_size % (16 * slices):
        return None
    widest = max(key_size, value_size)
    tile = 64 if widest <= 128 else 32 if widest <= 256 else 16
    name = f"tiled_attention_{dtype}_k{key_size}_v{value_size}"
    if is_biased:
        name += "_biased"
    arguments = f"{key_size}, {value_size}, {tile}, {slices}, {int(is_biased)}"
    part = f"TiledAttention<{CUDA_TYPES[dtype]}, {arguments}>"
    threads = ATTENTION_ROWS // 16 * slices * WARP
    return TiledAttentionKernel(
        name,
        (*_VIEWS, "batch", "attend", "tiled_attention"),
        _entry(name, threads, "Attend", part),
        BFLOAT16_ARCH if dtype == "bfloat16" else TENSOR_CORE.oldest_arch,
        dtype=dtype,
        key_size=key_size,
        value_size=value_size,
        is_biased=is_biased,
        threads=threads,
        shared_bytes=2 * (ATTENTION_ROWS * (key_size + 8) + tile * (widest + 8)),
    )


@cache
def delta_rule_kernel(size: int) -> DeltaRuleKernel:
    name = f"delta_rule_{size}"
    entry = _entry(name, DELTA_RULE_THREADS, "DeltaRule", f"DeltaSlice<{size}>")
    return DeltaRuleKernel(name, (*_VIEWS, "batch", "delta_rule"), entry, size=size)


def _entry(name: str, threads: int, task: str, part: str) -> str:
    return (
        f'extern "C" __global__ __launch_bounds__({threads}, 1) void {name}'
        f"(const {task} task) {{ {part}::run(task); }}"
    )
