"""The speeds that the GPU's code aims for on an H100, and how a benchmark's result compares.

They are for Llama-3-8B's shapes and Qwen3-30B-A3B's experts in Q4_K_M, with no drafts. Every ratio
is of two figures from the same run of `python -m benchmarks.gpu`.
"""

from collections.abc import Iterable, Iterator

import msgspec

from benchmarks.gpu.results import GpuResult

# By batch.
STEP_BANDWIDTH_SHARES = {1: 0.85, 4: 0.85, 16: 0.75, 64: 0.45}
# By baseline and type, and then by batch. They hold for the slowest of the large matrices.
SPEEDUPS = {
    ("cublas_fp16", "Q4_K"): {1: 3.0, 4: 3.0, 16: 2.7, 64: 1.5},
    ("cublas_fp16", "Q6_K"): {1: 2.0, 4: 2.0, 16: 1.7},
    ("torch_int4", "Q4_K"): {1: 1.3, 4: 1.3, 16: 2.0},
}
LARGE_MATRIX_BYTES = 33_000_000
# By position.
TOKEN_BANDWIDTH_SHARES = {128: 0.65, 32768: 0.65}
SPEEDUPS_OVER_LLAMA_CPP = {128: 1.6, 4096: 1.6}
PROMPT_OVER_BASELINE = 1.25
LOADS_OVER_PLAIN_UPLOAD = {"packed": 1.2, "weightless": 1.3}
LOAD_PEAK_MIB_OVER_WEIGHTS = 256
MISSED_EXPERTS_SHARE = 0.85


class Aim(msgspec.Struct, frozen=True):
    """`found` and `met` are None if the run lacks the figure."""

    name: str
    wanted: str
    found: float | None
    met: bool | None


def compare(result: GpuResult) -> list[Aim]:
    return [*_matmul_aims(result), *_token_aims(result), *_loading_aims(result)]


def _at_least(name: str, least: float, found: float | None) -> Aim:
    return Aim(name, f"at least {least}", found, None if found is None else found >= least)


def _at_most(name: str, most: float, found: float | None) -> Aim:
    return Aim(name, f"at most {most}", found, None if found is None else found <= most)


def _matmul_aims(result: GpuResult) -> Iterator[Aim]:
    steps = result.decode_step.batches if result.decode_step else {}
    for batch, least in STEP_BANDWIDTH_SHARES.items():
        share = steps[batch].bandwidth_share if batch in steps else None
        yield _at_least(f"a decode step's share of copy bandwidth, batch {batch}", least, share)
    for (baseline, type_name), aims in SPEEDUPS.items():
        for batch, least in aims.items():
            slowest = min(_speedups(result, baseline, type_name, batch), default=None)
            yield _at_least(f"{type_name} over {baseline}, batch {batch}", least, slowest)
    share = result.bus.fetched_share if result.bus else None
    yield _at_least("missed experts' share of a pinned copy's speed", MISSED_EXPERTS_SHARE, share)


def _speedups(result: GpuResult, baseline: str, type_name: str, batch: int) -> Iterable[float]:
    for matrix in result.matrices:
        if matrix.type == type_name and matrix.nbytes >= LARGE_MATRIX_BYTES:
            found = matrix.batches.get(batch)
            if found and baseline in found.speedups:
                yield found.speedups[baseline]


def _token_aims(result: GpuResult) -> Iterator[Aim]:
    decoding = result.whole_tokens.decoding if result.whole_tokens else {}
    prompts = result.whole_tokens.prompts if result.whole_tokens else {}
    for position, least in TOKEN_BANDWIDTH_SHARES.items():
        share = decoding[position].bandwidth_share if position in decoding else None
        yield _at_least(f"whole tokens' share of copy bandwidth, position {position}", least, share)
    for position, least in SPEEDUPS_OVER_LLAMA_CPP.items():
        speedup = decoding[position].speedup if position in decoding else None
        yield _at_least(f"whole tokens over llama.cpp's, position {position}", least, speedup)
    ratio = None
    baseline = result.prompt_baseline
    if baseline and baseline.tokens in prompts:
        seconds = baseline.tokens / prompts[baseline.tokens].tokens_per_second
        ratio = seconds / (baseline.matmul_seconds + baseline.attention_seconds)
    yield _at_most("a prompt's time over cuBLAS's and torch's", PROMPT_OVER_BASELINE, ratio)


def _loading_aims(result: GpuResult) -> Iterator[Aim]:
    loads = result.files.cold_start if result.files else {}
    for kind, most in LOADS_OVER_PLAIN_UPLOAD.items():
        load = loads.get(kind)
        ratio = load.ratio if load else None
        yield _at_most(f"a {kind} load's time over a plain upload's", most, ratio)
        extra = None
        if load and load.peak_gpu_bytes is not None:
            extra = (load.peak_gpu_bytes - load.weight_bytes) / 2**20
        name = f"a {kind} load's peak over its weights, in MiB"
        yield _at_most(name, LOAD_PEAK_MIB_OVER_WEIGHTS, extra)
