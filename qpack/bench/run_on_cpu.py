"""The CPU benchmark: each type's matmul, and then end-to-end tokens a second."""

from collections.abc import Callable
from pathlib import Path

from qpack.format_spec.base.errors import QpackError
from qpack.loaders.core.placement import Cpu
from qpack.loaders.cpu.compiler import KernelError
from qpack.loaders.cpu.engine import find_engine
from qpack.loaders.cpu.machine.instruction_sets import cpu_name
from .cpu_matmul import CpuRig, every_layout
from .headline import measure_tokens_on_cpu
from .results import Processor, Result


def measure_kernels(
    result: Result, cpu: Cpu, types: set[str] | None, announce: Callable[[str], None]
) -> None:
    """Time the matmul of each of `types`, or if that is None, of every type that has kernels."""
    layouts = [one for one in every_layout() if types is None or one.contract.type in types]
    announce("Timing each type's matmul")
    try:
        rig = CpuRig(engine := find_engine(), cpu)
        result.cpu_matmuls = list(rig.measure(layouts))
    except KernelError as error:
        result.ok = False
        result.notes.append(f"The CPU's kernels were not timed: {error}")
        return
    how = (engine.instructions.name, cpu.threads, cpu.activations)
    result.processor = Processor(cpu_name(), *how, rig.read_bandwidth() / 1e9)
    wrong = [f"{one.layout} gave a wrong result." for one in result.cpu_matmuls if not one.correct]
    result.ok &= not wrong
    result.notes += wrong


def measure_tokens(
    result: Result,
    model: Path | None,
    cpu: Cpu,
    prompt_tokens: int,
    llama_bench: Path | None,
    announce: Callable[[str], None],
) -> None:
    """Time prefill and decoding. An error fails the run only if `llama_bench` was given."""
    cause: object = "the CPU has no kernels" if model else "on the CPU, that needs a model's file"
    if model and result.processor:
        announce("Timing whole tokens")
        bandwidth = result.processor.read_gb_per_second * 1e9
        try:
            result.whole_tokens = measure_tokens_on_cpu(
                model, cpu, bandwidth, prompt_tokens, llama_bench, announce
            )
            return
        except (OSError, MemoryError, QpackError) as error:
            cause = error
    result.ok &= llama_bench is None
    result.notes.append(f"Whole tokens were not timed: {cause}")
