"""Run the whole benchmark."""

import tempfile
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TypeAlias

from qpack.format_spec.base.errors import DeviceError, QpackError, UsageError
from qpack.format_spec.store import Store
from qpack.loaders.core.placement import Cpu
from qpack.loaders.cpu.compiler import KernelError
from qpack.loaders.cpu.engine import find_engine
from qpack.loaders.cpu.threads import thread_count
from qpack.loaders.gpu import discovery
from qpack.loaders.gpu.runtime.device import Device
from qpack.system.processor import cpu_name
from . import random_model, tokens
from .cpu_memory import MemoryReader
from .files import measure_files
from .gpu.comparison import measure_matrix, wrong_results
from .gpu.rig import open_rig
from .gpu.tune import tune
from .results import Processor, Result
from .workload import SYNTHETIC_NAME, workload_of

DEFAULT_BATCHES = (1, 4, 16, 64, 512, 2048)
# The number of layers in the random model that is written to time conversion and loading.
_FILE_LAYERS = {"gpu": 8, "cpu": 2}

# Tells the user what is being timed.
Announce: TypeAlias = Callable[[str], None]


@dataclass(frozen=True)
class BenchOptions:
    """What to time. A `brief` run times only whole tokens."""

    batches: Sequence[int] = DEFAULT_BATCHES
    tune: bool = False
    brief: bool = False
    llama_bench: Path | None = None
    device: str = "auto"
    threads: int | None = None
    activations: str = "int8"
    gpu_memory: int | None = None
    prompt_tokens: int = tokens.CPU_PROMPT


def run_benchmark(model: Path | None, options: BenchOptions, announce: Announce) -> Result:
    if options.gpu_memory is not None and model is None:
        raise UsageError("--gpu-memory needs a model's file, since its routing decides the speed")
    with ExitStack() as cleanup:
        store = cleanup.enter_context(Store(model)) if model else None
        result = Result(str(model) if model else SYNTHETIC_NAME)
        gpu = _find_gpu(result, options)
        if gpu:
            cleanup.enter_context(gpu.active())
            _time_kernels(result, store, gpu, options, announce)
            time_tokens_on_gpu(result, model, gpu, options, announce)
        else:
            _time_cpu(result, model, options, announce)
        if gpu and options.gpu_memory is not None:
            result.notes.append("Loads were not timed: they need all of the weights on the GPU.")
        elif not options.brief:
            time_files(result, model, gpu, announce)
    return result


def _find_gpu(result: Result, options: BenchOptions) -> Device | None:
    """The GPU to time, or None to time the CPU."""
    if options.device != "auto":
        return discovery.find_device(options.device)
    try:
        return discovery.open_gpu(None)
    except DeviceError as error:
        result.notes.append(f"No GPU was measured: {error}")
        return None


def _time_kernels(
    result: Result, store: Store | None, gpu: Device, options: BenchOptions, announce: Announce
) -> None:
    """Measure the GPU's bandwidth, tune if asked, and time what packing gains for each shape."""
    workload = workload_of(store, discovery.arch_to_plan_for(gpu, None))
    with open_rig(gpu) as rig:
        result.gpu = rig.timed_gpu
        if options.tune:
            announce("Tuning")
            tune(rig, workload, options.batches)
            result.tuning_file = str(rig.tuning.path)
        if options.brief:
            return
        for shape, count in workload.quantized_shapes.items():
            announce(f"Timing {shape}")
            result.matrices.append(measure_matrix(rig, shape, count, options.batches))
    for cause in wrong_results(result.matrices):
        result.fail(cause)


def time_tokens_on_gpu(
    result: Result, model: Path | None, gpu: Device, options: BenchOptions, announce: Announce
) -> None:
    assert result.gpu is not None
    announce("Timing whole tokens")
    bandwidth = result.gpu.copy_gb_per_second * 1e9
    try:
        with tokens.model_to_run(model) as path:
            result.whole_tokens = tokens.measure_on_gpu(
                path, gpu, bandwidth, options.gpu_memory, options.llama_bench, announce
            )
    except (OSError, QpackError) as error:
        _note_no_tokens(result, error, options.llama_bench, options.gpu_memory)


def _time_cpu(
    result: Result, model: Path | None, options: BenchOptions, announce: Announce
) -> None:
    if options.tune:
        result.notes.append("--tune does nothing on the CPU.")
    if options.gpu_memory is not None:
        result.notes.append("--gpu-memory does nothing on the CPU.")
    threads = thread_count(options.threads)
    try:
        engine = find_engine()
        bandwidth = MemoryReader(engine, threads).bandwidth()
    except KernelError as error:
        result.fail(f"The CPU's kernels were not timed: {error}")
        return
    result.processor = Processor(
        cpu_name(), engine.instructions.name, threads, options.activations, bandwidth / 1e9
    )
    if model is None:
        _note_no_tokens(result, "on the CPU, that needs a model's file", options.llama_bench)
        return
    announce("Timing whole tokens")
    cpu = Cpu(threads, options.activations)
    try:
        result.whole_tokens = tokens.measure_on_cpu(
            model, cpu, bandwidth, options.prompt_tokens, options.llama_bench, announce
        )
    except (OSError, MemoryError, QpackError) as error:
        _note_no_tokens(result, error, options.llama_bench)


def _note_no_tokens(
    result: Result, cause: object, llama_bench: Path | None, gpu_memory: int | None = None
) -> None:
    """A file that qpack cannot run still has weights to time, unless an option was for tokens."""
    result.notes.append(f"Whole tokens were not timed: {cause}")
    if llama_bench is not None or gpu_memory is not None:
        result.ok = False


def time_files(result: Result, model: Path | None, gpu: Device | None, announce: Announce) -> None:
    announce("Timing conversion and loads")
    name = str(model)
    try:
        with tempfile.TemporaryDirectory(prefix="qpack-bench-") as folder:
            if model is None:
                layers = _FILE_LAYERS["gpu" if gpu else "cpu"]
                name = f"{layers} layers of the same shapes"
                model = Path(folder, "random.gguf")
                whole = random_model.LLAMA_3_8B
                part = replace(whole, layers=layers, embedding_rows=whole.width, tokens=1, merges=1)
                random_model.write_model(model, part)
            result.files = measure_files(model, name, Path(folder), gpu)
    except (OSError, QpackError) as error:
        result.fail(f"Files were not timed: {error}")
