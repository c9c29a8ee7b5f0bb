"""The results that `python -m benchmarks.gpu --json` adds to those of `qpack bench`."""

import msgspec

from qpack.bench.results import Result, Timing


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


class PromptBaseline(msgspec.Struct, frozen=True):
    """What a prompt's matmuls take in cuBLAS fp16, and its attention in torch."""

    tokens: int
    matmul_seconds: float
    attention_seconds: float


class GpuResult(Result):
    """`tokens_without` has the decode rate at the first position with each switch off."""

    switched_off: list[str] = msgspec.field(default_factory=list)
    decode_step: DecodeStep | None = None
    decode_step_without: dict[str, DecodeStep] = msgspec.field(default_factory=dict)
    tokens_without: dict[str, float] = msgspec.field(default_factory=dict)
    stacks: list[ExpertsResult] = msgspec.field(default_factory=list)
    bus: BusResult | None = None
    prompt_baseline: PromptBaseline | None = None
