"""What the benchmark found. `--json` prints a Result. Dictionaries go by batch size."""

import msgspec

from .tokens import GenerationResult


class Timing(msgspec.Struct, frozen=True):
    """One contender's call. Its GB/s counts its own weights; `error` is relative, by norm."""

    microseconds: float
    gb_per_second: float
    bandwidth_share: float
    error: float
    correct: bool


class BatchResult(msgspec.Struct, frozen=True):
    """`speedups` is packed over each other contender. Packing's own gain is over its baseline."""

    timings: dict[str, Timing]
    speedups: dict[str, float]
    break_even_calls: int | None


class MatrixResult(msgspec.Struct, frozen=True):
    """`count` matrices of the model have this shape. Packing and unpacking run on the GPU."""

    type: str
    layout: str
    rows: int
    cols: int
    count: int
    nbytes: int
    packing_baseline: str
    pack_microseconds: float | None
    unpack_microseconds: float | None
    batches: dict[int, BatchResult]


class RoutedTiming(Timing, frozen=True):
    """Its GB/s counts each chosen expert once. `speedup` is over cuBLAS in fp16."""

    speedup: float


class StackResult(msgspec.Struct, frozen=True):
    """A token takes `chosen` of the `experts`, at random."""

    type: str
    layout: str
    experts: int
    chosen: int
    rows: int
    cols: int
    batches: dict[int, RoutedTiming]


class StepTiming(msgspec.Struct, frozen=True):
    microseconds: float
    gb_per_second: float
    bandwidth_share: float


class DecodeStep(msgspec.Struct, frozen=True):
    layers: int
    weight_bytes: int
    batches: dict[int, StepTiming]


class TokenRate(msgspec.Struct, frozen=True):
    """`speedup` is over llama.cpp. A prompt has no `bandwidth_share`."""

    tokens_per_second: float
    bandwidth_share: float | None
    llama_cpp_tokens_per_second: float | None
    speedup: float | None


class WholeTokens(msgspec.Struct, frozen=True):
    """By position, and by a prompt's length. `without` has the first rate, with each switch off."""

    decoding: dict[int, TokenRate]
    prompts: dict[int, TokenRate]
    llama_cpp_backends: str | None
    without: dict[str, float]


class ColdStart(msgspec.Struct, frozen=True):
    """`paths` are those that the load took; `ratio` is its time over the plain read's."""

    seconds: float
    ratio: float
    paths: list[str]
    weight_bytes: int
    peak_gpu_bytes: int | None


class FileResult(msgspec.Struct, frozen=True):
    model: str
    nbytes: int
    convert_seconds: float
    unpack_seconds: float
    plain_read_seconds: float
    cold_start: dict[str, ColdStart]


class CpuResult(msgspec.Struct, frozen=True):
    """Gigabytes of raw blocks a second, on one core."""

    layout: str
    pack_gb_per_second: float | None
    unpack_gb_per_second: float | None
    decode_gb_per_second: float


class CpuMatmul(msgspec.Struct, frozen=True):
    """One token's GB/s of weights, also as a share of a plain read, and a prompt's GFLOP/s."""

    type: str
    layout: str
    gb_per_second: float
    read_share: float
    prompt_gflops: float
    correct: bool


class Processor(msgspec.Struct, frozen=True):
    """The CPU that was timed, and how fast its `threads` only read memory."""

    name: str
    instruction_set: str
    threads: int
    activations: str
    read_gb_per_second: float


class Card(msgspec.Struct, frozen=True):
    """`copy_gb_per_second` is the better of the two copies. The rated figure is the driver's."""

    name: str
    arch: str
    multiprocessors: int
    l2_bytes: int
    copy_gb_per_second: float
    memcpy_gb_per_second: float
    kernel_copy_gb_per_second: float
    rated_gb_per_second: float


class Result(msgspec.Struct):
    """It has a `gpu` or a CPU's `processor`, and only that one's figures.

    `notes` says what was left out, and why."""

    model: str
    ok: bool = True
    gpu: Card | None = None
    switched_off: list[str] = []
    whole_tokens: WholeTokens | None = None
    decode_bandwidth_share: dict[int, float] | None = None
    decode_step: DecodeStep | None = None
    decode_step_without: dict[str, DecodeStep] = {}
    matrices: list[MatrixResult] = []
    stacks: list[StackResult] = []
    tuning_file: str | None = None
    generation: GenerationResult | None = None
    files: FileResult | None = None
    cpu: list[CpuResult] = []
    processor: Processor | None = None
    cpu_matmuls: list[CpuMatmul] = []
    notes: list[str] = []
