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


class TokenRate(msgspec.Struct, frozen=True):
    """A decode or prefill rate. `speedup` is over llama.cpp. Prefill has no `bandwidth_share`."""

    tokens_per_second: float
    bandwidth_share: float | None
    llama_cpp_tokens_per_second: float | None
    speedup: float | None


class WholeTokens(msgspec.Struct, frozen=True):
    """End-to-end rates: `decoding` by position, and `prompts` by prompt length.

    `hit_rate` is the expert cache's, and `llama_cpp_options` say where llama.cpp kept its weights.
    """

    decoding: dict[int, TokenRate]
    prompts: dict[int, TokenRate]
    llama_cpp_backends: str | None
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


class Result(msgspec.Struct):
    """A whole run, on either a `gpu` or a CPU (`processor`). `notes` says what was left out."""

    model: str
    ok: bool = True
    gpu: TimedGpu | None = None
    processor: Processor | None = None
    whole_tokens: WholeTokens | None = None
    matrices: list[MatrixResult] = []
    files: FileResult | None = None
    tuning_file: str | None = None
    notes: list[str] = []

    def fail(self, cause: str) -> None:
        self.ok = False
        self.notes.append(cause)
