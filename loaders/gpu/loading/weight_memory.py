"""The memory of one load: an allocation on the GPU, and pinned pieces for what is offloaded."""

from collections.abc import Sequence
from contextlib import ExitStack

from qpack.format_spec.base.digests import Bytes
from qpack.format_spec.base.errors import DeviceError, option
from qpack.format_spec.base.limits import MIB
from qpack.loaders.core.offload import CachePlan, bytes_at, pinned_experts
from qpack.loaders.core.placement import ALIGNMENT, Home, Placement
from qpack.loaders.gpu.launch.repack import Repacker
from qpack.loaders.gpu.offload.expert_cache import ExpertCache
from qpack.loaders.gpu.offload.host_memory import pin
from qpack.loaders.gpu.runtime.device import Device

# One huge registration can fail where many small ones succeed. A larger tensor is a piece alone.
PIECE_BYTES = 512 * MIB


class WeightMemory:
    """Zeroed memory, with each tensor's address. `on_host` has the bytes of the pinned ones."""

    def __init__(
        self, gpu: Device, placements: Sequence[Placement], limit: int | None, purpose: str
    ) -> None:
        self._gpu = gpu
        self.repacker = Repacker(gpu)
        self.addresses: dict[str, int] = {}
        self.on_host: dict[str, Bytes] = {}
        self._spans: list[range] = []
        self.cache: ExpertCache | None = None
        plan = CachePlan.of(placements, limit)
        resident = bytes_at(Home.GPU, placements)
        self.gpu_bytes = resident + plan.nbytes
        with ExitStack() as held:
            held.callback(self.repacker.release)
            # Taking the last of the host's memory may get a process killed, with no error.
            if gpu.shares_host_memory and self.gpu_bytes > gpu.free_bytes():
                raise gpu.out_of_memory(self.gpu_bytes, purpose)
            try:
                memory = gpu.allocate(max(self.gpu_bytes, ALIGNMENT), purpose)
            except DeviceError as error:
                raise with_offloading_advice(error, gpu) from None
            held.callback(memory.release)
            on_gpu = [placement for placement in placements if placement.home is not Home.PINNED]
            pinned = [placement for placement in placements if placement.home is Home.PINNED]
            self._lay_out(on_gpu, memory.address)
            if pinned:
                self._pin(pinned, purpose, held)
            with gpu.new_stream() as stream:
                gpu.zero(stream, memory.address, resident + plan.table_bytes)
            if experts := pinned_experts(placements):
                self.cache = ExpertCache(
                    gpu, plan, memory.address + resident, experts, self.addresses
                )
                held.callback(self.cache.release)
            self._held = held.pop_all()

    def free(self) -> None:
        """Give everything back, once all work that reads it is done and no graph can repeat it."""
        self._gpu.free_after_graphs(self._spans, self._free_now)

    def _free_now(self) -> None:
        with self._held:
            self._gpu.wait_for_uses()

    def _pin(self, placements: Sequence[Placement], purpose: str, held: ExitStack) -> None:
        groups = _group_into_pieces(placements)
        sizes = [bytes_at(Home.PINNED, group) for group in groups]
        pieces = held.enter_context(pin(self._gpu, sizes, purpose))
        held.callback(self.on_host.clear)
        for group, piece in zip(groups, pieces, strict=True):
            self._lay_out(group, piece.address)
            for placement in group:
                offset = self.addresses[placement.tensor.name] - piece.address
                self.on_host[placement.tensor.name] = piece.data[offset:][: placement.nbytes]

    def _lay_out(self, placements: Sequence[Placement], address: int) -> None:
        nbytes = sum(placement.aligned_bytes for placement in placements)
        self._spans.append(range(address, address + nbytes))
        for placement in placements:
            self.addresses[placement.tensor.name] = address
            address += placement.aligned_bytes


def _group_into_pieces(placements: Sequence[Placement]) -> list[list[Placement]]:
    """No tensor straddles two pieces, since the GPU may not see them side by side."""
    groups: list[list[Placement]] = []
    room = 0
    for placement in placements:
        if placement.aligned_bytes > room:
            groups.append([])
            room = PIECE_BYTES
        groups[-1].append(placement)
        room -= placement.aligned_bytes
    return groups


def with_offloading_advice(error: DeviceError, gpu: Device, taken: int = 0) -> DeviceError:
    """Adds the argument that would make a load fit, which has `taken` some bytes already."""
    if gpu.shares_host_memory:
        return error
    free = gpu.free_bytes() + taken
    limit = option("gpu_memory", f"{3 * free // 4 // MIB}MiB")
    return DeviceError(f"{error}; with {limit}, the other weights stay in host memory")
