"""Plans which weights go to host memory when a GPU cannot hold them all, and the expert cache."""

from collections import Counter
from collections.abc import Container, Mapping, Sequence
from dataclasses import dataclass, replace

from qpack.format_spec.base.errors import DeviceError
from qpack.format_spec.base.sizes import round_up
from qpack.format_spec.gguf.tensor_roles import is_only_looked_up
from .placement import ALIGNMENT, Home, Placement

# The sizes of the structs in gpu/kernels/expert_cache.cu, and its limit on a pool's slots.
STATE_BYTES, ENTRY_BYTES, SLOT_BYTES = 32, 16, 24
_MOST_SLOTS = 1 << 20
# Experts are copied in words of this size.
_WORD_BYTES = 16


class PinningError(DeviceError):
    """Weights cannot be offloaded, as host memory cannot be pinned or the GPU cannot use it."""


def bytes_at(home: Home, placements: Sequence[Placement]) -> int:
    return sum(one.aligned_bytes for one in placements if one.home is home)


def offload(placements: Sequence[Placement], limit: int, names: Container[str]) -> list[Placement]:
    """Move tensors to the host until the rest fit in `limit`. `names` are the file's tensors.

    Those that a token reads the least of go first: untied embeddings, then all experts together,
    and then other tensors one by one, from the last layer back, and vectors last.
    """
    held = [index for index, one in enumerate(placements) if one.nbytes]
    tables = [i for i in held if is_only_looked_up(placements[i].part.source.name, names)]
    experts = [i for i in held if placements[i].has_experts and i not in tables]
    others = sorted(
        {*held} - {*tables, *experts}, key=lambda i: (len(placements[i].tensor.shape) < 2, -i)
    )
    moved, excess = list(placements), bytes_at(Home.GPU, placements) - limit
    for group in [*([i] for i in tables), experts, *([i] for i in others)]:
        for index in group if excess > 0 else ():
            moved[index] = replace(placements[index], home=Home.PINNED)
            excess -= placements[index].aligned_bytes
    return moved


def pinned_experts(placements: Sequence[Placement]) -> list[Placement]:
    return [one for one in placements if one.home is Home.PINNED and one.has_experts]


def pinned_dense(placements: Sequence[Placement], names: Container[str]) -> list[Placement]:
    """The matrices in host memory that every token reads whole."""
    return [
        one
        for one in placements
        if one.home is Home.PINNED and len(one.tensor.shape) > 1 and not one.has_experts
        if not is_only_looked_up(one.part.source.name, names)
    ]


def slot_bytes(placement: Placement) -> int:
    """The room that one of its experts takes in the cache."""
    return slot_for(placement.nbytes // placement.tensor.experts)


def slot_for(expert_bytes: int) -> int:
    """A copy keeps its offset from the start of a word, so it may need one word more."""
    return round_up(expert_bytes + _WORD_BYTES * bool(expert_bytes % _WORD_BYTES), ALIGNMENT)


@dataclass(frozen=True)
class CachePlan:
    """The expert cache has a pool for each size of slot. Both mappings are keyed by that size."""

    experts: Mapping[int, int]
    slots: Mapping[int, int]

    @staticmethod
    def of(placements: Sequence[Placement], limit: int | None) -> "CachePlan":
        """It takes what the other weights leave of `limit`. Each pool holds the same share."""
        experts = Counter[int]()
        for one in pinned_experts(placements):
            experts[slot_bytes(one)] += one.tensor.experts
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
        entries, slots = sum(self.experts.values()), sum(self.slots.values())
        return round_up(STATE_BYTES + ENTRY_BYTES * entries + SLOT_BYTES * slots, ALIGNMENT) * (
            slots > 0
        )

    @property
    def nbytes(self) -> int:
        return self.table_bytes + _total(self.slots)

    @property
    def share(self) -> float:
        """How much of the experts it holds, by bytes."""
        return _total(self.slots) / max(_total(self.experts), 1)


def _total(counts: Mapping[int, int]) -> int:
    return sum(size * count for size, count in counts.items())
