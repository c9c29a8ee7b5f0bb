"""The benchmark's results. `--json` prints a Result. `batches` are keyed by batch size."""

import msgspec


class Timing(msgspec.Struct, frozen=True):
    """One implementation's call. GB/s counts its own weight bytes; `error` is relative, by norm."""

    microseconds: float
    gb_per_second: float
    bandwidth_share: float
    error: float
    correct: bool


class BatchResult(msgspec.Struct, frozen=True):
    """The timings at one batch size. `speedups` has the packed kernel's over each of the others.

    `break_even_calls` is how many calls save as much time, against raw blocks, as packing takes.
    """

    timings: dict[str, Timing]
    speedups: dict[str, float]
    break_even_calls: int | None


class MatrixResult(msgspec.Struct, frozen=True):
    """The timings of a shape that `count` matrices have. Packing and unpacking run on the GPU."""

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
    """An MoE matmul. GB/s counts each chosen expert once; `speedup` is over fp16 cuBLAS."""

    speedup: float


class ExpertsResult(msgspec.Struct, frozen=True):
    """The timings of expert weights. Each token uses `chosen` of the `experts` at random."""

    type: str
    layout: str
    experts: int
    chosen: int
    rows: int
    cols: int
    batches: dict[int, RoutedTiming]


class BusResult(msgspec.Struct, frozen=True):
    """Experts in host memory at batch 1. Shares are of a copy from pinned memory.

    Those that the expert cache admits are `fetched`; the matmul reads the others `in_place`.
    """

    pinned_copy_gb_per_second: float
    fetched_gb_per_second: float
    fetched_share: float
    in_place_gb_per_second: float
    in_place_share: float
    correct: bool


class StepTiming(msgspec.Struct, frozen=True):
    microseconds: float
    gb_per_second: float
    bandwidth_share: float


class DecodeStep(msgspec.Struct, frozen=True):
    layers: int
    weight_bytes: int
    batches: dict[int, StepTiming]


class TokenRate(msgspec.Struct, frozen=True):
    """A decode or prefill rate. `speedup` is over llama.cpp. Prefill has no `bandwidth_share`."""

    tokens_per_second: float
    bandwidth_share: float | None
    llama_cpp_tokens_per_second: float | None
    speedup: float | None


class WholeTokens(msgspec.Struct, frozen=True):
    """End-to-end rates: `decoding` by position, and `prompts` by prompt length.

    `without` has the decode rate at the first position with each optimisation switched off.
    `hit_rate` is the expert cache's, and `llama_cpp_options` say where llama.cpp kept its weights.
    """

    decoding: dict[int, TokenRate]
    prompts: dict[int, TokenRate]
    llama_cpp_backends: str | None
    without: dict[str, float]
    host_bytes: int = 0
    hit_rate: float | None = None
    llama_cpp_options: str | None = None


class ColdStart(msgspec.Struct, frozen=True):
    """One load's time. `paths` are its tensors' paths; `ratio` is its time over a plain read's."""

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
    """A CPU matmul: decode GB/s of weights, also as a share of a plain read; prefill GFLOP/s."""

    type: str
    layout: str
    gb_per_second: float
    read_share: float
    prompt_gflops: float
    correct: bool


class Processor(msgspec.Struct, frozen=True):
    """The CPU that was timed, and the memory read bandwidth of its `threads`."""

    name: str
    instruction_set: str
    threads: int
    activations: str
    read_gb_per_second: float


class TimedGpu(msgspec.Struct, frozen=True):
    """The GPU that was timed. `copy_gb_per_second` is the better of memcpy and the copy kernel.

    `rated_gb_per_second` comes from the driver.
    """

    name: str
    arch: str
    multiprocessors: int
    l2_bytes: int
    copy_gb_per_second: float
    memcpy_gb_per_second: float
    kernel_copy_gb_per_second: float
    rated_gb_per_second: float


class DecodingSpeed(msgspec.Struct, frozen=True):
    tokens_per_second: float
    weight_bytes: int


class GenerationResult(msgspec.Struct, frozen=True):
    """Both models' speeds. `matching_tokens` counts the tokens before their outputs differ."""

    file: str
    device: str
    paths: list[str]
    cuda_graph: bool
    tokens: int
    matching_tokens: int
    qpack: DecodingSpeed
    fp16: DecodingSpeed
    speedup: float


class Result(msgspec.Struct):
    """A whole run, on either a `gpu` or a CPU (`processor`). `notes` says what was left out."""

    model: str
    ok: bool = True
    gpu: TimedGpu | None = None
    switched_off: list[str] = []
    whole_tokens: WholeTokens | None = None
    decode_bandwidth_share: dict[int, float] | None = None
    decode_step: DecodeStep | None = None
    decode_step_without: dict[str, DecodeStep] = {}
    matrices: list[MatrixResult] = []
    stacks: list[ExpertsResult] = []
    bus: BusResult | None = None
    tuning_file: str | None = None
    generation: GenerationResult | None = None
    files: FileResult | None = None
    cpu: list[CpuResult] = []
    processor: Processor | None = None
    cpu_matmuls: list[CpuMatmul] = []
    notes: list[str] = []
