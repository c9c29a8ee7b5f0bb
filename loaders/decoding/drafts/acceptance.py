"""`Acceptance`: how often each kind of one drafter's guesses has been right."""

from collections.abc import Hashable

# The prior counts as this many guesses.
_PRIOR_WEIGHT = 24
# What is left of the earlier guesses' weight after each new one.
_MEMORY = 0.98
# Hits that are taken for granted, before a drafter's are compared with those that were expected.
_GRANTED_HITS = 3


class Acceptance:
    """A request's starts from the `general` one of all requests, and adds to that too.

    Each kind learns slowly, so that luck does not sway it. But a text that the drafter cannot
    predict must be noticed soon, so all kinds' priors shrink when their hits together fall short.
    """

    def __init__(self, general: "Acceptance | None" = None) -> None:
        self._general = general
        self._hits_and_tries: dict[Hashable, tuple[float, float]] = {}
        self._hits = 0.0
        self._expected_hits = 0.0

    def chance(self, kind: Hashable, prior: float) -> float:
        if self._general is not None:
            share = (self._hits + _GRANTED_HITS) / (self._expected_hits + _GRANTED_HITS)
            prior = self._general.chance(kind, prior) * min(share, 1)
        hits, tries = self._hits_and_tries.get(kind, (0.0, 0.0))
        return (hits + prior * _PRIOR_WEIGHT) / (tries + _PRIOR_WEIGHT)

    def count(self, kind: Hashable, prior: float, is_right: bool) -> None:
        hit = 1 if is_right else 0
        if self._general is not None:
            self._hits = self._hits * _MEMORY + hit
            self._expected_hits = self._expected_hits * _MEMORY + self._general.chance(kind, prior)
            self._general.count(kind, prior, is_right)
        hits, tries = self._hits_and_tries.get(kind, (0.0, 0.0))
        self._hits_and_tries[kind] = (hits * _MEMORY + hit, tries * _MEMORY + 1)
