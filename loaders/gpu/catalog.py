"""Every kernel, as one self-contained source text each, compiled only when it is first used."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from importlib.resources import files
from itertools import combinations, product

from qpack.format_spec.layouts.shipped import LAYOUTS, RAW, WIDE, Layout
from qpack.format_spec.layouts.targets import FAMILIES, OLDEST_ARCH

WARP = 32
BFLOAT16_ARCH = 80
# Up to this batch, no weight is rounded.
EXACT_TOKENS = 16
ACTIVATION_DTYPES = ("float16", "bfloat16")
CUDA_TYPES = {"float32": "Float32", "float16": "Float16", "bfloat16": "BFloat16"}

# How a matmul is fed. The ring of registers runs on any GPU; the others are a ring in shared
# memory, with activations that each warp reads for itself, or that so many tile rows share.
REGISTERS, RING = "registers", "ring"
STAGED = {"staged2": 2, "staged4": 4}
ASYNC_ARCH = 80
STEP_COLS = 256

_LEAN_BLOCK_BYTES = 144
_READERS = {RAW: "RawReader", "mma16": "Mma16Reader", "row32": "Row32Reader", WIDE: "WideReader"}
_DECODER_PARTS = ("readers", "types/k_header", "types/five_bit_codes")
_MATMUL_PARTS = ("group_decoder", "ranking", "product", "activations", "rings", "matmul")


@dataclass(frozen=True)
class Engine:
    """A way to multiply a tile, with a kernel for each number of tokens in `passes`."""

    name: str
    source: str
    oldest_arch: int
    passes: tuple[int, ...]
    largest_batch: int

    def tokens_for(self, batch: int) -> int:
        return next((tokens for tokens in self.passes if tokens >= batch), self.passes[-1])

    def warps(self, layouts: Sequence[Layout], dtype: str, tokens: int, feed: str) -> int:
        """How many fit a multiprocessor without spills, at 128, 168 or 255 registers a thread."""
        if feed != REGISTERS:
            return 16 if tokens <= EXACT_TOKENS else 8
        block_bytes = max(one.contract.tile_bytes // one.contract.rows for one in layouts)
        is_lean = dtype == "float16" and block_bytes <= _LEAN_BLOCK_BYTES
        if tokens == self.passes[0]:
            return 16 if is_lean else 12
        return 8

    def ring(self, layout: Layout, tokens: int) -> int:
        """How many tiles a ring of registers holds."""
        if layout.contract.cols < STEP_COLS:
            return 4
        # At its most tokens an engine is bound by arithmetic, and needs the registers for that.
        return 1 if tokens == self.passes[-1] else 2


TENSOR_CORE = Engine("TensorCore", "tensor_core_engine", FAMILIES["mma16"], (8, 16, 32, 64), 256)
ROW32 = Engine("Row32", "fma_engines", FAMILIES["row32"], (1, 4), 16)
PORTABLE = Engine("Portable", "fma_engines", OLDEST_ARCH, (1, 4), 16)
# Fastest first.
ENGINES = {"mma16": (TENSOR_CORE,), "row32": (ROW32,), RAW: (TENSOR_CORE, PORTABLE)}


def feeds_for(layout: Layout, tokens: int, arch: int) -> list[str]:
    """The likely best come first. Raw blocks are not aligned as cp.async needs."""
    if layout.family != "mma16" or arch < ASYNC_ARCH:
        return [REGISTERS]
    return [*(STAGED if tokens >= EXACT_TOKENS else ()), RING, REGISTERS]


@dataclass(frozen=True)
class Kernel:
    name: str
    parts: tuple[str, ...]
    entry: str = ""
    oldest_arch: int = OLDEST_ARCH

    @property
    def kind(self) -> str:
        return self.name

    @property
    def source(self) -> str:
        # One string, because CuPy's disk cache ignores the contents of included files.
        texts = [_read_part(part) for part in ("ptx", "numbers", *self.parts)]
        return "\n".join([*texts, self.entry])


@dataclass(frozen=True, kw_only=True)
class DequantizeKernel(Kernel):
    kind = "dequantize"
    layout: Layout
    dtype: str


@dataclass(frozen=True, kw_only=True)
class MatmulKernel(Kernel):
    kind = "matmul"
    layouts: tuple[Layout, ...]
    engine: Engine
    dtype: str
    tokens: int
    feed: str
    normed: bool


@cache
def _read_part(part: str) -> str:
    return files("qpack.loaders.gpu").joinpath(f"kernels/{part}.cu").read_text(encoding="utf-8")


MOVE_BYTES = Kernel("move_bytes", ("move_bytes",))
COPY_ROWS = Kernel("copy_rows", ("dense",))
COPY_BYTES = Kernel("copy_bytes", ("dense",))
MIXED_MATMUL = Kernel("mixed_matmul", ("dense",))
KEYS_TO_IDS = Kernel("keys_to_ids", ("ranking", "select"))
TOP_K = Kernel("top_k", ("ranking", "select"))
PLAIN_TOP_K = Kernel("plain_top_k", ("ranking", "select"))
ROTATE_AND_CACHE = Kernel("rotate_and_cache", ("rotary",))
UNTYPED_KERNELS = (
    ROTATE_AND_CACHE,
    MOVE_BYTES,
    COPY_ROWS,
    COPY_BYTES,
    MIXED_MATMUL,
    KEYS_TO_IDS,
    TOP_K,
    PLAIN_TOP_K,
)


def _decoder(layout: Layout, reader: str = "") -> tuple[str, str, str]:
    """A layout's part of a kernel name, its C++ type, and the source that defines that."""
    kind, label = layout.contract.type, layout.name.replace("/", "_").replace("-", "_")
    return label, f"{kind}<{reader or _READERS[layout.variant]}>", f"types/{kind.lower()}"


@cache
def matmul_kernel(
    layout_names: tuple[str, ...],
    engine: Engine,
    dtype: str,
    tokens: int,
    feed: str = REGISTERS,
    normed: bool = False,
) -> MatmulKernel:
    layouts, number = tuple(LAYOUTS[name] for name in layout_names), CUDA_TYPES[dtype]
    labels, rings, sources = [], [], []
    for layout in layouts:
        label, block, source = _decoder(layout, "" if feed == REGISTERS else "SharedReader")
        multiplier = f"{engine.name}Engine<{block}, {number}, {tokens}>"
        if normed:
            activations = f"NormedActivations<{block}, {number}>"
        elif feed in STAGED:
            activations = f"StagedActivations<{block}, {tokens}, {STAGED[feed]}>"
        elif engine is TENSOR_CORE:
            activations = f"DirectActivations<{block}, {tokens}>"
        else:
            activations = f"{multiplier}::Activations"
        depth = f", {engine.ring(layout, tokens)}" if feed == REGISTERS else ""
        rings.append(f"{'Register' if depth else 'Shared'}Ring<{multiplier}, {activations}{depth}>")
        labels.append(label)
        sources.append(source)
    name = f"matmul_{'_'.join(labels)}_{engine.name.lower()}_{dtype}_m{tokens}_{feed}"
    name += "_normed" * normed
    threads = WARP * engine.warps(layouts, dtype, tokens, feed)
    entry = (
        f'extern "C" __global__ __launch_bounds__({threads}, 1) void {name}(const Product product) '
        f"{{ matmul<{tokens}, {tile_height(layouts[0])}, {', '.join(rings)}>(product); }}"
    )
    needs = [BFLOAT16_ARCH * (dtype == "bfloat16"), ASYNC_ARCH * (feed != REGISTERS)]
    return MatmulKernel(
        name,
        (*_DECODER_PARTS, *dict.fromkeys(sources), *_MATMUL_PARTS, engine.source),
        entry,
        max(engine.oldest_arch, *needs),
        layouts=layouts,
        engine=engine,
        dtype=dtype,
        tokens=tokens,
        feed=feed,
        normed=normed,
    )


@cache
def dequantize_kernel(layout_name: str, dtype: str) -> Kernel:
    label, block, source = _decoder(layout := LAYOUTS[layout_name])
    name = f"dequantize_{label}_{dtype}"
    entry = (
        f'extern "C" __global__ void {name}'
        "(const Matrix matrix, int row_blocks, RowIds wanted, int items, u8* out) "
        f"{{ dequantize<{block}, {CUDA_TYPES[dtype]}>(matrix, row_blocks, wanted, items, out); }}"
    )
    parts = (*_DECODER_PARTS, source, "dequantize")
    return DequantizeKernel(name, parts, entry, layout=layout, dtype=dtype)


def tile_height(layout: Layout) -> int:
    """How many rows a warp takes. Raw blocks are read 16 rows at a time."""
    return max(layout.contract.rows, 16)


def first_kernels(layout: Layout, arch: int) -> tuple[Kernel, list[Kernel]]:
    """The kernel that all of a layout's others can fall back on, and those for a single token."""
    decoding: list[Kernel] = [
        matmul_kernel((layout.name,), engine, "float16", engine.passes[0], feed)
        for engine in ENGINES[layout.family]
        if engine.oldest_arch <= arch
        for feed in feeds_for(layout, engine.passes[0], arch)
    ]
    return dequantize_kernel(layout.name, "float32"), decoding


def all_kernels() -> Iterator[Kernel]:
    """Of the kernels that mix types, only the usual pairs: the rest are made in the same way."""
    yield from UNTYPED_KERNELS
    for name, layout in LAYOUTS.items():
        yield from (dequantize_kernel(name, dtype) for dtype in CUDA_TYPES)
        for engine, dtype in product(ENGINES[layout.family], ACTIVATION_DTYPES):
            for tokens in engine.passes:
                for feed in feeds_for(layout, tokens, ASYNC_ARCH):
                    yield matmul_kernel((name,), engine, dtype, tokens, feed)
                    if layout.family == "mma16" and tokens == engine.passes[0]:
                        yield matmul_kernel((name,), engine, dtype, tokens, feed, True)
    packed = [layout for layout in LAYOUTS.values() if layout.variant in FAMILIES]
    for one, other in combinations(packed, 2):
        if (one.variant, one.contract.cols) == (other.variant, other.contract.cols):
            (engine,) = ENGINES[one.family]
            for tokens in engine.passes:
                feed = feeds_for(one, tokens, ASYNC_ARCH)[0]
                yield matmul_kernel((one.name, other.name), engine, "float16", tokens, feed)
