"""`Acceptance`: how often each kind of guess has been right."""

from collections.abc import Hashable

# The prior counts as this many guesses.
_PRIOR_WEIGHT = 6
# What is left of the earlier guesses' weight after each new one of their kind.
_MEMORY = 0.98


class Acceptance:
    """A request's starts from the `general` one of all requests, and adds to that too."""

    def __init__(self, general: "Acceptance | None" = None) -> None:
        self._general = general
        self._hits_and_tries: dict[Hashable, tuple[float, float]] = {}

    def chance(self, kind: Hashable, prior: float) -> float:
        if self._general is not None:
            prior = self._general.chance(kind, prior)
        hits, tries = self._hits_and_tries.get(kind, (0.0, 0.0))
        return (hits + prior * _PRIOR_WEIGHT) / (tries + _PRIOR_WEIGHT)

    def count(self, kind: Hashable, is_right: bool) -> None:
        if self._general is not None:
            self._general.count(kind, is_right)
        hits, tries = self._hits_and_tries.get(kind, (0.0, 0.0))
        hit = 1 if is_right else 0
        self._hits_and_tries[kind] = (hits * _MEMORY + hit, tries * _MEMORY + 1)
