"""The load report: how each tensor was loaded (its `path`, such as packed or raw), and why."""

from collections import defaultdict
from collections.abc import Sequence

import msgspec

from qpack.format_spec.base.errors import first_and_more, printable
from qpack.format_spec.base.sizes import format_size
from .advice import describe_concerns, describe_pinned_dense
from .offload import CachePlan
from .placement import Concern, Cpu, Home, Placement
from .plan import Planner

_FALLBACKS = set(Concern) - {Concern.SLOWER_FAMILY}


class TensorReport(msgspec.Struct, frozen=True):
    name: str
    type: str
    path: str
    layout: str | None
    reason: str
    fallback: bool
    nbytes: int
    source_bytes: int
    home: str = "gpu"


class Report(msgspec.Struct, frozen=True):
    """What a load did. Print it, or read the `path` and `reason` of each of its `tensors`.

    `nbytes` is the weights' size on the `device`, and `arch` is the GPU architecture that the load
    planned for. A load on the CPU also has `threads`, `activations` and `instruction_set`; the last
    is None if it fell back to NumPy.

    `host_bytes` are weights that the GPU reads from host memory. The expert cache takes
    `expert_cache_bytes` on the GPU, beside `nbytes`, and holds a `cached_share` of the experts.

    `file_bytes` are tables that stay in the file, and take no memory.
    """

    file: str
    device: str
    arch: str | None
    nbytes: int
    seconds: float | None
    warnings: list[str]
    tensors: list[TensorReport]
    threads: int | None = None
    activations: str | None = None
    instruction_set: str | None = None
    host_bytes: int = 0
    expert_cache_bytes: int = 0
    cached_share: float | None = None
    file_bytes: int = 0

    @property
    def _homes(self) -> str:
        """How the weights are divided between the GPU and the host."""
        text = (
            f"{format_size(self.nbytes)} on the GPU, {format_size(self.host_bytes)} in host memory"
        )
        if self.cached_share is None:
            return text
        cache = format_size(self.expert_cache_bytes)
        return f"{text}, and {self.cached_share:.0%} of the experts cached in {cache} on the GPU"

    @property
    def _where(self) -> str:
        """The device, with its architecture or its CPU settings."""
        if self.instruction_set:
            threads = "1 thread" if self.threads == 1 else f"{self.threads} threads"
            return f"cpu ({self.instruction_set}, {threads}, {self.activations} activations)"
        if self.device == "cpu" and self.seconds is None:
            # A forecast compiles nothing, so it knows no instruction set.
            return self.device
        return f"{self.device} ({self.arch or 'NumPy'})"

    def __str__(self) -> str:
        took = "" if self.seconds is None else f" in {self.seconds:.2f} s"
        size = self._homes if self.host_bytes else format_size(self.nbytes)
        if self.file_bytes:
            size += f", and {format_size(self.file_bytes)} left in the file"
            took = took and f",{took}"
        lines = [f"{self.file} on {self._where}: {size}{took}"]
        groups = defaultdict(list)
        for tensor in self.tensors:
            reason = tensor.reason
            if tensor.home == Home.PINNED:
                reason += "; in host memory"
            groups[tensor.path, tensor.type, reason].append(tensor)
        for (path, kind, reason), tensors in sorted(groups.items()):
            nbytes = sum(tensor.nbytes for tensor in tensors)
            lines.append(
                f"  {path:<9}{len(tensors):>5} x {kind:<6}{format_size(nbytes):>11}  {reason}"
            )
            larger = [tensor for tensor in tensors if tensor.nbytes > tensor.source_bytes]
            if larger:
                extra = format_size(sum(tensor.nbytes - tensor.source_bytes for tensor in larger))
                names = first_and_more([tensor.name for tensor in larger])
                lines.append(f"{'':<38}{extra} over the file's size in {names}")
        return "\n".join(map(printable, lines))


def make_report(
    file: str,
    device: str,
    planner: Planner,
    placements: Sequence[Placement],
    seconds: float | None = None,
) -> Report:
    cpu = planner.processor if isinstance(planner.processor, Cpu) else None
    cache = CachePlan.of(placements, planner.gpu_memory)
    host_bytes = sum(placement.nbytes for placement in placements if placement.home is Home.PINNED)
    return Report(
        file=file,
        device=device,
        arch=f"sm_{planner.gpu.arch}" if planner.gpu else None,
        nbytes=sum(placement.nbytes for placement in placements) - host_bytes,
        seconds=seconds,
        warnings=[
            *describe_concerns(planner, placements).values(),
            *describe_pinned_dense(planner, placements),
        ],
        tensors=[
            TensorReport(
                name=placement.tensor.name,
                type=placement.tensor.type.name,
                path=placement.path,
                layout=placement.layout.name if placement.layout else None,
                reason=placement.reason,
                fallback=placement.concern in _FALLBACKS,
                nbytes=placement.nbytes,
                source_bytes=placement.tensor.nbytes,
                home=placement.home.value,
            )
            for placement in placements
        ],
        threads=cpu.threads if cpu else None,
        activations=cpu.activations if cpu else None,
        instruction_set=cpu.instruction_set if cpu else None,
        host_bytes=host_bytes,
        expert_cache_bytes=cache.nbytes,
        cached_share=cache.share if cache.experts else None,
        file_bytes=sum(placement.tensor.nbytes for placement in placements if placement.is_table),
    )
