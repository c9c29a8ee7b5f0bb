"""The text of a load's warnings: which tensors took a slower path, why, and what to do."""

from collections import defaultdict
from collections.abc import Sequence

from qpack.format_spec.artifact.manifest import REQUIRES_ZSTD
from qpack.format_spec.base.errors import Wording, first_and_more
from qpack.format_spec.base.sizes import format_size
from qpack.format_spec.gguf.shards import retargeted_name
from qpack.format_spec.layouts.targets import DEFAULT_ARCH
from qpack.system.console import command_line
from .offload import pinned_dense
from .placement import Concern, Placement
from .plan import Planner


def describe_concerns(planner: Planner, placements: Sequence[Placement]) -> dict[Concern, str]:
    """A warning for each kind of concern, saying which tensors it affects, why, and what to do."""
    found: dict[Concern, dict[str, list[str]]] = defaultdict(lambda: defaultdict(list))
    for placement in placements:
        if placement.concern:
            found[placement.concern][placement.reason].append(repr(placement.tensor.name))
    return {
        concern: "; ".join(f"{first_and_more(names)}: {why}" for why, names in by_reason.items())
        + f". {_advice(planner, concern)}"
        for concern, by_reason in found.items()
    }


def describe_pinned_dense(planner: Planner, placements: Sequence[Placement]) -> list[str]:
    """A warning, if dense matrices are in host memory."""
    if not (dense := pinned_dense(placements, planner.names)):
        return []
    names = first_and_more([repr(placement.tensor.name) for placement in dense])
    size = format_size(sum(placement.nbytes for placement in dense))
    return [
        f"{names}: {size} of dense matrices do not fit on the GPU, so they cross the bus at every "
        "token, which is slow. A smaller quantization or context would leave more room."
    ]


def describe_converting(planner: Planner) -> str:
    """How to get an artifact that the CPU multiplies as it lies."""
    command = ["qpack", "convert", str(planner.path)]
    if planner.source:
        command += ["--source", str(planner.source)]
    if planner.manifest.target.family:
        command += ["--arch", DEFAULT_ARCH]
        command += ["-o", str(planner.path.with_name(retargeted_name(planner.path, "cpu")))]
    return f"`{command_line(command)}` makes an artifact that needs no copy in memory"


def _advice(planner: Planner, concern: Concern) -> str:
    if concern is Concern.UNSUPPORTED:
        return "Using these raises an error; the rest of the model loads."
    if concern is Concern.EXPANDED:
        return "To save that memory, use a file of another type."
    if concern is Concern.NO_CPU_KERNELS:
        return "Until then NumPy multiplies them, about a hundred times slower."
    if concern is Concern.NO_KERNEL_FOR_TYPE:
        return "NumPy multiplies them, about a hundred times slower; use a file of another type."
    if concern is Concern.LOW_MEMORY:
        return (
            "Their raw blocks are multiplied where they lie in the file, which is slower. "
            f"{describe_converting(planner)}."
        )
    assert planner.gpu is not None
    if planner.gpu.failed:
        return "They run on slower kernels. Please report this, with what `qpack doctor` says."
    arch = f"sm_{planner.gpu.arch}"
    command = ["qpack", "convert", str(planner.path), "--arch", arch]
    if planner.source:
        command += ["--source", str(planner.source)]
    if planner.manifest.weightless:
        command.append("--weightless")
    if REQUIRES_ZSTD in planner.manifest.requires:
        command.append("--compress")
    command += ["-o", str(planner.path.with_name(retargeted_name(planner.path, arch)))]
    state = "They need the raw-block kernels. " if concern is Concern.MISMATCH else ""
    in_python = "" if Wording.is_command_line else ", or load with on_mismatch='repack'"
    return f"{state}Run `{command_line(command)}`{in_python}."
