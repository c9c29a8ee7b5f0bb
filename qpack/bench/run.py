"""Run the whole benchmark."""

import tempfile
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from qpack.format_spec.base.errors import DeviceError, QpackError, UsageError
from qpack.format_spec.layouts.targets import DEFAULT_ARCH, parse_arch
from qpack.format_spec.store import Store
from qpack.loaders.core.placement import Cpu
from qpack.loaders.cpu.threads import thread_count
from qpack.loaders.gpu import discovery
from qpack.loaders.gpu.runtime.device import MATMUL_SWITCHES, Device, Stream
from . import random_model, run_on_cpu
from .files import measure_files
from .gpu import torch_int4
from .gpu.bus import measure_bus
from .gpu.comparison import measure_matrix
from .gpu.decode_step import measure_decode_step
from .gpu.experts import measure_experts
from .gpu.rig import Rig
from .gpu.timer import time_graph
from .gpu.tune import tune
from .headline import CPU_PROMPT, measure_tokens, switched_off
from .packing import measure_cpu
from .results import Result, TimedGpu
from .tokens import measure_generation
from .workload import ExpertsShape, Workload, model_workload, synthetic_workload

DEFAULT_BATCHES = (1, 4, 16, 64, 512, 2048)
SYNTHETIC_SHAPE = random_model.Shape()
# The number of layers in the random model that is written to time conversion and loading.
_FILE_LAYERS = {"gpu": 8, "cpu": 2}
_GENERATED_TOKENS = 128


@dataclass(frozen=True)
class BenchOptions:
    """What to time. `brief` skips single matrices, files, packing and end-to-end rates.

    `each_off`, `llama_bench` or `gpu_memory`, which applies only to them, brings those rates back.
    `gpu_memory` also brings back the timing of experts in host memory.
    """

    batches: Sequence[int] = DEFAULT_BATCHES
    tune: bool = False
    brief: bool = False
    without: Sequence[str] = ()
    each_off: bool = False
    llama_bench: Path | None = None
    device: str = "auto"
    threads: int | None = None
    activations: str = "exact"
    gpu_memory: int | None = None
    prompt_tokens: int = CPU_PROMPT


def run_benchmark(
    model: Path | None, options: BenchOptions, announce: Callable[[str], None]
) -> Result:
    if (offloads := options.gpu_memory is not None) and model is None:
        raise UsageError("--gpu-memory needs a model's file, since its routing decides the speed")
    with ExitStack() as cleanup:
        store = cleanup.enter_context(Store(model)) if model else None
        cpu, notes = Cpu(thread_count(options.threads), options.activations), list[str]()
        if gpu := _find_gpu(options, notes):
            cleanup.enter_context(gpu.active())
        arch = discovery.arch_to_plan_for(gpu, None) if gpu else parse_arch(DEFAULT_ARCH)
        workload = (
            model_workload(store, arch) if store else synthetic_workload(arch, SYNTHETIC_SHAPE)
        )
        result = Result(workload.name, switched_off=sorted(options.without), notes=notes)
        if gpu:
            cleanup.enter_context(switched_off(gpu, *options.without))
            _measure_kernels(result, gpu, workload, options, announce)
            if not options.brief or options.each_off or options.llama_bench or offloads:
                announce("Timing whole tokens")
                _measure_tokens(result, model, gpu, options, announce)
        else:
            if options.tune or options.without or options.each_off:
                notes.append("--tune, --without and --each-off do nothing on the CPU.")
            if offloads:
                notes.append("--gpu-memory does nothing on the CPU.")
            result.switched_off = []
            types = {shape.kind.name for shape in workload.quantized_shapes} if store else None
            run_on_cpu.measure_kernels(result, cpu, types, announce)
            if not options.brief or options.llama_bench:
                run_on_cpu.measure_tokens(
                    result, model, cpu, options.prompt_tokens, options.llama_bench, announce
                )
        if options.brief:
            notes.append("This was a brief run.")
            return result
        announce("Timing packing and unpacking")
        result.cpu = measure_cpu(workload)
        if gpu and offloads:
            notes.append("Loads and the fp16 model were not timed: they need it all on the GPU.")
            return result
        announce("Timing conversion and loads")
        _measure_files(result, model, gpu)
        if gpu and model:
            announce("Timing generation")
            _measure_generation(result, model, gpu)
        elif gpu:
            notes.append("Generation was not timed: it needs a model's file.")
    return result


def _find_gpu(options: BenchOptions, notes: list[str]) -> Device | None:
    """The GPU to time, or None to time the CPU."""
    if options.device != "auto":
        return discovery.find_device(options.device)
    try:
        return discovery.open_gpu(None)
    except DeviceError as error:
        notes.append(f"No GPU was measured{' or tuned' * options.tune}: {error}")
        return None


def _measure_tokens(
    result: Result,
    model: Path | None,
    gpu: Device,
    options: BenchOptions,
    announce: Callable[[str], None],
) -> None:
    assert result.gpu is not None
    bandwidth, asked = result.gpu.copy_gb_per_second * 1e9, (options.llama_bench, options.each_off)
    try:
        result.whole_tokens = measure_tokens(
            model or SYNTHETIC_SHAPE, gpu, bandwidth, *asked, announce, options.gpu_memory
        )
    except (OSError, QpackError) as error:
        result.ok &= not any(asked) and options.gpu_memory is None
        result.notes.append(f"Whole tokens were not timed: {error}")


def _measure_kernels(
    result: Result,
    gpu: Device,
    workload: Workload,
    options: BenchOptions,
    announce: Callable[[str], None],
) -> None:
    batches = options.batches
    with gpu.new_stream() as stream:
        rig = Rig(Stream(gpu, stream), time_graph)
        copies = rig.copy_bandwidths()
        # A large memcpy in a CUDA graph can be slow, which would inflate every bandwidth share.
        bandwidth = max(copies)
        rates = (rate / 1e9 for rate in (bandwidth, *copies, gpu.rated_bandwidth))
        size = (gpu.multiprocessors, gpu.l2_bytes)
        result.gpu = TimedGpu(gpu.name, f"sm_{gpu.arch}", *size, *rates)
        if options.tune:
            announce("Tuning")
            tune(rig, workload, batches)
            result.tuning_file = str(rig.tuning.path)
        if not options.brief:
            _measure_matrices(result, rig, workload, batches, bandwidth, announce)
        if workload.stacks and (options.gpu_memory is not None or not options.brief):
            announce("Timing experts in host memory")
            _measure_bus(result, rig, workload.stacks[0])
        announce("Timing a decode step")
        step = result.decode_step = measure_decode_step(rig, workload, batches, bandwidth)
        for name in MATMUL_SWITCHES if options.each_off else ():
            announce(f"Timing a decode step without {name}")
            with switched_off(gpu, name):
                result.decode_step_without[name] = measure_decode_step(
                    rig, workload, batches, bandwidth
                )
    result.decode_bandwidth_share = {batch: t.bandwidth_share for batch, t in step.batches.items()}
    if step.weight_bytes < 2 * gpu.l2_bytes:
        result.notes.append("The model is so small that the L2 cache serves part of a decode step.")
    wrong = [
        f"{name} gave a wrong result for {matrix.type} {matrix.rows} x {matrix.cols} "
        f"at batch {batch}: a relative error of {timing.error:.1e}."
        for matrix in result.matrices
        for batch, found in matrix.batches.items()
        for name, timing in found.timings.items()
        if not timing.correct
    ]
    wrong += [
        f"experts of {stack.type} {stack.rows} x {stack.cols} gave a wrong result "
        f"at batch {batch}: a relative error of {timing.error:.1e}."
        for stack in result.stacks
        for batch, timing in stack.batches.items()
        if not timing.correct
    ]
    if result.bus and not result.bus.correct:
        wrong.append("Experts in host memory gave other results than on the GPU.")
    result.ok = not wrong
    result.notes += wrong


def _measure_matrices(
    result: Result,
    rig: Rig,
    workload: Workload,
    batches: Sequence[int],
    bandwidth: float,
    announce: Callable[[str], None],
) -> None:
    no_int4 = torch_int4.why_unavailable(rig.device.arch)
    for shape, count in workload.quantized_shapes.items():
        announce(f"Timing {shape.kind.name} {shape.rows} x {shape.cols}")
        measure = partial(measure_matrix, rig, shape, count, batches, bandwidth)
        try:
            result.matrices.append(measure(with_int4=not no_int4))
        except RuntimeError as error:  # From torch's int4 baseline, which must not end the run.
            no_int4 = str(error)
            result.matrices.append(measure(with_int4=False))
    for stack in workload.stacks:
        shape = stack.expert
        announce(f"Timing {stack.experts} experts of {shape.kind.name} {shape.rows} x {shape.cols}")
        result.stacks.append(measure_experts(rig, stack, batches, bandwidth))
    if no_int4:
        result.notes.append(f"torch's int4 matmul was not timed: {no_int4}.")


def _measure_bus(result: Result, rig: Rig, stack: ExpertsShape) -> None:
    try:
        with rig.scope():
            result.bus = measure_bus(rig, stack)
    except DeviceError as error:
        result.notes.append(f"Experts in host memory were not timed: {error}")


def _measure_files(result: Result, model: Path | None, gpu: Device | None) -> None:
    name = str(model)
    try:
        with tempfile.TemporaryDirectory(prefix="qpack-bench-") as folder:
            if model is None:
                layers = _FILE_LAYERS["gpu" if gpu else "cpu"]
                model, name = Path(folder, "random.gguf"), f"{layers} layers of the same shapes"
                rows = SYNTHETIC_SHAPE.width
                shape = replace(
                    SYNTHETIC_SHAPE, layers=layers, embedding_rows=rows, tokens=1, merges=1
                )
                random_model.write_model(model, shape)
            result.files = measure_files(model, name, Path(folder), gpu)
    except (OSError, QpackError) as error:
        result.ok = False
        result.notes.append(f"Files were not timed: {error}")


def _measure_generation(result: Result, model: Path, gpu: Device) -> None:
    try:
        result.generation = measure_generation(model, gpu.label, _GENERATED_TOKENS)
    except QpackError as error:
        result.notes.append(f"Generation was not timed: {error}")
