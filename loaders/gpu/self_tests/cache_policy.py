"""The expert cache's policy in Python, which its kernel is tested against and benchmarks run.

It is LRFU: each use of an expert counts for half as much after every half-life, and the expert with
the least sum is evicted, if the newcomer's is some 4% greater. Without that margin, a batch that
uses nearly all experts at every step would always evict those of the next layer, and never hit.
"""

from collections.abc import Hashable, Iterable, Sequence

import numpy as np

# In decoded tokens. docs/benchmarks.md has the hit rates.
HALF_LIFE_TOKENS = 64


class Policy:
    """One pool of slots. `half_life` is in ticks: a call ticks once for each of its tensors."""

    def __init__(self, slots: int, half_life: int) -> None:
        self._half_life = half_life
        self._now = 0
        self._priorities: dict[Hashable, int] = {}
        self._slot_priorities = np.zeros(slots, np.int64)
        self._owners: list[Hashable] = [None] * slots
        self.slot_of: dict[Hashable, int] = {}

    def use(self, tensors: Sequence[Hashable], ids: Iterable[int]) -> int:
        """Decode with these experts of each tensor. Returns how many were cached."""
        self._now += len(tensors)
        keys = [(tensor, expert) for tensor in tensors for expert in sorted(set(ids))]
        for key in keys:
            self._priorities[key] = self._after_use(self._priorities.get(key, 0))
        hits = [key for key in keys if key in self.slot_of]
        # While the victims are chosen, nothing that this call uses can be one.
        self._slot_priorities[[self.slot_of[key] for key in hits]] = np.iinfo(np.int64).max
        misses = [key for key in keys if key not in self.slot_of]
        if self._owners:
            for key in misses:
                self._admit(key)
        for kept in self.slot_of.keys() & keys:
            self._slot_priorities[self.slot_of[kept]] = self._priorities[kept]
        return len(hits)

    def _admit(self, key: Hashable) -> None:
        """Give the expert the slot of the least priority, if its own is enough greater."""
        threshold = max(self._priorities[key] - self._half_life // 16, 1)
        slot = int(self._slot_priorities.argmin())
        if self._slot_priorities[slot] < threshold:
            self.slot_of.pop(self._owners[slot], None)
            self.slot_of[key] = slot
            self._owners[slot] = key
            self._slot_priorities[slot] = np.iinfo(np.int64).max

    def _after_use(self, priority: int) -> int:
        overlap = max(4 * self._half_life - abs(priority - self._now), 0) if priority else 0
        return max(priority, self._now) + overlap**2 // (16 * self._half_life)
