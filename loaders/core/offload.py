"""Plans which weights go to host memory when a GPU cannot hold them all, and the expert cache."""

from collections import Counter
from collections.abc import Container, Mapping, Sequence
from dataclasses import dataclass, replace

from qpack.format_spec.base.errors import DeviceError
from qpack.format_spec.base.sizes import round_up
from qpack.format_spec.gguf.tensor_roles import is_only_looked_up
from .placement import ALIGNMENT, Home, Placement

# The sizes of the structs in gpu/kernels/expert_cache.cu, and its limit on a pool's slots.
STATE_BYTES = 32
ENTRY_BYTES = 16
SLOT_BYTES = 24
_MOST_SLOTS = 1 << 20
# Experts are copied in words of this size.
_WORD_BYTES = 16


class PinningError(DeviceError):
    """Weights cannot be offloaded, as host memory cannot be pinned or the GPU cannot use it."""


def bytes_at(home: Home, placements: Sequence[Placement]) -> int:
    return sum(placement.aligned_bytes for placement in placements if placement.home is home)


def offload(placements: Sequence[Placement], limit: int, names: Container[str]) -> list[Placement]:
    """Move tensors to the host until the rest fit in `limit`. `names` are the file's tensors.

    Those that a token reads the least of go first: untied embeddings, then all experts together,
    and then other tensors one by one, from the last layer back, and vectors last.
    """
    tables: list[int] = []
    experts: list[int] = []
    matrices: list[int] = []
    vectors: list[int] = []
    for index, placement in enumerate(placements):
        if not placement.nbytes:
            continue
        if is_only_looked_up(placement.part.source.name, names):
            tables.append(index)
        elif placement.has_experts:
            experts.append(index)
        elif len(placement.tensor.shape) > 1:
            matrices.append(index)
        else:
            vectors.append(index)
    groups = [[index] for index in tables]
    groups.append(experts)
    groups += [[index] for index in [*reversed(matrices), *reversed(vectors)]]

    moved = list(placements)
    excess = bytes_at(Home.GPU, placements) - limit
    for group in groups:
        if excess <= 0:
            break
        for index in group:
            moved[index] = replace(placements[index], home=Home.PINNED)
            excess -= placements[index].aligned_bytes
    return moved


def pinned_experts(placements: Sequence[Placement]) -> list[Placement]:
    return [
        placement
        for placement in placements
        if placement.home is Home.PINNED and placement.has_experts
    ]


def pinned_dense(placements: Sequence[Placement], names: Container[str]) -> list[Placement]:
    """The matrices in host memory that every token reads whole."""
    return [
        placement
        for placement in placements
        if placement.home is Home.PINNED
        and len(placement.tensor.shape) > 1
        and not placement.has_experts
        if not is_only_looked_up(placement.part.source.name, names)
    ]


def slot_bytes(placement: Placement) -> int:
    """The room that one of its experts takes in the cache."""
    return slot_for(placement.nbytes // placement.tensor.experts)


def slot_for(expert_bytes: int) -> int:
    """A copy keeps its offset from the start of a word, so it may need one word more."""
    extra_bytes = _WORD_BYTES if expert_bytes % _WORD_BYTES else 0
    return round_up(expert_bytes + extra_bytes, ALIGNMENT)


@dataclass(frozen=True)
class CachePlan:
    """The expert cache has a pool for each size of slot. Both mappings are keyed by that size."""

    experts: Mapping[int, int]
    slots: Mapping[int, int]

    @staticmethod
    def of(placements: Sequence[Placement], limit: int | None) -> "CachePlan":
        """It takes what the other weights leave of `limit`. Each pool holds the same share."""
        experts = Counter[int]()
        for placement in pinned_experts(placements):
            experts[slot_bytes(placement)] += placement.tensor.experts
        whole = _total(experts) + SLOT_BYTES * experts.total()
        fixed = STATE_BYTES + ENTRY_BYTES * experts.total() + ALIGNMENT
        room = max((limit or 0) - bytes_at(Home.GPU, placements) - fixed, 0)
        slots = {
            size: min(count * room // whole, count, _MOST_SLOTS) for size, count in experts.items()
        }
        return CachePlan(experts, slots)

    @property
    def table_bytes(self) -> int:
        """Its records of experts and slots, which come before the pools."""
        entries = sum(self.experts.values())
        slots = sum(self.slots.values())
        if not slots:
            return 0
        return round_up(STATE_BYTES + ENTRY_BYTES * entries + SLOT_BYTES * slots, ALIGNMENT)

    @property
    def nbytes(self) -> int:
        return self.table_bytes + _total(self.slots)

    @property
    def share(self) -> float:
        """How much of the experts it holds, by bytes."""
        return _total(self.slots) / max(_total(self.experts), 1)


def _total(counts: Mapping[int, int]) -> int:
    return sum(size * count for size, count in counts.items())
