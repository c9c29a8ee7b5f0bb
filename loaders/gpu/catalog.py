"""Every kernel, as one self-contained source text each, compiled only when it is first used."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from importlib.resources import files

from qpack.format_spec.layouts.shipped import LAYOUTS, RAW, WIDE, Layout
from qpack.format_spec.layouts.targets import FAMILIES, OLDEST_ARCH

WARP = 32
BFLOAT16_ARCH = 80
# Up to this batch, no weight is rounded.
EXACT_TOKENS = 16
ACTIVATION_DTYPES = ("float16", "bfloat16")
CUDA_TYPES = {"float32": "Float32", "float16": "Float16", "bfloat16": "BFloat16"}

# How loads of packed weights use the caches; `qpack bench --tune` tries each.
CACHE_MODES = {"stream": ".L1::no_allocate", "prefetch": ".L1::no_allocate.L2::128B", "keep": ""}
DEFAULT_CACHE_MODE = "stream"

_LEAN_BLOCK_BYTES = 144
_READERS = {RAW: "RawReader", "mma16": "Mma16Reader", "row32": "Row32Reader", WIDE: "WideReader"}
_DECODER_PARTS = ("readers", "types/k_header", "types/five_bit_codes")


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

    def warps(self, layout: Layout, dtype: str, tokens: int) -> int:
        """How many fit a multiprocessor without spills, at 128, 168 or 255 registers a thread."""
        block_bytes = layout.contract.tile_bytes // layout.contract.rows
        is_lean = dtype == "float16" and block_bytes <= _LEAN_BLOCK_BYTES
        if tokens == self.passes[0]:
            return 16 if is_lean else 12
        return 12 if is_lean and tokens == 16 else 8

    def ring(self, layout: Layout, tokens: int) -> int:
        """How many tiles a warp keeps on their way from memory."""
        if layout.contract.cols < 256:
            return 4
        # At its most tokens an engine is bound by arithmetic, and needs the registers for that.
        return 1 if tokens == self.passes[-1] else 2


TENSOR_CORE = Engine("TensorCore", "tensor_core_engine", FAMILIES["mma16"], (8, 16, 32, 64), 64)
ROW32 = Engine("Row32", "fma_engines", FAMILIES["row32"], (1, 4), 16)
PORTABLE = Engine("Portable", "fma_engines", OLDEST_ARCH, (1, 4), 16)
ENGINES = {"mma16": TENSOR_CORE, "row32": ROW32, RAW: PORTABLE}

# The benchmark runs the tensor cores on the first type's raw blocks, to see what packing gains.
TENSOR_CORE_BASELINE = next(iter(LAYOUTS.values()))


@dataclass(frozen=True)
class Kernel:
    name: str
    parts: tuple[str, ...]
    entry: str = ""
    prelude: str = ""
    oldest_arch: int = OLDEST_ARCH

    @property
    def kind(self) -> str:
        return self.name

    @property
    def source(self) -> str:
        # One string, because CuPy's disk cache ignores the contents of included files.
        texts = [_read_part(part) for part in ("ptx", "numbers", *self.parts)]
        return "\n".join([self.prelude, *texts, self.entry])


@dataclass(frozen=True, kw_only=True)
class DequantizeKernel(Kernel):
    kind = "dequantize"
    layout: Layout
    dtype: str


@dataclass(frozen=True, kw_only=True)
class MatmulKernel(Kernel):
    kind = "matmul"
    layout: Layout
    engine: Engine
    dtype: str
    tokens: int
    cache_mode: str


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
UNTYPED_KERNELS = (MOVE_BYTES, COPY_ROWS, COPY_BYTES, MIXED_MATMUL, KEYS_TO_IDS, TOP_K, PLAIN_TOP_K)


def _decoder(layout_name: str) -> tuple[str, str, tuple[str, ...]]:
    """A layout's part of a kernel name, its C++ type, and the sources that define that."""
    layout = LAYOUTS[layout_name]
    kind = layout.contract.type
    label = layout_name.replace("/", "_").replace("-", "_")
    return label, f"{kind}<{_READERS[layout.variant]}>", (*_DECODER_PARTS, f"types/{kind.lower()}")


@cache
def matmul_kernel(
    layout_name: str, engine: Engine, dtype: str, tokens: int, cache_mode: str = DEFAULT_CACHE_MODE
) -> Kernel:
    label, block, parts = _decoder(layout_name)
    name = f"matmul_{label}_{engine.name.lower()}_{dtype}_m{tokens}_{cache_mode}"
    layout = LAYOUTS[layout_name]
    warps, ring = engine.warps(layout, dtype, tokens), engine.ring(layout, tokens)
    engine_type = f"{engine.name}Engine<{block}, {CUDA_TYPES[dtype]}, {tokens}, {warps}>"
    entry = (
        f'extern "C" __global__ __launch_bounds__({WARP * warps}, 1) '
        f"void {name}(const Product product) {{ matmul<{engine_type}, {ring}>(product); }}"
    )
    return MatmulKernel(
        name,
        (*parts, "group_decoder", "ranking", "matmul", engine.source),
        entry,
        prelude=f'#define WEIGHT_CACHE "{CACHE_MODES[cache_mode]}"',
        oldest_arch=max(
            engine.oldest_arch,
            BFLOAT16_ARCH if dtype == "bfloat16" else OLDEST_ARCH,
            75 if cache_mode == "prefetch" else OLDEST_ARCH,
        ),
        layout=layout,
        engine=engine,
        dtype=dtype,
        tokens=tokens,
        cache_mode=cache_mode,
    )


@cache
def dequantize_kernel(layout_name: str, dtype: str) -> Kernel:
    label, block, parts = _decoder(layout_name)
    name = f"dequantize_{label}_{dtype}"
    entry = (
        f'extern "C" __global__ void {name}'
        "(const Matrix matrix, int row_blocks, RowIds wanted, int items, u8* out) "
        f"{{ dequantize<{block}, {CUDA_TYPES[dtype]}>(matrix, row_blocks, wanted, items, out); }}"
    )
    layout = LAYOUTS[layout_name]
    return DequantizeKernel(name, (*parts, "dequantize"), entry, layout=layout, dtype=dtype)


def first_kernels(layout: Layout) -> tuple[Kernel, Kernel]:
    """The kernel that all of a layout's others can fall back on, and the one for a single token."""
    engine = ENGINES[layout.family]
    decoding = matmul_kernel(layout.name, engine, "float16", engine.passes[0])
    return dequantize_kernel(layout.name, "float32"), decoding


def cache_modes_for(layout: Layout, dtype: str, tokens: int) -> list[str]:
    """Only the decode kernels that the benchmark times have a choice."""
    tunable = layout.family == "mma16" and dtype == "float16" and tokens <= 16
    return list(CACHE_MODES) if tunable else [DEFAULT_CACHE_MODE]


def all_kernels() -> Iterator[Kernel]:
    yield from UNTYPED_KERNELS
    for name, layout in LAYOUTS.items():
        engine = ENGINES[layout.family]
        yield from (dequantize_kernel(name, dtype) for dtype in CUDA_TYPES)
        for dtype in ACTIVATION_DTYPES:
            for tokens in engine.passes:
                for mode in cache_modes_for(layout, dtype, tokens):
                    yield matmul_kernel(name, engine, dtype, tokens, mode)
    for tokens in TENSOR_CORE.passes:
        yield matmul_kernel(TENSOR_CORE_BASELINE.name, TENSOR_CORE, "float16", tokens)
