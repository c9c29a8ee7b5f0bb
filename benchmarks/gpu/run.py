"""Run all that `qpack bench` times on a GPU, with the baselines and parts that developers need."""

from collections.abc import Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass
from pathlib import Path

from qpack.bench import engine_rates, random_model, tokens
from qpack.bench.gpu.comparison import measure_matrix, wrong_results
from qpack.bench.gpu.rig import Rig, open_rig, switched_off
from qpack.bench.run import BenchOptions, time_files, time_tokens_on_gpu
from qpack.bench.workload import SYNTHETIC_NAME, ExpertsShape, Workload, workload_of
from qpack.cli.output.display import tell
from qpack.format_spec.base.errors import DeviceError, QpackError
from qpack.format_spec.store import Store
from qpack.loaders.decoding.model_file import ModelFile
from qpack.loaders.gpu import discovery
from qpack.loaders.gpu.runtime.device import MATMUL_SWITCHES, SWITCHES, Device
from . import baselines, torch_int4
from .bus import measure_bus
from .decode_step import measure_decode_step
from .experts import measure_experts
from .results import GpuResult


@dataclass(frozen=True)
class Options:
    """A `brief` run times only a decode step, and whole tokens if another option is for them."""

    batches: Sequence[int]
    brief: bool
    without: Sequence[str]
    each_off: bool
    llama_bench: Path | None


def run_benchmark(model: Path | None, gpu: Device, options: Options) -> GpuResult:
    result = GpuResult(str(model) if model else SYNTHETIC_NAME)
    result.switched_off = sorted(options.without)
    with ExitStack() as cleanup:
        store = cleanup.enter_context(Store(model)) if model else None
        cleanup.enter_context(gpu.active())
        cleanup.enter_context(switched_off(gpu, *options.without))
        workload = workload_of(store, discovery.arch_to_plan_for(gpu, None))
        with open_rig(gpu) as rig:
            result.gpu = rig.timed_gpu
            _time_decode_step(result, rig, workload, options)
            if not options.brief:
                _time_matrices(result, rig, workload, options.batches)
                _time_experts(result, rig, workload.stacks, options.batches)
                if model is None:
                    _time_prompt_baseline(result, rig, options.batches)
        if not options.brief or options.each_off or options.llama_bench:
            _time_tokens(result, model, gpu, options)
        if not options.brief:
            time_files(result, model, gpu, tell)
    return result


def _time_decode_step(result: GpuResult, rig: Rig, workload: Workload, options: Options) -> None:
    tell("Timing a decode step")
    result.decode_step = measure_decode_step(rig, workload, options.batches)
    if result.decode_step.weight_bytes < 2 * rig.device.l2_bytes:
        result.notes.append("The model is so small that the L2 cache serves part of a decode step.")
    if not options.each_off:
        return
    for switch in MATMUL_SWITCHES:
        tell(f"Timing a decode step without {switch}")
        with switched_off(rig.device, switch):
            result.decode_step_without[switch] = measure_decode_step(rig, workload, options.batches)


def _time_matrices(result: GpuResult, rig: Rig, workload: Workload, batches: Sequence[int]) -> None:
    why_no_int4 = torch_int4.why_unavailable(rig.device.arch)
    for shape, count in workload.quantized_shapes.items():
        tell(f"Timing {shape}")
        contenders = baselines.with_cublas if why_no_int4 else baselines.with_cublas_and_int4
        try:
            matrix = measure_matrix(rig, shape, count, batches, contenders)
        except RuntimeError as error:  # From torch's int4 baseline, which must not end the run.
            why_no_int4 = str(error)
            matrix = measure_matrix(rig, shape, count, batches, baselines.with_cublas)
        result.matrices.append(matrix)
    if why_no_int4:
        result.notes.append(f"torch's int4 matmul was not timed: {why_no_int4}.")
    for cause in wrong_results(result.matrices):
        result.fail(cause)


def _time_experts(
    result: GpuResult, rig: Rig, stacks: Sequence[ExpertsShape], batches: Sequence[int]
) -> None:
    if not stacks:
        return
    for stack in stacks:
        tell(f"Timing {stack.experts} experts of {stack.expert}")
        found = measure_experts(rig, stack, batches)
        result.stacks.append(found)
        for batch, timing in found.batches.items():
            if not timing.correct:
                result.fail(
                    f"experts of {stack.expert} gave a wrong result at batch {batch}: "
                    f"a relative error of {timing.error:.1e}."
                )
    tell("Timing experts in host memory")
    try:
        with rig.scope():
            result.bus = measure_bus(rig, stacks[0])
    except DeviceError as error:
        result.notes.append(f"Experts in host memory were not timed: {error}")
        return
    if not result.bus.correct:
        result.fail("Experts in host memory gave other results than on the GPU.")


def _time_prompt_baseline(result: GpuResult, rig: Rig, batches: Sequence[int]) -> None:
    length = max(tokens.GPU_PROMPTS)
    cause = torch_int4.why_unavailable(rig.device.arch)
    if length not in batches:
        cause = f"--batch lacks {length}"
    if cause is None:
        try:
            result.prompt_baseline = baselines.prompt_baseline(
                rig, random_model.LLAMA_3_8B, result.matrices, length
            )
            return
        except RuntimeError as error:
            cause = str(error)
    result.notes.append(f"A prompt was not timed in cuBLAS and torch: {cause}.")


def _time_tokens(result: GpuResult, model: Path | None, gpu: Device, options: Options) -> None:
    try:
        with tokens.model_to_run(model) as path:
            time_tokens_on_gpu(
                result, path, gpu, BenchOptions(llama_bench=options.llama_bench), tell
            )
            if options.each_off:
                result.tokens_without = _decode_rates_without_each_switch(path, gpu)
    except (OSError, QpackError) as error:
        result.fail(f"Timing whole tokens failed: {error}")


def _decode_rates_without_each_switch(path: Path, gpu: Device) -> dict[str, float]:
    file = ModelFile(path)
    rates = {}
    with closing(tokens.open_on_gpu(file, gpu, gpu_memory=None)) as runner:
        for switch in SWITCHES:
            tell(f"Timing whole tokens without {switch}")
            with switched_off(gpu, switch):
                rates[switch] = engine_rates.measure(
                    runner, file.config.vocabulary, tokens.GPU_POSITIONS[0], tokens.DECODED_TOKENS
                ).decode
    return rates
